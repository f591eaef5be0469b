"""Finding the cluster: arguments, the environment, and the pointer of a local `towpath up`."""

import json
import subprocess
import sys

import pytest

from towpath.client import Client, ConfigError
from towpath.client.access import find_access
from towpath.client.local import pointer_path, read_pointer, remove_pointer, write_pointer

LOCAL = "http://127.0.0.1:7555"


def found(controller=None, token=None):
    access = find_access(controller, token, None)
    return access.urls, access.token


def test_arguments_come_before_the_environment_and_that_before_the_pointer(monkeypatch):
    write_pointer(LOCAL, "local")
    assert found() == ([LOCAL], "local")
    monkeypatch.setenv("TOWPATH_CONTROLLER", " a:1/ , https://b:2,")
    monkeypatch.setenv("TOWPATH_TOKEN", "variable\n")
    assert found() == (["http://a:1", "https://b:2"], "variable")
    assert found(["c:3"], "argument") == (["http://c:3"], "argument")


@pytest.mark.parametrize("controller", ["127.0.0.1:7556", f"{LOCAL},127.0.0.1:7556"])
def test_the_local_token_goes_to_no_other_url(controller):
    write_pointer(LOCAL, "local")
    assert found(LOCAL) == ([LOCAL], "local")
    with pytest.raises(ConfigError, match="set TOWPATH_TOKEN"):
        found(controller)


def test_the_pointer_is_private_and_is_removed_by_its_writer():
    write_pointer(LOCAL, "secret")
    assert pointer_path().stat().st_mode & 0o777 == 0o600
    assert "secret" not in repr(read_pointer()) + repr(find_access(None, None, None))
    remove_pointer()
    remove_pointer()
    assert not pointer_path().exists()


def test_a_pointer_counts_only_while_its_writer_lives():
    program = f"from towpath.client.local import *; write_pointer({LOCAL!r}, 't'); input('ready')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as writer:
        assert writer.stdout.read(5) == b"ready"
        remove_pointer()
        assert found() == ([LOCAL], "t")
        writer.kill()
    with pytest.raises(ConfigError, match="start one with `towpath up`"):
        found()


@pytest.mark.parametrize("spoil", [lambda p: "{", lambda p: json.dumps({**p, "version": 2})])
def test_a_damaged_or_newer_pointer_is_refused(spoil):
    write_pointer(LOCAL, "local")
    pointer_path().write_text(spoil(json.loads(pointer_path().read_text())))
    with pytest.raises(ConfigError, match="damaged or from a newer"):
        found()
    assert found("a:1", "t") == (["http://a:1"], "t")


@pytest.mark.parametrize(
    "url", ["ftp://a", "http://", "a:port", "http://u:p@a", "a:99999", "[::1", "a..b"]
)
def test_a_bad_url_is_named(url):
    with pytest.raises(ConfigError, match="is not a controller URL"):
        found(url, "t")


def test_a_token_that_no_header_could_carry_is_refused_without_being_shown():
    with pytest.raises(ConfigError, match="check TOWPATH_TOKEN") as raised:
        found("a:1", "sec\nret")
    assert "sec" not in str(raised.value)


async def test_a_missing_ca_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.pem"):
        async with Client("https://127.0.0.1:1", "t", tmp_path / "absent.pem"):
            pass

"""The commands, as far as they go without a cluster."""

import json
import os
import socket
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

import pytest

from towpath.config.sources import flag_of
from towpath.config.up import UpSettings


def test_version(towpath):
    assert towpath("--version").out == f"towpath {version('towpath')}\n"


def test_help_names_the_commands_and_every_setting(towpath):
    assert "Change nodes:\n  drain " in towpath("--help").out
    assert towpath().code == 2
    shown = set(towpath("up", "--help").out.split())
    assert {flag_of(name) for name in UpSettings.model_fields} - shown == {"--controller"}


def test_check_prints_what_it_understood_in_a_form_that_it_reads(towpath):
    Path("a.yaml").write_text("apps:\n  a: {command: x, route: /a/, drain_timeout: 120}\n")
    result = towpath("check", "a.yaml")
    assert (result.code, result.err) == (0, "a.yaml is valid, with 1 app.\n")
    assert json.loads(result.out) == {
        "apps": {"a": {"command": "x", "route": "/a", "drain_timeout": "2m"}}
    }
    whole = towpath("check", "a.yaml", "--defaults").out
    Path("whole.json").write_text(whole)
    assert towpath("check", "whole.json").out == whole


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["stauts"], 2, "did you mean status?"),
        (["\x1b[2J"], 2, "No such command"),
        (["scale", "a"], 2, "See `towpath scale --help`."),
        (["drain", "n", "--timeout", "soon"], 2, "'soon' is not a duration"),
        (["up", "--prune"], 2, "--prune needs a FILE"),
        (["check", "bad.yaml"], 1, "bad.yaml:3: apps.a.comand: unknown field"),
        (["up", "bad.yaml"], 1, "bad.yaml:3: apps.a.comand: unknown field"),
        (["check", "no\x1b]0;file"], 1, "Cannot read no\\x1b]0;file (No such file"),
        (["agent", "--http-port", "70000"], 1, "--http-port: http_port: must be at most 65535"),
        (["controller", "--config", "bad.yaml"], 1, "bad.yaml:1: apps: unknown field"),
        (["status"], 1, "No cluster was found; start one with `towpath up`"),
        (["token"], 1, "admin.token (No such file or directory)"),
    ],
)
def test_a_failure_is_one_line(towpath, arguments, code, words):
    Path("bad.yaml").write_text("apps:\n  a:\n    comand: x\n")
    result = towpath(*arguments)
    assert (result.code, result.out) == (code, "")
    assert result.err.startswith("Error: ")
    assert result.err.removesuffix("\n").isprintable()
    assert words in result.err


def test_doctor_checks_this_machine_when_there_is_no_cluster(towpath):
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        port = stranger.getsockname()[1]
        Path("t.yaml").write_text(f"listen: 127.0.0.1:0\ngrpc_port: 0\nhttp_port: {port}\n")
        busy = towpath("doctor", "--config", "t.yaml")
    assert (busy.code, busy.err) == (1, "Error: 1 of 7 checks failed.\n")
    assert f"FAILED  ports: Cannot listen on 127.0.0.1:{port}" in busy.out
    assert "choose another with --http-port" in busy.out
    assert "ok      haproxy: HAProxy is version" in busy.out

    Path("t.yaml").write_text("haproxy_binary: /nowhere/haproxy\n")
    findings = json.loads(towpath("doctor", "--config", "t.yaml", "--json").out)["findings"]
    (haproxy,) = [finding for finding in findings if finding["check"] == "haproxy"]
    assert not haproxy["ok"]
    assert haproxy["remedy"].startswith("Install HAProxy")


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("towpath rol", ["rollback"]),
        ("towpath apply --dr", ["--dry-run"]),
        ("towpath agent --proxy b", ["builtin"]),
    ],
)
def test_bash_completes(line, offered):
    script = (
        f'eval "$(towpath completion bash)"; COMP_WORDS=({line}); COMP_CWORD={line.count(" ")}; '
        '_towpath_completion towpath; echo "${COMPREPLY[@]}"'
    )
    path = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-c", script], env={**os.environ, "PATH": path}, capture_output=True, text=True
    )
    assert result.stdout.split() == offered, result.stderr


def test_a_command_loads_only_what_it_needs(tmp_path):
    (tmp_path / "a.json").write_text('{"apps": {}}')
    command = [sys.executable, "-X", "importtime", "-m", "towpath", "check", tmp_path / "a.json"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "pydantic" in imported
    assert not [name for name in ("aiohttp", "ruamel", "structlog") if name in imported]

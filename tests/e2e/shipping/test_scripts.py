"""What scripts and shells use: filters on logs, completion, and tokens that end."""

import re
import subprocess
import sys

import pytest

from tests.harness.apps import http_app


@pytest.fixture(scope="module")
def cluster(file_cluster):
    return file_cluster


def test_logs_are_in_order_of_time_and_can_be_narrowed(cluster):
    def worker(word):
        return {"kind": "worker", "command": f"echo {word}; exec sleep 600", "min_healthy": 0.1}

    cluster.deploy("mill", worker("old"))
    (old,) = cluster.app("mill")["replicas"]
    cluster.deploy("mill", worker("new") | {"min_healthy": 3})  # It prints before the old stops.
    shown = cluster.cli("logs", "mill", "--timestamps", "--since", "1h").stdout
    stamp = r"[\d: -]+\.\d{3}"
    assert re.match(rf"{stamp} {old} n1 \(stopped\) \| old\n{stamp} mill-\w+ n1 \| new\n", shown)
    assert "new" not in cluster.cli("logs", "mill", "--replica", old).stdout
    cluster.wait(lambda: not cluster.cli("logs", "mill", "--since", "1s").stdout, "lines to age")


@pytest.mark.parametrize(
    ("line", "name"), [("logs we", "web"), ("drain ", "n1"), ("key revoke ", "ci")]
)
def test_names_are_completed(cluster, line, name):
    cluster.put("web", http_app(replicas=0))
    cluster.api("POST", "/v1/keys", json={"name": "ci"})
    asked = {"_TOWPATH_COMPLETE": "bash_complete", "COMP_WORDS": f"towpath {line}"}
    asked["COMP_CWORD"] = str(line.count(" ") + 1)
    command = [f"{sys.prefix}/bin/towpath"]
    # Completion gives up on a slow answer, and then prints no name.
    offered = cluster.wait(
        lambda: subprocess.check_output(command, env=cluster.client_env | asked).strip()
    )
    assert offered == f"plain,{name}".encode()


def test_a_token_ends_at_its_expiry(cluster):
    made = cluster.call("POST", "/v1/tokens", {"role": "reader", "name": "ci", "expires": "3s"})
    assert made["expires_at"] == pytest.approx(made["created_at"] + 3, abs=0.01)
    cluster.wait(lambda: cluster.api("GET", "/v1/status", token=made["token"]).status == 401)


def test_logs_since_a_time_are_whole_however_large(cluster):
    command = "seq -f %0200g 12000; echo done; exec sleep 600"
    cluster.deploy("loud", {"kind": "worker", "command": command, "min_healthy": 0.1})
    cluster.wait(lambda: cluster.cli("logs", "loud", "-n", "1").stdout.endswith("| done\n"))
    for flags, first in [(["--since", "1h"], 1), (["-n", "10000"], 2002)]:
        lines = cluster.cli("logs", "loud", *flags).stdout.splitlines()[:-1]
        assert [int(line.partition("| ")[2]) for line in lines] == list(range(first, 12001))

"""Commands that fail."""

import itertools
import shlex
import signal

import pytest

from tests.harness.apps import REPLICA, http_app
from tests.harness.processes import alive


@pytest.fixture(scope="module")
def proxy():
    return "haproxy"


def failed_replica(cluster, app):
    def find():
        return next((r for r in cluster.app(app)["replicas"].values() if r["message"]), None)

    cluster.wait(lambda: cluster.replicas(app, "BACKOFF"), f"{app} to fail")
    return cluster.wait(find)


def test_a_failing_command_is_retried_ever_more_slowly_until_it_is_corrected(single, tmp_path):
    starts = tmp_path / "starts"
    command = f"date +%s.%N >> {starts}; echo no such model >&2; exit 1"
    single.put("chat", http_app(command=command))
    single.wait(lambda: len(starts.read_text().split()) >= 5, "five starts")
    gaps = [float(b) - float(a) for a, b in itertools.pairwise(starts.read_text().split())]
    assert gaps[3] > min(gaps[:2]) * 2

    replica = failed_replica(single, "chat")
    assert replica["exit_code"] == 1
    assert replica["restarts"] >= 3
    assert "no such model" in replica["message"]
    assert "no such model" in single.app("chat")["message"]
    refusal = single.node.get("/chat")
    assert refusal.status == 503
    assert "no such model" not in refusal.text

    single.deploy("chat", http_app())
    (fixed,) = single.app("chat")["replicas"].values()
    assert (fixed["state"], fixed["restarts"]) == ("RUNNING", 0)
    assert single.node.get("/chat").status == 200


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"command": "no-such-program --port $PORT"}, "no-such-program"),
        ({"command": ["no-such-program"]}, "no-such-program"),
        ({"command": ["/etc/passwd"]}, "/etc/passwd"),
        ({"cwd": "/no/such/directory"}, "/no/such/directory"),
        ({"command": "true"}, "code 0"),
        ({"command": "sleep 600", "start_timeout": "300ms"}, "not ready in 300ms"),
    ],
)
def test_status_says_why_a_command_does_not_serve(single, fields, cause):
    single.put("chat", http_app(**fields))
    single.wait(lambda: cause in single.app("chat")["message"], f"{cause} in status")
    assert not single.app("chat")["settled"]
    assert single.targets("chat") == {}


def test_a_replica_that_dies_is_started_again(single):
    single.deploy("chat", http_app())
    (replica,) = single.replicas("chat")
    replica.signal(signal.SIGKILL)
    single.wait(lambda: single.node.get("/chat").headers["x-pid"] not in (None, str(replica.pid)))
    single.wait(lambda: single.app("chat")["replicas"][replica.id]["restarts"] == 1)


@pytest.mark.parametrize("end", ["killed", "deleted"])
def test_descendants_end_with_their_replica(single, tmp_path, end):
    pids = tmp_path / "pids"
    child = f"echo $$ >> {pids}; exec sleep 600"
    command = f"sh -c '{child}' & (setsid sh -c '{child}' &); exec {shlex.join(REPLICA)}"
    single.deploy("chat", http_app(command=command))
    single.wait(lambda: len(pids.read_text().split()) == 2)
    descendants = [int(pid) for pid in pids.read_text().split()]
    assert all(map(alive, descendants))
    if end == "killed":
        single.replicas("chat")[0].signal(signal.SIGKILL)
    else:
        single.delete("chat")
    single.wait(lambda: not any(map(alive, descendants)))

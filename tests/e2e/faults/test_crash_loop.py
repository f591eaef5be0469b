"""Commands that fail."""

import itertools
import shlex
import signal

import pytest

from tests.harness.apps import REPLICA, http_app
from tests.harness.processes import alive


def failed_replica(cluster, app):
    def find():
        return next((r for r in cluster.app(app)["replicas"].values() if r["message"]), None)

    cluster.wait(lambda: cluster.replicas(app, "BACKOFF"), f"{app} to fail")
    return cluster.wait(find)


def test_a_failing_command_is_retried_ever_more_slowly_until_it_is_corrected(shared, tmp_path):
    starts = tmp_path / "starts"
    command = f"date +%s.%N >> {starts}; echo no such model >&2; exit 1"
    shared.put("chat", http_app(command=command))
    shared.wait(lambda: len(starts.read_text().split()) >= 5, "five starts")
    gaps = [float(b) - float(a) for a, b in itertools.pairwise(starts.read_text().split())]
    assert gaps[3] > min(gaps[:2]) * 2

    replica = failed_replica(shared, "chat")
    assert replica["exit_code"] == 1
    assert replica["restarts"] >= 3
    assert "no such model" in replica["message"]
    assert "no such model" in shared.app("chat")["message"]
    refusal = shared.node.get("/chat")
    assert refusal.status == 503
    assert "no such model" not in refusal.text

    shared.deploy("chat", http_app())
    (fixed,) = shared.app("chat")["replicas"].values()
    assert (fixed["state"], fixed["restarts"]) == ("RUNNING", 0)
    assert shared.node.get("/chat").status == 200


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"command": "no-such-program --port $PORT"}, "no-such-program"),
        ({"command": ["no-such-program"]}, "no-such-program"),
        ({"command": ["/etc/passwd"]}, "/etc/passwd"),
        ({"cwd": "/no/such/directory"}, "/no/such/directory"),
        ({"command": "true"}, "code 0; if it went into the background"),
        ({"command": "sleep 600", "start_timeout": "300ms"}, "not ready in 300ms"),
    ],
)
def test_status_says_why_a_command_does_not_serve(shared, fields, cause):
    shared.put("chat", http_app(**fields))
    shared.wait(lambda: cause in shared.app("chat")["message"], f"{cause} in status")
    assert not shared.app("chat")["settled"]
    assert shared.targets("chat") == {}


def test_a_replica_that_dies_is_started_again(shared):
    shared.deploy("chat", http_app())
    (replica,) = shared.replicas("chat")
    replica.signal(signal.SIGKILL)
    shared.wait(lambda: shared.node.get("/chat").headers["x-pid"] not in (None, str(replica.pid)))
    shared.wait(lambda: shared.app("chat")["replicas"][replica.id]["restarts"] == 1)


@pytest.mark.parametrize("end", ["killed", "deleted"])
def test_descendants_end_with_their_replica(shared, tmp_path, end):
    pids = tmp_path / "pids"
    child = f"echo $$ >> {pids}; exec sleep 600"
    command = f"sh -c '{child}' & (setsid sh -c '{child}' &); exec {shlex.join(REPLICA)}"
    shared.deploy("chat", http_app(command=command))
    shared.wait(lambda: len(pids.read_text().split()) == 2)
    descendants = [int(pid) for pid in pids.read_text().split()]
    assert all(map(alive, descendants))
    if end == "killed":
        shared.replicas("chat")[0].signal(signal.SIGKILL)
    else:
        shared.delete("chat")
    shared.wait(lambda: not any(map(alive, descendants)))

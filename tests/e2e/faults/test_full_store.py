"""What clients see while the controller cannot write to its disk."""

from resource import RLIM_INFINITY, RLIMIT_FSIZE, prlimit

from tests.e2e.serving import deploy_asleep
from tests.harness.apps import http_app


def test_a_wake_that_cannot_be_stored_is_refused_with_the_cause(cluster):
    cluster.start()
    deploy_asleep(cluster, {"chat": http_app(replicas={"min": 0, "max": 1}, start_timeout="1h")})
    # On a disk that is merely full, SQLite keeps finding room in its own files for a while.
    prlimit(cluster.controller.pid, RLIMIT_FSIZE, (0, RLIM_INFINITY))
    reply = cluster.node.get("/chat")
    assert reply.status == 503
    assert "the controller cannot store changes" in reply.text
    (note,) = cluster.status()["notes"]
    assert note.startswith("Cannot write to")
    cluster.wait(lambda: cluster.watch("STATUS")["value"]["notes"] == [note], "the feed's note")
    prlimit(cluster.controller.pid, RLIMIT_FSIZE, (RLIM_INFINITY, RLIM_INFINITY))
    cluster.wait(lambda: cluster.node.get("/chat").status == 200, "the app to wake")
    cluster.wait(lambda: not cluster.watch("STATUS")["value"]["notes"], "the note to go")

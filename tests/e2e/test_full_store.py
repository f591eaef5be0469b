"""What clients see while the controller's disk is full."""

import pytest

from tests.e2e.faults import SmallDisk
from tests.e2e.serving import deploy_asleep
from tests.harness.apps import http_app


@pytest.mark.root
def test_a_wake_that_cannot_be_stored_is_refused_with_the_cause(cluster):
    cluster.start()
    disk = SmallDisk(cluster.controller)
    deploy_asleep(cluster, {"chat": http_app(replicas={"min": 0, "max": 1}, start_timeout="1h")})
    disk.fill()
    # The store may have room left inside its own files, which these changes use up.
    for _ in range(2000):
        if cluster.api("POST", "/v1/tokens", json={"role": "reader"}).status == 503:
            break
    reply = cluster.node.get("/chat")
    assert (reply.status, "the controller cannot store changes" in reply.text) == (503, True)
    disk.empty()
    cluster.wait(lambda: cluster.node.get("/chat").status == 200, "the app to wake")

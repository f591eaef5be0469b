"""A real agent's reports, over a path that loses the replies."""

from tests.harness.apps import http_app
from tests.harness.servers.relay import Relay


def test_requests_count_once_when_receipts_are_lost(cluster):
    cluster.start(nodes=0)
    with Relay(cluster.controller.url) as relay:
        node = cluster.add_node(controller=[relay.url])
        cluster.deploy("chat", http_app())

        def lose_a_receipt():
            relay.loses_reply_to = b"POST /v1/nodes/n1/report"
            cluster.wait(lambda: not relay.loses_reply_to, "a report", interval_s=0.001)

        sent = 0
        for _ in range(6):
            assert node.get("/chat").status == 200
            sent += 1
            lose_a_receipt()
            lose_a_receipt()
        cluster.wait(lambda: cluster.app("chat")["requests"] >= sent, "the counts")
        cluster.scale("chat", 2)  # This takes several reports, all of which are answered.
        assert cluster.app("chat")["requests"] == sent

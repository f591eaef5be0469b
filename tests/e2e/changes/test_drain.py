"""Taking replicas, nodes and whole clusters out of service."""

import time

import pytest

from tests.harness import web
from tests.harness.apps import http_app
from tests.harness.processes import alive
from tests.harness.shared import only_haproxy
from tests.harness.traffic.held import Held
from tests.harness.traffic.load import BALANCED, Balancer, Load
from tests.harness.traffic.streams import EventStream, WebSocket
from tests.harness.waiting import holds


def wait_draining(cluster, replica_id):
    cluster.wait(lambda: cluster.app("chat")["replicas"][replica_id]["state"] == "DRAINING")


def test_a_replica_is_signalled_only_after_its_last_request(trio):
    trio.deploy("chat", http_app())
    elsewhere = next(n for n in trio.nodes.values() if n != trio.replicas("chat")[0].node)
    held = Held(elsewhere, "chat")
    trio.put("chat", http_app("2"))
    wait_draining(trio, held.replica.id)
    holds(lambda: alive(held.replica.pid), "the replica runs", for_s=1)
    assert not trio.app("chat")["settled"]
    assert {node.get("/chat").json["version"] for node in trio.nodes.values()} == {"2"}
    assert held.release().status == 200
    trio.settle()
    assert not alive(held.replica.pid)


@only_haproxy
@pytest.mark.parametrize("kind", [EventStream, WebSocket])
def test_a_stream_in_an_old_worker_keeps_its_replica_running(trio, kind):
    trio.deploy("chat", http_app())
    (old,) = trio.replicas("chat")
    with kind(trio.node.url, "/chat") as stream:
        trio.node.reload()
        trio.put("chat", http_app("2"))
        wait_draining(trio, old.id)
        stream.more(25)
    stream.assert_clean()
    trio.settle()
    trio.wait(lambda: len(trio.node.haproxy()) == 2, "the old worker to exit")


def test_deleting_an_app_lets_its_requests_end(trio):
    trio.deploy("chat", http_app())
    held = Held(trio.node, "chat")
    trio.call("DELETE", "/v1/apps/chat")
    trio.wait(lambda: trio.node.get("/chat").status == 404)
    holds(lambda: alive(held.replica.pid), "the replica runs", for_s=0.5)
    assert held.release().status == 200
    trio.wait(lambda: not trio.status()["apps"])


def test_timeouts_bound_the_wait_for_requests_and_for_an_exit(trio):
    trio.deploy("chat", http_app(env={"IGNORE_SIGTERM": "1"}, drain_timeout=1, stop_timeout=1))
    held, began = Held(trio.node, "chat"), time.monotonic()
    trio.scale("chat", 0)
    assert time.monotonic() - began >= 2
    assert not alive(held.replica.pid)
    assert held.future.exception() or held.future.result().status == 502


def test_behind_a_balancer_health_fails_first_and_the_port_closes_later(trio):
    trio.deploy("chat", http_app(replicas=3))
    node = trio.nodes["n3"]
    with Balancer(trio.urls) as balancer, Load(balancer, "/chat?delay=0.02") as load:
        began = time.monotonic()
        node.drain()
        assert time.monotonic() - began >= trio.settings["min_drain_period"]
        node.assert_no_leftovers()
        assert not web.accepts(node.address, 8000)
        assert node.status()["proxy"]["state"] == "DRAINED"
        assert len(trio.replicas("chat")) == 3
        trio.wait(lambda: balancer.history[node.url] == [200, 503, None])
        node.undrain()
        trio.wait(lambda: node.url in {outcome.url for outcome in load.more()})
        trio.wait(lambda: node in [replica.node for replica in trio.replicas("chat")])
        trio.settle()
    load.assert_clean()
    assert all(event["reason"] for event in trio.events())
    assert any("drain" in e["action"] and e.get("node") == "n3" for e in trio.events())


def test_a_draining_proxy_serves_until_idle_and_can_be_undrained(trio):
    trio.deploy("chat", http_app(replicas=2))
    node = trio.nodes["n2"]
    pid = node.status()["proxy"]["pid"]
    with web.Connection(node.url) as kept:
        assert kept.request("GET", "/chat").headers["connection"] != "close"
        held = Held(node, "chat")
        node.drain(wait=False)
        assert "n2" not in trio.watch("PROXIES")["value"]["http"]
        trio.wait(lambda: node.get("/-/healthz").status == 503)
        reply = kept.request("POST", "/chat")
        assert (reply.status, reply.headers["connection"]) == (200, "close")
    holds(lambda: node.status()["proxy"]["state"] == "DRAINING", "it drains", for_s=4)
    node.undrain()
    assert node.status()["proxy"]["pid"] == pid
    assert "n2" in trio.watch("PROXIES")["value"]["http"]
    assert node.get("/chat").headers["connection"] != "close"
    assert held.release().status == 200


def test_replicas_with_nowhere_to_go_keep_serving(cluster):
    cluster.start(nodes=[{}, {"label": {"disk": "ssd"}}])
    cluster.deploy("chat", http_app(node_labels={"disk": "ssd"}))
    node = cluster.nodes["n2"]
    with Load(cluster.node.url, "/chat") as load:
        node.drain(wait=False)
        cluster.wait(lambda: node.status()["blocked"])
        assert "chat" in node.status()["message"]
        assert node.status()["state"] == "DRAINING"
        cluster.add_node(label={"disk": "ssd"})
        node.wait_drained()
    load.assert_clean()
    assert [replica.node.name for replica in cluster.replicas("chat")] == ["n3"]


def test_a_node_can_be_switched_off_the_moment_its_drain_is_done(cluster):
    cluster.start(nodes=2, **BALANCED)
    cluster.deploy("chat", http_app(replicas=2))
    node = cluster.nodes["n2"]
    with Balancer(cluster.urls) as balancer, Load(balancer, "/chat?delay=0.02") as load:
        with EventStream(node.url, "/chat") as stream:
            node.reload()
            drain = cluster.spawn_cli("drain", "n2", "--wait")
            cluster.wait(lambda: node.status()["state"] == "DRAINING")
            stream.more(80)  # Longer than the least drain period.
            assert drain.running
        assert drain.exit_code() == 0
        node.power_off()
    load.assert_clean()
    stream.assert_clean()


def test_shutdown_lets_requests_end_then_stops_everything_and_keeps_specs(cluster, proxy):
    cluster.start(nodes=2, agent={"proxy": proxy})
    cluster.deploy("chat", http_app(replicas=2))
    held = Held(cluster.node, "chat")
    shutdown = cluster.spawn_cli("shutdown")
    cluster.wait(lambda: cluster.node.get("/-/healthz").status == 503)
    holds(lambda: shutdown.running and alive(held.replica.pid), "shutdown waits", for_s=1.5)
    assert cluster.node.get("/chat").status == 200
    assert held.release().status == 200
    assert shutdown.exit_code() == 0
    cluster.assert_no_leftovers()
    assert not any(web.accepts(node.address, 8000) for node in cluster.nodes.values())
    assert cluster.status()["state"] == "SHUT_DOWN"

    cluster.controller.restart()
    cluster.wait(lambda: all(node.get("/chat").status == 200 for node in cluster.nodes.values()))

"""A dead or frozen HAProxy comes back with all that it had, controller or not."""

import signal

import pytest

from tests.e2e.disruptions import assert_no_post_ran_twice, haproxy_pids, pids
from tests.harness.apps import http_app
from tests.harness.processes import alive, send
from tests.harness.traffic.held import Held
from tests.harness.traffic.load import Load

PARTS = {"both": slice(None), "the master": slice(1), "the worker": slice(1, None)}


def strike(node, part, number):
    """Signal that part of HAProxy, and wait for a new worker to answer."""
    old = node.cluster.wait(lambda: len(found := node.haproxy()) == 2 and found, "one worker")
    send(struck := old[PARTS[part]], number)
    # A master that was spared may stay, if a late order to restart makes it reload.
    node.cluster.wait(
        lambda: (
            not any(alive(process.pid) for process in [*struck, old[1]])
            and len(node.haproxy()) == 2
            and node.get("/-/healthz", timeout_s=2)
        ),
        f"a new HAProxy after {number.name} to {part}",
    )


def test_a_killed_haproxy_returns_with_every_route_and_other_nodes_notice_nothing(cluster):
    cluster.start(nodes=2)
    cluster.apply({"chat": http_app(replicas=2), "site": http_app(hosts=["example.com"])})
    node, other = cluster.nodes.values()
    before, routes = pids(cluster, "chat"), node.get("/-/routes").json
    with Load(other.url, "/chat") as bystander, Load(node.url, "/chat", app="chat") as load:
        for part in PARTS:
            strike(node, part, signal.SIGKILL)
            assert node.get("/-/routes").json == routes
            assert node.get("/", headers={"Host": "example.com"}).json["app"] == "site"
            assert {o.error for o in load.more() if o.fresh} == {None}
    bystander.assert_clean()
    assert {failure.status for failure in load.failures} <= {None}, "never a 404 or a 503"
    assert_no_post_ran_twice(cluster)
    assert pids(cluster, "chat") == before
    node.wait_ready()
    cluster.wait(lambda: node.status()["proxy"]["pid"] == haproxy_pids(node)[0])


def test_without_a_controller_haproxy_returns_with_every_server_and_drain_state(cluster):
    cluster.start(nodes=2, min_drain_period=600)
    node, draining = cluster.nodes.values()
    cluster.apply({"chat": http_app(), "slow": http_app(replicas=2)})
    draining.drain(wait=False)
    cluster.wait(lambda: draining.get("/-/healthz").status == 503, "the drain to begin")
    cluster.wait(lambda: [r.node for r in cluster.replicas("slow", None)] == [node] * 2)
    held = Held(draining, "slow")
    cluster.put("slow", http_app("2", replicas=2, max_surge=2))
    cluster.wait(lambda: [r.revision for r in cluster.replicas("slow")] == [2, 2])
    assert held.replica.id in [replica.id for replica in cluster.replicas("slow", "DRAINING")]
    cluster.scale("chat", 3)
    replicas = set(pids(cluster, "chat"))
    cluster.controller.stop()

    for each, health in ((node, 200), (draining, 503)):
        strike(each, "both", signal.SIGKILL)
        assert each.get("/-/healthz").status == health
        assert {each.get("/chat").headers["x-replica"] for _ in range(30)} == replicas
        assert {each.get("/slow").json["version"] for _ in range(10)} == {"2"}


def test_a_frozen_haproxy_is_replaced_controller_or_not(cluster):
    cluster.start()
    cluster.deploy("chat", http_app())
    node = cluster.node
    with Load(node.url, "/chat", app="chat") as load:
        strike(node, "both", signal.SIGSTOP)
        node.wait_ready()
        cluster.controller.kill()
        strike(node, "the worker", signal.SIGSTOP)
        assert {outcome.error for outcome in load.more() if outcome.fresh} == {None}
    assert {failure.status for failure in load.failures} <= {None}


@pytest.mark.extended
def test_a_haproxy_that_died_with_its_agent_is_started_from_saved_state(cluster):
    cluster.start()
    cluster.deploy("chat", http_app())
    node, before = cluster.node, pids(cluster, "chat")
    cluster.controller.kill()
    node.stop()
    node.signal_haproxy(signal.SIGKILL)
    node.start()
    reply = cluster.wait(lambda: node.get("/chat"), "a new HAProxy")
    assert reply.status == 200
    assert [reply.json["pid"]] == list(before.values())


@pytest.mark.extended
def test_a_haproxy_that_froze_while_its_agent_was_away_is_replaced(cluster):
    cluster.start()
    cluster.deploy("chat", http_app())
    node = cluster.node
    node.stop()
    node.signal_haproxy(signal.SIGSTOP)
    node.start()
    cluster.wait(lambda: node.get("/chat", timeout_s=1).status == 200, "a new HAProxy")
    cluster.wait(lambda: len(node.haproxy()) == 2, "one master and one worker")

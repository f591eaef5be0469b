"""Packets that vanish between network namespaces, both ways or one."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.disruptions import QUICK_LOSS, pids, shunned, starts
from tests.harness.apps import http_app
from tests.harness.traffic.held import Held
from tests.harness.traffic.load import Load
from tests.harness.waiting import holds
from towpath.haproxy.admin import ADMIN_SOCKET, MASTER_SOCKET


def verdicts(node) -> list[str]:
    """The last that it logged of each peer. On a busy machine it may have changed its mind."""
    return list(dict(re.findall(r'"peer": "(\w+)", "verdict": "(\w+)"', node.log)).values())


def replica_on(node, app="chat"):
    return next(replica for replica in node.cluster.replicas(app) if replica.node is node)


def reaches(node, replica):
    return node.get("/chat", timeout_s=1).headers["x-replica"] == replica.id


def assert_ended_by_the_proxy(request):
    """The client's own timeout does not count."""
    error = request.exception()
    assert isinstance(error, ConnectionError) if error else request.result().status >= 500


def test_an_unreachable_node_is_avoided_without_a_controller_and_stuck_requests_end(
    cluster, network
):
    cluster.start(nodes=3, peer_timeout=2)
    cluster.deploy("chat", http_app(replicas=3))
    *others, away = cluster.nodes.values()
    lost, replicas = replica_on(away), cluster.replicas("chat")
    with ThreadPoolExecutor(12) as pool:
        held = []
        while not lost.stats()["holding"]:
            assert len(held) < 12
            held.append(pool.submit(others[0].post, "/chat?hold"))
            cluster.wait(lambda: sum(r.stats()["holding"] for r in replicas) == len(held))
        cluster.controller.kill()
        network.isolate(away.host)
        shunned(cluster, others, "/chat", lost)
        with Load([node.url for node in others], "/chat") as load:
            cluster.wait(held[-1].done, "the request on the lost node to be ended")
        for replica in replicas:
            replica.set(holding=False)
    load.assert_clean()
    assert_ended_by_the_proxy(held[-1])
    assert all(future.result().status == 200 for future in held[:-1])
    assert away.get("/chat").headers["x-replica"] == lost.id, "it serves from its own replica"

    network.heal()
    for node in others:
        cluster.wait(lambda node=node: reaches(node, lost), "the node to be used again")
    assert starts(cluster, lost) == 1


def test_a_stuck_request_ends_although_haproxy_takes_no_command_at_first(cluster, network):
    cluster.start([{}, {"label": "runs=yes"}], peer_timeout=2)
    cluster.deploy("chat", http_app(node_labels={"runs": "yes"}))
    near, away = cluster.nodes.values()
    held = Held(near, "chat")
    near.reload()
    cluster.controller.kill()
    sockets = [near.state_dir / "proxy" / name for name in (ADMIN_SOCKET, MASTER_SOCKET)]
    for path in sockets:
        path.rename(path.with_suffix(".hidden"))
    network.isolate(away.host)
    cluster.wait(lambda: "ending requests that wait for a gone node" in near.log, "the first try")
    holds(lambda: not held.future.done(), "the request waits", for_s=1)
    for path in sockets:
        path.with_suffix(".hidden").rename(path)
    cluster.wait(held.future.done, "the request to be ended")
    assert_ended_by_the_proxy(held.future)


@pytest.mark.extended
def test_a_node_that_was_cut_off_returns_and_the_surplus_drains(cluster, network):
    cluster.start(nodes=2, **QUICK_LOSS)
    cluster.deploy("chat", http_app(replicas=2))
    near, away = cluster.nodes.values()
    lost = replica_on(away)
    network.isolate(away.host)
    shunned(cluster, [near], "/chat", lost)
    shunned(cluster, [away], "/chat", replica_on(near))
    with Load(cluster.urls, "/chat", app="chat") as load:
        cluster.wait(lambda: [r.node for r in cluster.replicas("chat")] == [near] * 2)
        assert away.status()["state"] == "LOST"
        network.heal()
        cluster.wait(lambda: {r.node for r in cluster.replicas("chat")} == {near, away})
        cluster.settle("chat")
        cluster.wait(lambda: sum("replica.py" in line for line in cluster.leftovers()) == 2)
    load.assert_clean()


def test_one_way_faults_between_nodes_cost_only_the_paths_that_are_broken(cluster, network):
    cluster.start(nodes=2, peer_timeout=2)
    cluster.deploy("chat", http_app(replicas=2))
    n1, n2 = cluster.nodes.values()
    on_n1, on_n2, before = replica_on(n1), replica_on(n2), pids(cluster, "chat")

    network.block(n1.host, n2.host)
    shunned(cluster, [n1], "/chat", on_n2)
    with Load(cluster.urls, "/chat") as load:
        cluster.wait(lambda: reaches(n2, on_n1), "the other direction to stay in use")
    load.assert_clean()
    failed = [f for f in cluster.call("GET", "/v1/doctor")["findings"] if not f["ok"]]
    assert [(f["node"], f["check"]) for f in failed] == [("n1", "reaches n2")]
    assert "firewall" in failed[0]["remedy"]
    network.heal()
    cluster.wait(lambda: reaches(n1, on_n2), "the path to be used again")

    network.drop(n1.host, n2.host)  # Replies vanish too, so neither can use the other.
    shunned(cluster, [n1], "/chat", on_n2)
    shunned(cluster, [n2], "/chat", on_n1)
    with Load(cluster.urls, "/chat") as load:
        load.more(40)
    load.assert_clean()
    assert pids(cluster, "chat") == before


@pytest.mark.extended
def test_a_controller_that_hears_no_node_moves_nothing(cluster, network):
    cluster.start(nodes=2, node_timeout=3)
    cluster.deploy("chat", http_app(replicas=2))
    before = pids(cluster, "chat")
    with Load(cluster.urls, "/chat") as load:
        for node in cluster.nodes.values():
            network.drop(node.host, cluster.controller.host)
        holds(lambda: cluster.targets("chat").keys() == before.keys(), "the same targets", for_s=6)
        cluster.put("other", http_app())
        network.heal()
        cluster.settle()
        assert all(node.get("/other").status == 200 for node in cluster.nodes.values())
    load.assert_clean()
    assert pids(cluster, "chat") == before


@pytest.mark.extended
def test_a_rollout_waits_for_a_proxy_that_serves_but_cannot_reach_the_controller(cluster, network):
    cluster.start(nodes=[{"label": {"runs": "chat"}}, {}, {}], **QUICK_LOSS)
    spec = {"node_labels": {"runs": "chat"}}
    cluster.deploy("chat", http_app(**spec))
    deaf, (old,) = cluster.nodes["n3"], cluster.replicas("chat")
    with Load(cluster.urls, "/chat", app="chat") as load:
        network.block(deaf.host, cluster.controller.host)
        cluster.put("chat", http_app("2", **spec))
        cluster.wait(lambda: deaf.status()["state"] == "LOST", "the node to count as lost")
        cluster.wait(lambda: old.id not in cluster.targets("chat"), "the new revision")
        load.more(40)
        # The answer to a poll that was already open may have told it of the new replica too.
        cluster.wait(lambda: reaches(deaf, old), "the old replica to be still in use")
        network.heal()
        cluster.settle("chat")
        cluster.wait(lambda: deaf.get("/chat").json["version"] == "2", "it to catch up")
    load.assert_clean()


@pytest.mark.extended
def test_a_home_that_was_cut_off_does_not_take_the_traffic_back(cluster, network):
    cluster.start(nodes=3, peer_timeout=2)
    cluster.deploy("chat", http_app(replicas=3, max_ongoing_requests=1))
    home = cluster.nodes[cluster.app("chat")["home"]]
    others = [node for node in cluster.nodes.values() if node is not home]
    replicas, lost = cluster.replicas("chat"), replica_on(home)
    term = cluster.watch("TARGET_GROUPS")["value"]["chat/http"]["home_term"]
    cluster.controller.kill()
    network.isolate(home.host)
    shunned(cluster, others, "/chat", lost, in_a_row=4)
    cluster.wait(lambda: verdicts(home) == ["gone"] * 2, "the home to miss both peers")
    network.heal()
    cluster.wait(lambda: "home proxy moved" in home.log, "the old home to hear of its successor")
    cluster.wait(lambda: verdicts(home) == ["alive"] * 2, "it to hear both peers")
    cluster.wait(lambda: reaches(others[0], lost), "its replica's return")

    with Load(cluster.urls, "/chat?delay=0.02", workers=8, pause_s=0) as load:
        replies = [
            node.get("/chat?delay=0.02").json for _ in range(5) for node in cluster.nodes.values()
        ]
        cluster.controller.start()
        cluster.wait(lambda: cluster.app("chat")["home"] not in (None, home.name), "the new home")
    load.assert_clean()
    assert {reply["running"] for reply in replies} == {1}
    assert all(replica.stats()["requests"] for replica in replicas)
    assert cluster.watch("TARGET_GROUPS")["value"]["chat/http"]["home_term"] == term + 1

"""`max_ongoing_requests` holds over all proxies together, through the app's home."""

import asyncio

import pytest

from tests.e2e.serving import (
    Outsider,
    deploy_asleep,
    flood,
    later,
    release,
    results,
    running,
    send_through,
    statuses,
    unfinished,
    wait_waiting,
)
from tests.harness.apps import http_app
from tests.harness.traffic.load import BALANCED, Balancer, Load
from tests.harness.waiting import holds

NODES = 3


def filled(cluster, name, *, replicas=1, **fields):
    """An app that allows one request per replica, and has one held on each."""
    cluster.deploy(name, http_app(replicas=replicas, max_ongoing_requests=1, **fields))
    held = send_through(cluster.nodes.values(), replicas, f"/{name}?hold")
    servers = cluster.replicas(name)
    cluster.wait(lambda: running(servers) == [1] * replicas, "every replica to be full")
    return servers, held


def test_a_cold_app_never_passes_its_limit_and_later_replicas_share_the_backlog(shared):
    spec = http_app(replicas={"min": 0, "max": 1}, max_ongoing_requests=4)
    deploy_asleep(shared, {"cold": spec})
    assert not shared.replicas("cold", None)
    answers = later(asyncio.run, flood(shared.urls, 500, "/cold?hold&delay=0.01"))
    [first] = shared.wait(lambda: shared.replicas("cold"), "the first replica")
    wait_waiting(shared, "cold", 496)

    shared.put("cold", spec | {"replicas": {"min": 0, "max": 3}})
    shared.wait(lambda: running(shared.replicas("cold")) == [4, 4, 4], "three full replicas")
    replicas = shared.replicas("cold")
    release(replica for replica in replicas if replica.id != first.id)
    wait_waiting(shared, "cold", 0)
    release([first])

    [answers] = results([answers])
    assert set(answers) == {(200, replica.id) for replica in replicas}
    assert answers[200, first.id] == 4
    assert [replica.stats()["peak"] for replica in replicas] == [4, 4, 4]


def test_waiting_requests_are_served_in_order_whichever_node_they_entered(shared):
    replicas, sent = filled(shared, "fair")
    nodes = list(shared.nodes.values()) * 2
    for number, node in enumerate(nodes):
        sent.append(later(node.post, "/fair", headers={"x-request-id": f"r{number}"}))
        wait_waiting(shared, "fair", number + 1)
    release(replicas)
    assert statuses(sent) == {200}
    assert [entry["id"] for entry in shared.journal("post")[1:]] == [f"r{n}" for n in range(6)]


def test_waiting_requests_go_to_whichever_replica_frees_first(shared):
    (stuck, freed), held = filled(shared, "first", replicas=2)
    waiting = send_through(shared.nodes.values(), 6, "/first")
    wait_waiting(shared, "first", 6)
    release([freed])
    assert {reply.headers["x-replica"] for reply in results(waiting)} == {freed.id}
    release([stuck])
    assert statuses(held) == {200}


@pytest.mark.parametrize("room", [0, 2])
def test_a_full_queue_answers_503_with_retry_after_on_every_node(shared, room):
    replicas, sent = filled(shared, "full", max_queued_requests=room)
    sent += send_through(shared.nodes.values(), room, "/full")
    wait_waiting(shared, "full", room)
    for node in shared.nodes.values():
        refused = node.post("/full")
        assert refused.status == 503
        assert int(refused.headers["retry-after"]) >= 1
    release(replicas)
    assert statuses(sent) == {200}
    assert shared.node.post("/full").status == 200
    assert replicas[0].stats()["requests"] == room + 2


def test_a_request_whose_client_has_gone_reaches_no_replica(shared):
    replicas, held = filled(shared, "gone")
    connections = [unfinished(node, "/gone") for node in shared.nodes.values()]
    wait_waiting(shared, "gone", 3)
    for connection in connections:
        connection.close()
    # Behind those on each path, so that the home has seen them go.
    behind = send_through(shared.nodes.values(), 3, "/gone")
    holds(lambda: running(replicas) == [1], "the replica has one request", for_s=1)
    release(replicas)
    assert statuses(held + behind) == {200}
    assert not [entry for entry in shared.journal("post") if entry["id"].startswith("gone")]


def test_a_higher_limit_admits_waiting_requests_with_no_restart_or_reload(shared):
    before = [node.status()["proxy"] for node in shared.nodes.values()]
    replicas, sent = filled(shared, "more")
    sent += send_through(shared.nodes.values(), 4, "/more?hold")
    wait_waiting(shared, "more", 4)
    shared.deploy("more", http_app(max_ongoing_requests=3))
    wait_waiting(shared, "more", 2)
    release(replicas)
    assert statuses(sent) == {200}
    assert replicas[0].stats()["peak"] == 3
    assert [node.status()["proxy"] for node in shared.nodes.values()] == before


def test_a_replica_sees_the_same_request_through_the_home_and_past_it(shared):
    shared.deploy("hop", http_app(max_ongoing_requests=1))
    seen = [node.get("/hop/hop/x?y=1").json for node in shared.nodes.values()]
    for node, request in zip(shared.nodes.values(), seen, strict=True):
        headers = request["headers"]
        assert request["path"] == "/hop/x"
        assert headers["x-forwarded-prefix"] == "/hop"
        assert headers["x-forwarded-host"] == node.url.removeprefix("http://")
        assert headers["x-forwarded-for"] == seen[0]["headers"]["x-forwarded-for"]
        assert not [name for name in headers if name.startswith("x-towpath")]


@pytest.mark.extended
def test_a_wait_past_the_queue_timeout_answers_503_with_retry_after(cluster):
    cluster.start(nodes=2, queue_timeout=1)
    replicas, held = filled(cluster, "slow")
    for refused in results(send_through(cluster.nodes.values(), 2, "/slow")):
        assert refused.status == 503
        assert int(refused.headers["retry-after"]) >= 1
    release(replicas)
    assert statuses(held) == {200}
    assert replicas[0].stats()["requests"] == 1


def test_a_successor_takes_over_with_no_controller_and_keeps_the_app(cluster):
    cluster.start(nodes=3, peer_timeout=2)
    server = Outsider(cluster)
    cluster.deploy("chat", {"targets": [server.address], "max_ongoing_requests": 2})
    home = cluster.nodes[cluster.app("chat")["home"]]
    others = [node for node in cluster.nodes.values() if node is not home]
    # Its saved state must name it as the home, for its return to be a danger.
    home.restart()
    cluster.settle("chat")
    assert cluster.app("chat")["home"] == home.name

    cluster.controller.kill()
    home.power_off()
    for node in others:
        cluster.wait(lambda node=node: node.get("/chat").status == 200, f"{node.name} to serve")
    sent = send_through(others, 4, "/chat?hold")
    cluster.wait(lambda: running([server]) == [2], "the replica to be full")

    home.start()
    cluster.wait(lambda: home.get("/-/healthz").status == 200, "the old home to serve")
    sent += send_through([home], 2, "/chat?hold")
    holds(lambda: running([server]) == [2], "the limit holds", for_s=1)
    cluster.controller.start()
    wait_waiting(cluster, "chat", 4)
    cluster.wait(lambda: cluster.app("chat")["home"] != home.name, "status to name the successor")

    release([server])
    assert statuses(sent) == {200}
    assert server.stats()["peak"] == 2


def test_draining_the_home_fails_no_request(cluster):
    cluster.start(nodes=3, **BALANCED)
    cluster.deploy("chat", http_app(replicas=2, max_ongoing_requests=2))
    home = cluster.nodes[cluster.app("chat")["home"]]
    with Balancer(cluster.urls) as healthy, Load(healthy, "/chat?delay=0.05", workers=8) as load:
        cluster.call("POST", f"/v1/nodes/{home.name}/drain")
        cluster.wait(lambda: home.status()["state"] == "DRAINED", "the home to drain")
        home.power_off()
        load.more(30)
    load.assert_clean()
    assert cluster.app("chat")["home"] not in (None, home.name)

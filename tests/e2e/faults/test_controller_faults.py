"""Traffic does not depend on the controller, and its return moves nothing."""

import shutil
import signal

import pytest

from tests.e2e.disruptions import (
    QUICK_LOSS,
    Feed,
    SmallDisk,
    haproxy_pids,
    pids,
    starts,
    wait_saved,
)
from tests.harness.apps import http_app
from tests.harness.traffic.load import Load
from tests.harness.traffic.streams import EventStream
from tests.harness.waiting import holds


def test_restarts_fail_no_request_restart_no_replica_and_publish_every_live_target(cluster):
    cluster.start(nodes=3)
    cluster.deploy("chat", http_app(replicas=3))
    before, paused = pids(cluster, "chat"), cluster.nodes["n2"]
    proxies = [haproxy_pids(node) for node in cluster.nodes.values()]
    with (
        Load(cluster.urls, "/chat", app="chat") as load,
        EventStream(paused.url, "/chat") as stream,
        Feed(cluster, "chat") as feed,
    ):
        for kill in (True, False):
            seen = cluster.wait(lambda: len(feed.versions))
            paused.pause()
            cluster.controller.restart(kill=kill)
            cluster.wait(lambda seen=seen: len(feed.versions) > seen, "the feed to resume")
            load.more()
            paused.resume()
            cluster.settle("chat")
    load.assert_clean()
    stream.assert_clean()
    assert all(version == set(before) for version in feed.versions), feed.versions
    assert pids(cluster, "chat") == before
    assert [haproxy_pids(node) for node in cluster.nodes.values()] == proxies


def test_a_pause_of_twice_the_node_timeout_moves_nothing(cluster):
    cluster.start(nodes=2, node_timeout=4)
    cluster.deploy("chat", http_app(replicas=2))
    before, events = pids(cluster, "chat"), cluster.events()
    with Load(cluster.urls, "/chat") as load, Feed(cluster, "chat") as feed:
        cluster.wait(lambda: feed.versions)
        cluster.controller.pause()
        holds(lambda: not load.failures, "no request fails", for_s=8)
        cluster.controller.resume()
        cluster.deploy("other", http_app(replicas=2))
    load.assert_clean()
    later = cluster.events()[len(events) :]
    assert not [event for event in later if event.get("app") != "other"], later
    assert all(version == set(before) for version in feed.versions)
    assert pids(cluster, "chat") == before


def test_without_a_controller_agents_keep_routes_and_replicas_and_a_new_one_waits(cluster):
    cluster.start(nodes=2)
    cluster.deploy("chat", http_app(replicas=2))
    victim = cluster.replicas("chat")[0]
    wait_saved(victim.node)
    cluster.controller.kill()
    with Load(cluster.urls, "/chat", methods=["GET"]) as load:
        victim.node.restart(kill=True)
        victim.signal(signal.SIGKILL)
        cluster.wait(lambda: starts(cluster, victim) == 2, "the agent to restart the replica")
        for node in cluster.nodes.values():
            cluster.wait(lambda n=node: n.get("/chat").headers["x-replica"] == victim.id)

        new = cluster.add_node(wait=False)
        cluster.wait(lambda: new.get("/-/healthz").status == 503, "the new proxy to start")
        assert new.get("/chat").status == 503
        assert new.log.count("Cannot reach the controller") == 1
        cluster.controller.start()
        new.wait_ready()
        assert new.get("/chat").status == 200
    load.assert_clean()


def test_agents_ignore_a_controller_with_an_empty_store_until_they_are_told_to_move(cluster):
    cluster.start()
    cluster.deploy("chat", http_app())
    node, before = cluster.node, pids(cluster, "chat")
    with Load(node.url, "/chat") as load:
        cluster.controller.stop()
        shutil.rmtree(cluster.controller.state_dir)
        cluster.controller.start()
        cluster.put("other", http_app())
        stranger = cluster.status()["cluster"]
        cluster.wait(lambda: f"--cluster {stranger}" in node.log, "the agent to say how to move")
        told = len(node.log)
        node.restart()
        cluster.wait(lambda: f"--cluster {stranger}" in node.log[told:], "it to say so again")
    load.assert_clean()
    assert node.get("/-/routes").json == {"/chat": "chat"}
    assert node.get("/chat").json["pid"] in before.values()

    node.restart(cluster=stranger)
    cluster.settle("other")
    assert node.get("/-/routes").json == {"/other": "other"}
    cluster.wait(lambda: not {p.pid for p in node.processes()} & {*before.values()}, "chat to end")


@pytest.mark.extended
def test_agents_keep_serving_when_the_controller_has_another_token(cluster):
    cluster.start()
    cluster.deploy("chat", http_app())
    with Load(cluster.urls, "/chat") as load:
        cluster.controller.stop()
        cluster.controller.env["TOWPATH_TOKEN"] = "the-token-of-another-cluster"
        cluster.controller.start(state_dir=cluster.directory / "another")
        cluster.node.restart()
        cluster.wait(lambda: "set TOWPATH_TOKEN" in cluster.node.log, "the agent to say why")
    load.assert_clean()
    assert cluster.node.running


def test_losing_the_machine_of_the_controller_fails_only_what_ran_there(cluster):
    cluster.start(nodes=2)
    cluster.deploy("chat", http_app(replicas=2))
    lost, survivor = cluster.nodes.values()
    with Load(survivor.url, "/chat") as load:
        load.more()
        cluster.controller.power_off()
        lost.freeze()
        lost.power_off()
        after = load.more(60)
    assert {(outcome.error, outcome.node) for outcome in after} == {(None, survivor.name)}
    assert {failure.method for failure in load.failures} <= {"POST"}
    assert len(load.failures) <= 2, "each of the two POST workers had one request in flight"


@pytest.mark.extended
def test_everything_comes_back_after_every_machine_reboots_in_any_order(cluster):
    cluster.start(nodes=2, **QUICK_LOSS)
    cluster.apply(
        {"chat": http_app(replicas=2), "limited": http_app(replicas=2, max_ongoing_requests=4)}
    )
    controller, (n1, n2) = cluster.controller, cluster.nodes.values()
    placed = pids(cluster, "chat").keys()

    def serves(node):
        return all(node.get(f"/{app}", timeout_s=5).status == 200 for app in ("chat", "limited"))

    wait_saved(n2)
    for order in ([n2, n1, controller], [controller, n1, n2]):
        for machine in order:
            machine.power_off()
        for machine in order:
            machine.start()
            if machine is order[0] is n2:
                cluster.wait(lambda: serves(n2), "one node to serve by itself")
                assert n2.get("/chat").headers["x-replica"] in placed
        for node in (n1, n2):
            node.wait_ready()
        cluster.settle()
        cluster.wait(lambda: len(cluster.replicas("chat")) == 2 and serves(n1) and serves(n2))
        with Load(cluster.urls, "/limited", app="limited") as load:
            load.more()
        load.assert_clean()


@pytest.mark.root
@pytest.mark.extended
def test_a_full_disk_refuses_the_write_with_its_cause_and_traffic_goes_on(cluster):
    cluster.start()
    disk = SmallDisk(cluster.controller)
    cluster.deploy("chat", http_app())
    large = http_app(env={f"PAD{n}": "x" * 30_000 for n in range(4)})
    with Load(cluster.urls, "/chat") as load:
        # The store empties its log soon after a write, which would make room again.
        cluster.wait(lambda: not disk.path("state.db-wal").stat().st_size, "an empty log")
        disk.fill()
        reply = cluster.api("PUT", "/v1/apps/large", json=large)
        assert reply.status == 503
        assert "full" in reply.json["error"]
        load.more()
        cluster.wait(lambda: list(cluster.status()["apps"]) == ["chat"], "status without it")
        disk.empty()
        cluster.wait(lambda: cluster.put("large", large), "writes to work again")
        cluster.settle("large")
    load.assert_clean()


@pytest.mark.extended
def test_a_damaged_store_is_refused_and_traffic_goes_on(cluster):
    cluster.start()
    cluster.deploy("chat", http_app())
    controller, before = cluster.controller, pids(cluster, "chat")
    with Load(cluster.urls, "/chat") as load:
        controller.stop()
        path = controller.state_dir / "state.db"
        sound = path.read_bytes()
        for damaged in (b"", sound[:100] + bytes(len(sound) - 100)):
            told = len(controller.log)
            path.write_bytes(damaged)
            assert controller.start(wait=False).exit_code() != 0
            assert "is damaged" in controller.log[told:]
            assert path.read_bytes() == damaged
        path.write_bytes(sound)
        controller.start()
        cluster.settle("chat")
    load.assert_clean()
    assert pids(cluster, "chat") == before

"""New revisions under load, with replicas that die at once on SIGTERM."""

import time
from collections import Counter
from contextlib import contextmanager

import pytest

from tests.harness.apps import http_app
from tests.harness.processes import alive
from tests.harness.shared import only_haproxy
from tests.harness.traffic.load import Load
from tests.harness.traffic.streams import EventStream, WebSocket
from tests.harness.waiting import holds


@contextmanager
def traffic(cluster):
    """Requests and short streams through every node, of which none may fail."""
    with (
        Load(cluster.urls, "/chat?delay=0.02", app="chat") as load,
        EventStream(cluster.urls, "/chat", length=5) as events,
        WebSocket(cluster.urls, "/chat", length=5) as socket,
    ):
        yield load
    for each in (load, events, socket):
        each.assert_clean()


def versions(load):
    return {outcome.version for outcome in load.more()}


def revisions(cluster, state="RUNNING"):
    return Counter(replica.revision for replica in cluster.replicas("chat", state))


def counts_of_targets(cluster, since):
    """In each version published after the snapshot `since`."""
    ids = set(since["value"]["chat/http"]["targets"])
    for patch in cluster.watch("TARGET_GROUPS/chat", since["cursor"], delta=True)["patches"]:
        for id, target in patch["chat/http"].get("targets", {}).items():
            (ids.discard if target is None else ids.add)(id)
        yield len(ids)


@pytest.mark.parametrize(
    ("fields", "fewest", "most"),
    [({}, 4, 5), ({"max_surge": "100%"}, 4, 8), ({"max_surge": 0, "max_unavailable": 1}, 3, 4)],
    ids=["default", "all at once", "no surge"],
)
def test_a_rollout_fails_nothing_and_stays_within_its_bounds(trio, fields, fewest, most):
    trio.deploy("chat", http_app(replicas=4, **fields))
    old, since = trio.replicas("chat"), trio.watch("TARGET_GROUPS/chat")
    with traffic(trio) as load:
        trio.deploy("chat", http_app("2", replicas=4, **fields))
        assert versions(load) == {"2"}
    counts = list(counts_of_targets(trio, since))
    assert fewest <= min(counts) <= max(counts) <= most
    assert revisions(trio, None) == {2: 4}
    assert not any(alive(replica.pid) for replica in old)


@only_haproxy
def test_no_replica_stops_while_a_paused_agents_proxy_still_uses_it(trio):
    trio.deploy("chat", http_app(replicas=3, max_surge="100%"))
    old, paused = trio.replicas("chat"), trio.nodes["n3"]
    with traffic(trio):
        paused.pause()
        trio.put("chat", http_app("2", replicas=3, max_surge="100%"))
        holds(lambda: all(alive(replica.pid) for replica in old), "old replicas run", for_s=3)
        assert not trio.app("chat")["settled"]
        paused.resume()
        trio.settle()
    assert revisions(trio, None) == {2: 3}


def test_a_new_replica_gets_requests_once_healthy_and_counts_after_min_healthy(trio):
    trio.deploy("chat", http_app())
    (old,) = trio.replicas("chat")
    with traffic(trio) as load:
        trio.put("chat", http_app("2", env={"UNHEALTHY": "1"}, min_healthy="2s"))
        (new,) = trio.wait(lambda: trio.replicas("chat", "STARTING"))
        trio.wait(new.stats)
        assert versions(load) == {"1"}
        healthy_at = time.monotonic()
        new.set(healthy=True)
        trio.wait(lambda: old.id not in trio.targets("chat"))
        assert time.monotonic() - healthy_at >= 2
        trio.settle()


def test_a_revision_that_cannot_start_rolls_back_and_fails_the_apply(trio):
    trio.deploy("chat", http_app(replicas=2))
    old = trio.replicas("chat")
    broken = http_app(replicas=2, command="echo weights are missing; exit 7")
    with traffic(trio):
        result = trio.cli("apply", trio.app_file({"chat": broken}), "--wait", check=False)
        trio.wait(lambda: trio.replicas("chat", None) == old)
    assert result.returncode != 0
    assert "code 7" in result.stderr
    assert "weights are missing" in result.stderr
    assert (trio.app("chat")["revision"], trio.app("chat")["failed_revision"]) == (1, 2)
    assert any("code 7" in event["reason"] for event in trio.events())


@only_haproxy
@pytest.mark.parametrize(
    "fields",
    [{"env": {"EXIT_AFTER": "0.4"}}, {"env": {"UNHEALTHY": "1"}, "start_timeout": "1s"}],
    ids=["keeps dying", "never healthy"],
)
def test_a_revision_that_never_proves_itself_rolls_back(trio, fields):
    trio.deploy("chat", http_app(replicas=2))
    old = trio.replicas("chat")
    trio.put("chat", http_app("2", replicas=2, min_healthy="5s", **fields))
    trio.wait(lambda: trio.app("chat").get("failed_revision") == 2)
    trio.wait(lambda: trio.replicas("chat", None) == old)
    trio.deploy("chat", http_app("3", replicas=2))
    assert not trio.app("chat").get("failed_revision")


def test_the_newest_spec_wins_in_the_middle_of_a_rollout(trio):
    trio.deploy("chat", http_app(replicas=3))
    with traffic(trio) as load:
        trio.put("chat", http_app("2", replicas=3, min_healthy="1h"))
        trio.wait(lambda: revisions(trio)[2])
        trio.put("chat", http_app("3", replicas=3, env={"START_DELAY": "3600"}))
        trio.wait(lambda: revisions(trio, "STARTING")[3])
        trio.deploy("chat", http_app("4", replicas=3))
        assert versions(load) == {"4"}
    assert revisions(trio, None) == {4: 3}


def test_restart_and_rollback_fail_nothing(trio):
    trio.deploy("chat", http_app(replicas=2))
    with traffic(trio) as load:
        trio.deploy("chat", http_app("2", replicas=2))
        trio.call("POST", "/v1/apps/chat/rollback")
        trio.settle()
        assert versions(load) == {"1"}
        before = trio.replicas("chat")
        trio.call("POST", "/v1/apps/chat/restart")
        trio.settle()
        assert not any(alive(replica.pid) for replica in before)
        assert versions(load) == {"1"}
        trio.call("POST", "/v1/apps/chat/rollback", {"revision": 2})
        trio.settle()
        assert versions(load) == {"2"}
    assert trio.call("GET", "/v1/apps/chat")["env"] == {"VERSION": "2"}


@only_haproxy
def test_a_few_revisions_are_kept(trio):
    trio.deploy("chat", http_app(replicas=0))
    assert trio.api("POST", "/v1/apps/chat/rollback").status == 409
    for version in range(2, 31):
        trio.deploy("chat", http_app(version, replicas=0))
    listed = trio.call("GET", "/v1/apps/chat/revisions")
    kept = {each["number"]: each["run"]["env"]["VERSION"] for each in listed["revisions"]}
    assert listed["current"] == 30
    assert kept.items() >= {28: "28", 29: "29", 30: "30"}.items()
    assert 1 not in kept
    assert trio.api("POST", "/v1/apps/chat/rollback", json={"revision": 1}).status in (404, 409)


def test_scaling_up_and_down_fails_nothing(trio):
    trio.deploy("chat", http_app())
    with traffic(trio):
        for count in (5, 2, 4, 1):
            trio.scale("chat", count)
            assert revisions(trio, None) == {1: count}


def test_a_rollout_goes_on_after_the_controller_is_killed(cluster):
    cluster.start(nodes=2)
    cluster.deploy("chat", http_app(replicas=3))
    with traffic(cluster):
        cluster.put("chat", http_app("2", replicas=3, min_healthy="700ms"))
        first = cluster.wait(lambda: [r for r in cluster.replicas("chat") if r.revision == 2])
        cluster.controller.restart(kill=True)
        cluster.settle()
    assert revisions(cluster, None) == {2: 3}
    assert set(first) <= set(cluster.replicas("chat"))


@pytest.mark.extended
def test_with_no_room_to_surge_status_names_the_setting(cluster):
    cluster.start(agent={"cpus": 2})
    cluster.deploy("chat", http_app(replicas=2, cpus=1))
    with traffic(cluster) as load:
        cluster.put("chat", http_app("2", replicas=2, cpus=1))
        cluster.wait(lambda: cluster.app("chat")["blocked"])
        assert "max_unavailable" in cluster.app("chat")["message"]
        assert versions(load) == {"1"}
        cluster.deploy("chat", http_app("2", replicas=2, cpus=1, max_unavailable=1))
        assert versions(load) == {"2"}

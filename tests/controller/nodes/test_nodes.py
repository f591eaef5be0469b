"""Nodes, proxies and homes, on a fake clock."""

import pytest

from tests.controller.world import World, spec
from towpath.controller.nodes import membership, shutdown
from towpath.controller.nodes.checks import take_checks
from towpath.controller.state.refusals import Refusal
from towpath.controller.workloads import commands


def lost(world):
    return sorted(name for name, node in world.state.nodes.items() if node.lost)


def proxy(world, name="n1"):
    return world.status().nodes[name].proxy


def homes(world):
    return [home["node"] for home in world.feeds.value("TARGET_GROUPS")["a/http"]["homes"]]


def test_a_node_is_lost_after_ten_seconds_and_its_replicas_are_placed_elsewhere():
    world = World()
    world.apply(a=spec(replicas=3))
    world.settle()
    world.nodes["n2"].power_off()
    world.run(9.5)
    assert lost(world) == []
    world.run(0.5)
    assert lost(world) == ["n2"]
    world.settle()
    assert sorted(each["node"] for each in world.targets("a").values()) in (
        ["n1", "n1", "n3"],
        ["n1", "n3", "n3"],
    )


def test_when_most_fall_silent_nothing_moves_for_a_minute():
    world = World()
    world.nodes["n1"].reachable = world.nodes["n2"].reachable = False
    world.run(69)
    assert lost(world) == []
    assert len(world.feeds.value("PROXIES")["http"]) == 3
    world.run(3)
    assert lost(world) == ["n1", "n2"]


def test_when_all_fall_silent_nothing_moves_until_one_reports():
    world = World()
    for node in world.nodes.values():
        node.reachable = False
    world.run(600)
    world.nodes["n1"].reachable = True
    world.run(55)
    assert lost(world) == []
    world.run(10)
    assert lost(world) == ["n2", "n3"]


def test_a_silent_agent_is_not_a_failed_proxy_and_its_lone_replica_serves_on():
    world = World(0)
    world.add_node(labels={"k": "v"}), world.add_node()
    world.apply(a=spec(node_labels={"k": "v"}))
    world.settle()
    world.nodes["n1"].agent_runs = False
    world.run(120)
    assert (lost(world), proxy(world).state, len(world.targets("a"))) == (["n1"], "HEALTHY", 1)


def test_a_proxy_that_came_back_during_a_pause_is_not_taken_for_dead():
    world = World(2)
    world.apply(a=spec())
    world.settle()
    world.nodes["n2"].reachable = world.nodes["n2"].agent_runs = False
    world.run(20)
    world.nodes["n2"].reachable = True
    world.now += 20 - world.now % 2
    world.command(commands.scale, "a", 0)
    world.run(10)
    assert [replica.state for replica in world.app("a").replicas.values()] == ["DRAINING"]


def test_only_three_failed_checks_in_a_row_restart_a_proxy():
    world = World(1)
    for check in ["refused", "silent", "answered", "refused", "silent"]:
        world.command(take_checks, "n1", check)
    assert (proxy(world).state, proxy(world).restarts) == ("HEALTHY", 0)
    world.command(take_checks, "n1", "refused")
    assert (proxy(world).state, proxy(world).restarts) == ("STARTING", 1)
    assert world.feeds.value("PROXIES")["http"] == {}


def test_the_time_to_become_ready_grows_with_each_restart():
    world = World(0)
    world.add_node().answer = lambda: "answered"
    world.run(65)
    assert [event.reason for event in world.events("proxy UNHEALTHY")] == [
        f"it was not ready within {seconds}s" for seconds in (10, 20, 30)
    ]


def test_a_draining_proxy_serves_for_its_period_and_then_until_it_is_idle():
    world = World(2)
    world.apply(a=spec())
    world.settle()
    world.command(membership.set_draining, "n1", True)
    assert list(world.feeds.value("PROXIES")["http"]) == ["n2"]
    world.run(14)
    assert proxy(world).state == "DRAINING"
    world.nodes["n1"].requests.append(("elsewhere", "a", world.now + 20))
    world.run(19)
    assert not world.status().nodes["n1"].settled
    world.run(3)
    assert (proxy(world).state, world.status().nodes["n1"].state) == ("DRAINED", "DRAINED")


@pytest.mark.parametrize("new_controller", [False, True])
def test_a_drained_proxy_that_its_agent_never_stopped_is_live_while_it_answers(new_controller):
    world = World()
    world.apply(a=spec())
    world.settle()
    world.command(membership.set_draining, "n3", True)
    while proxy(world, "n3").state != "DRAINED":
        world.tick()
    world.nodes["n3"].agent_runs = False
    if new_controller:
        world.start_controller()
    world.run(20)
    world.command(commands.scale, "a", 0)
    world.run(20)
    assert [replica.state for replica in world.app("a").replicas.values()] == ["DRAINING"]
    assert world.status().nodes["n3"].blocked
    world.nodes["n3"].power_off()
    world.run(10)
    assert not world.app("a").replicas and world.status().nodes["n3"].state == "DRAINED"


def test_replicas_with_nowhere_to_go_keep_serving():
    world = World(1)
    world.apply(a=spec())
    world.settle()
    world.command(membership.set_draining, "n1", True)
    world.run(1000)
    node = world.status().nodes["n1"]
    assert node.blocked and "nowhere to go" in node.message
    assert (len(world.targets("a")), node.proxy.state) == (1, "DRAINING")


def test_a_replica_with_nowhere_to_go_outlives_a_failed_check():
    world = World(1)
    world.apply(a=spec())
    world.settle()
    world.command(membership.set_draining, "n1", True)
    [(name, process)] = world.nodes["n1"].processes.items()
    process.started_at = world.now + 3
    world.run(2)
    assert not world.targets("a")
    world.run(60)
    assert list(world.targets("a")) == [name]
    world.add_node()
    world.run(30)
    assert world.status().nodes["n1"].state == "DRAINED"


def test_a_shutdown_stops_proxies_before_replicas_and_keeps_specs():
    world = World()
    world.apply(a=spec(replicas=3))
    world.settle()
    world.command(shutdown.shut_down)
    while any(node.proxy_runs for node in world.nodes.values()):
        assert len(world.targets("a")) == 3
        world.tick()
    world.settle()
    assert (world.status().state, world.state.replicas) == ("SHUT_DOWN", {})
    world.command(shutdown.resume)
    world.settle()
    assert len(world.targets("a")) == 3


def test_a_home_that_returns_joins_at_the_end():
    world = World()
    world.apply(a=spec(max_ongoing_requests=1))
    world.settle()
    first, *others = homes(world)
    world.nodes[first].power_off()
    world.run(12)
    assert homes(world) == others
    world.nodes[first].power_on()
    world.run(6)
    assert homes(world) == [*others, first]
    assert world.feeds.value("TARGET_GROUPS")["a/http"]["home_term"] == 1


def test_the_controller_follows_a_move_of_home_that_agents_made_without_it():
    world = World()
    world.apply(a=spec(max_ongoing_requests=1))
    world.settle()
    first, *others = homes(world)
    report = world.nodes[others[0]].report(world.now)
    world.deliver(others[0], report.model_copy(update={"home_terms": {"a": 1}}))
    world.tick()
    assert homes(world) == [*others, first]


@pytest.mark.parametrize(
    ("name", "facts", "remedy"),
    [
        ("n1", {"agent_id": "another", "address": "10.9.9.9"}, "--node"),
        ("n9", {}, "towpath forget n1"),
        ("n9", {"address": "127.0.0.1"}, "loopback"),
    ],
)
def test_a_node_that_clashes_with_the_others_is_refused(name, facts, remedy):
    world = World(1)
    with pytest.raises(Refusal, match=remedy):
        world.command(membership.admit, name, world.nodes["n1"].facts.model_copy(update=facts))


def test_facts_that_could_not_be_read_back_are_not_stored():
    world = World(1)
    facts = world.nodes["n1"].facts.model_copy(update={"cpus": float("inf")})
    with pytest.raises(Refusal, match="cpus"):
        world.command(membership.admit, "n1", facts)


def test_a_starting_proxy_is_not_restarted_before_its_first_check():
    world = World(0)
    world.check_proxies = lambda: None
    node = world.add_node()
    world.run(3 * world.settings.proxy_start_timeout)
    del world.check_proxies
    world.run(2 * world.settings.proxy_check_interval)
    assert world.state.nodes[node.name].proxy == "HEALTHY"
    assert not world.events("proxy UNHEALTHY")

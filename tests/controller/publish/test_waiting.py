"""What `--wait` is told: never done too soon, never given up too soon, never left waiting."""

import pytest

from tests.controller.world import World, spec
from towpath.controller.loop import step
from towpath.controller.nodes import membership, shutdown
from towpath.controller.workloads import commands


@pytest.fixture
def lone():
    """The only node of a cluster is never declared lost."""
    world = World(1)
    world.apply(a=spec())
    world.settle()
    return world


@pytest.mark.parametrize(
    "change",
    [
        lambda world: world.apply(a=spec(route="/b")),
        lambda world: world.apply(a=spec(2)),
        lambda world: world.command(commands.delete, "a"),
    ],
    ids=["route", "rollout", "delete"],
)
def test_a_change_is_blocked_once_the_only_node_has_been_silent_for_node_timeout(lone, change):
    lone.nodes["n1"].agent_runs = False
    change(lone)
    lone.run(8)
    assert not lone.app("a").blocked
    lone.run(4)
    assert lone.app("a").blocked and "n1 is silent" in lone.app("a").message
    lone.nodes["n1"].agent_runs = True
    lone.settle()


def test_a_shutdown_is_blocked_by_replicas_on_a_silent_node(lone):
    lone.command(shutdown.shut_down)
    while lone.state.cluster.shutdown != "replicas":
        lone.tick()
    lone.nodes["n1"].agent_runs = False
    lone.run(12)
    assert lone.status().blocked and "n1 is silent" in lone.status().message


def test_a_drain_is_blocked_by_a_replacement_that_cannot_start(lone):
    lone.apply(a=spec(env={"START": "3"}))
    lone.settle()
    other = lone.add_node()
    lone.run(4)
    lone.command(membership.set_draining, "n1", True)
    lone.tick()
    for process in other.processes.values():
        process.order = process.order | {"run": process.order["run"] | {"env": {"BROKEN": "1"}}}
    lone.run(10)
    node = lone.status().nodes["n1"]
    assert node.blocked and "exited with code 1" in node.message


def test_a_proxy_is_not_drained_on_the_word_of_an_agent_that_has_since_gone():
    world = World()
    world.command(membership.set_draining, "n1", True)
    world.run(2)
    world.nodes["n1"].agent_runs = False
    world.run(60)
    node = world.status().nodes["n1"]
    assert (node.state, node.proxy.state, node.blocked) == ("DRAINING", "DRAINING", True)
    world.nodes["n1"].power_off()
    world.run(10)
    assert world.status().nodes["n1"].state == "DRAINED"


def test_a_pause_does_not_make_the_last_word_of_an_agent_new_again():
    world = World()
    world.command(membership.set_draining, "n1", True)
    world.run(2)
    world.nodes["n1"].agent_runs = False
    world.pause(60)
    assert world.status().nodes["n1"].proxy.state == "DRAINING"
    world.nodes["n1"].agent_runs = True
    world.tick()
    assert world.status().nodes["n1"].proxy.state == "DRAINED"


def test_an_app_is_no_longer_blocked_once_a_replica_begins_to_leave_it_room():
    world = World(0)
    node = world.add_node(gpus=["0"])
    world.apply(a=spec(gpus=1), b=spec(gpus=1))
    world.run(5)
    assert world.app("b").blocked
    node.requests.append((f"{node.facts.address}:30000", "a", world.now + 60))
    world.command(commands.scale, "a", 0)
    world.run(30)
    assert not world.app("b").blocked
    world.settle()


def test_a_change_is_not_settled_while_it_cannot_be_stored(lone):
    lone.apply(a=spec(replicas=2))
    lone.exchange(lone.nodes["n1"])
    step.decide(lone.editor)
    step.abandon(lone.editor, lone.feeds)
    assert len(lone.targets("a")) == 1
    assert (lone.app("a").settled, lone.app("a").blocked) == (False, True)
    lone.settle()
    assert len(lone.targets("a")) == 2


def test_an_app_gets_the_last_node_to_return_from_a_common_silence():
    world = World(2)
    world.add_node(labels={"k": "v"})
    world.run(4)
    for node in world.nodes.values():
        node.reachable = False
    world.run(20)
    world.apply(a=spec(node_labels={"k": "v"}))
    for node in world.nodes.values():
        node.reachable = True
        world.run(2)
    world.settle(30)
    assert len(world.targets("a")) == 1

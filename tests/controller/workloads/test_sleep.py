"""When replicas sleep, wake, and are stopped in their sleep."""

import pytest

from tests.controller.model_world import SLEEP, ModelWorld, gpus, model
from towpath.controller.nodes import membership, shutdown
from towpath.controller.workloads import commands


@pytest.fixture
def world():
    """App a sleeps, and b is loaded and idle."""
    world = ModelWorld(gpus(24))
    world.deploy(a=model(sleep=SLEEP), b=model(sleep=SLEEP))
    world.run(3)
    assert (world.states("a"), world.states("b")) == (["SLEEPING"], ["RUNNING"])
    return world


def test_an_idle_replica_sleeps_and_a_request_wakes_the_same_process():
    world = ModelWorld(gpus(24))
    world.deploy(a=model(sleep=SLEEP, idle_after=5))
    [name] = world.targets("a")
    world.run(15)
    assert (world.app("a").state, world.states("a"), world.targets("a")) == (
        "IDLE",
        ["SLEEPING"],
        {},
    )
    assert world.ask("a").replica == name


@pytest.mark.parametrize("needs", [{"gib": 20}, {"gib": 0, "gpus": 1}], ids=["sized", "whole"])
def test_busy_models_swap_by_sleeping_and_never_start_again(needs):
    world = ModelWorld(gpus(24))
    world.deploy(a=model(sleep=SLEEP, **needs), b=model(sleep=SLEEP, **needs))
    world.keep_busy("a")
    world.keep_busy("b")
    world.run(60)
    assert len(world.events("wake replica")) >= 3
    assert (world.starts("a"), world.starts("b")) == (1, 1)


def test_a_request_that_comes_while_its_replica_falls_asleep_wakes_it():
    world = ModelWorld(gpus(24, 24))
    world.deploy(a=model(sleep=SLEEP, idle_after=5))
    while world.states("a") == ["RUNNING"]:
        world.tick()
    assert world.ask("a").replica and world.starts("a") == 1


def test_a_sleeper_survives_a_restart_of_the_controller(world):
    world.start_controller()
    world.run(30)
    assert world.ask("a").replica and world.starts("a") == 1


@pytest.mark.parametrize(
    ("needs", "states"),
    [({"gib": 22}, [["SLEEPING"]] * 2), ({"gib": 23}, [[], ["SLEEPING"]]), ({"gib": 24}, [[], []])],
)
def test_sleepers_are_stopped_only_as_far_as_their_remainder_is_needed(world, needs, states):
    world.use("a", "b")
    world.deploy(c=model(**needs))
    assert [world.states("a"), world.states("b")] == states


def test_a_replica_is_stopped_and_not_put_to_sleep_when_its_memory_is_needed():
    world = ModelWorld(gpus(24))
    world.deploy(**{name: model(sleep=SLEEP, memory="200GiB") for name in "ab"})
    assert (world.states("a"), world.events("sleep replica")) == ([], [])


@pytest.mark.parametrize("hook", ["sleep", "wake"])
def test_a_failed_hook_ends_in_a_stop_and_a_normal_start_with_the_request_still_held(hook):
    world = ModelWorld(gpus(24))
    world.deploy(a=model(sleep=SLEEP, env={f"{hook.upper()}_FAILS": "1"}), b=model())
    request = world.ask("a")
    assert world.nodes["n1"].processes[request.replica].started_at > request.sent_at
    reasons = {event.reason for event in world.state.events.values()}
    assert hook == "wake" or "it failed to sleep" in reasons


def test_a_replica_that_keeps_a_websocket_is_stopped_and_not_put_to_sleep_under_it():
    world = ModelWorld(gpus(24))
    world.deploy(a=model(sleep=SLEEP, drain_timeout=5))
    [target] = world.targets("a").values()
    world.nodes["n1"].websockets.add(f"{target['ip']}:{target['port']}")
    world.deploy(b=model())
    assert (world.states("a"), world.events("sleep replica")) == ([], [])


def test_a_sleeper_that_a_reboot_ended_is_not_started_again(world):
    world.nodes["n1"].power_off()
    world.nodes["n1"].power_on()
    world.run(10)
    assert (world.states("a"), world.states("b")) == ([], ["RUNNING"])


@pytest.mark.parametrize(
    "change",
    [
        lambda world: world.apply(a=model(version=2, sleep=SLEEP)),
        lambda world: world.command(commands.scale, "a", 0),
        lambda world: world.command(commands.delete, "a"),
        lambda world: world.command(membership.set_draining, "n1", True),
        lambda world: world.command(shutdown.shut_down),
    ],
    ids=["revision", "fixed count", "delete", "drain", "shutdown"],
)
def test_a_sleeper_that_can_never_be_woken_is_stopped(world, change):
    [name] = world.app("a").replicas
    change(world)
    world.run(10)
    assert name not in world.nodes["n1"].processes and name not in world.state.replicas


def test_scaling_to_a_fixed_count_wakes_a_sleeper(world):
    [name] = world.app("a").replicas
    world.command(commands.scale, "a", 1)
    world.settle()
    assert list(world.targets("a")) == [name]


def test_a_sleeper_whose_request_has_gone_sleeps_on(world):
    world.ask("b", length_s=40)
    world.send("a")
    world.run(15)
    assert world.states("b") == ["DRAINING"]
    world.nodes["n1"].held.clear()
    world.run(40)
    assert (world.states("a"), world.states("b")) == (["SLEEPING"], ["RUNNING"])

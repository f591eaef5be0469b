"""Models that are swapped out and in while they have a canary."""

import pytest

from tests.controller.model_world import SLEEP, ModelWorld, gpus, model


def with_canary(world, name, gib, **fields):
    world.deploy(**{name: model(gib, **fields)})
    world.apply(**{name: model(gib, 2, canary="10%", min_healthy=1, **fields)})
    world.run(15)


def serving(world, name):
    return sorted(target["revision"] for target in world.targets(name).values())


def test_with_room_for_one_replica_it_is_the_stable_revision_that_returns():
    world = ModelWorld(gpus(24))
    world.deploy(b=model(20))
    with_canary(world, "a", 20)
    world.use("b", "a")
    assert serving(world, "a") == [1]


def test_a_canary_that_can_never_fit_gets_no_request_refused():
    world = ModelWorld(gpus(24))
    world.deploy(b=model(20))
    world.deploy(a=model(20))
    world.apply(a=model(30, canary="10%"))
    world.keep_busy("b")
    world.run(5)
    assert world.ask("a").replica


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
def test_the_canary_alone_makes_room_and_does_not_take_it_back_at_once(busy):
    world = ModelWorld(gpus(24))
    world.deploy(b=model(12))
    with_canary(world, "a", 12)
    targets = world.targets("a")
    stable, canary = sorted(targets, key=lambda name: targets[name]["revision"])
    if busy:  # A running request makes the canary look the more valuable of the two.
        both = [world.send("a", length_s=4), world.send("a", length_s=4)]
        world.tick()
        next(each for each in both if each.replica != canary).length_s = 0
        world.tick()
    world.use("b", "b", "b")
    assert (list(world.targets("a")), world.starts("b")) == ([stable], 2)
    world.keep_busy("a")
    world.run(20)
    assert serving(world, "a") == [1, 2]


def test_a_canary_is_not_left_with_all_requests_when_the_stable_replica_must_go():
    world = ModelWorld(gpus(24, 8))
    world.deploy(b=model(20))
    world.deploy(a=model(20))
    world.deploy(a=model(8, canary="10%"))
    world.use("a", "b")
    assert serving(world, "a") == []


def test_nothing_loads_for_a_refused_request_to_a_model_with_a_canary():
    world = ModelWorld(gpus(24))
    with_canary(world, "a", 12, start_timeout=10)
    world.deploy(high=model(24, priority=1))
    world.keep_busy("high")
    world.run(3)
    assert world.ask("a").refusal
    world.clients.clear()
    world.run(20)
    assert world.loaded() == ["high"]


def test_both_revisions_sleep_when_idle_and_both_are_woken():
    world = ModelWorld(gpus(24, 24))
    with_canary(world, "a", 20, sleep=SLEEP, idle_after=20)
    world.run(30)
    assert world.states("a") == ["SLEEPING", "SLEEPING"]
    world.use("a")
    assert (serving(world, "a"), world.starts("a")) == ([1, 2], 2)

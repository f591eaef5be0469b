"""Who is evicted for whom. `ModelWorld` checks at each tick that nothing is overbooked or cut."""

from itertools import pairwise

import pytest

from tests.controller.model_world import GIB, ModelWorld, gpus, model
from tests.controller.world import spec
from towpath.controller.nodes import load, membership
from towpath.controller.publish.models import models
from towpath.controller.state.refusals import Conflict, NotFound
from towpath.controller.workloads import commands


def world_with(*nodes, **apps):
    """The apps have been proven, and only those with a `min` run."""
    world = ModelWorld(*nodes)
    world.deploy(**{name: brief(app) for name, app in apps.items()})
    world.run(4)
    world.deploy(**apps)
    world.state.events.clear()
    return world


def brief(app):
    return app.model_copy(update={"replicas": app.replicas.model_copy(update={"idle_after": 1})})


@pytest.mark.parametrize(
    "needs",
    [{"gib": 20}, {"gib": 0, "gpus": 1}, {"gib": 0, "memory": "200GiB"}, {"gib": 0, "cpus": 3}],
    ids=["gpu_memory", "gpus", "memory", "cpus"],
)
def test_an_idle_model_makes_room_at_once_and_both_are_told_why(needs):
    world = world_with(gpus(24, cpus=4), a=model(**needs), b=model(**needs))
    world.use("a")
    request = world.send("b")
    world.tick()
    assert world.app("b").message == "waiting for room: on n1, app a must leave first"
    assert world.app("a").message == "it is leaving to make room for app b"
    assert world.answer(request).replica and request.waited_s <= 3
    assert [each.reason for each in world.events("evict replica")] == ["to make room for app b"]
    world.run(5)
    assert (world.app("a").state, world.app("a").message) == (
        "IDLE",
        "evicted to make room for app b",
    )


@pytest.mark.parametrize("replicas", [1, {"min": 1, "max": 2}])
def test_a_model_that_is_always_on_also_has_its_requests_held_while_room_is_made(replicas):
    world = world_with(gpus(24), idle=model())
    world.use("idle")
    world.apply(always=model(replicas=replicas, models=["m"]))
    world.tick()
    assert world.ask("always").replica
    assert world.evicted() == ["idle"]


def test_the_least_recently_used_goes_on_whichever_node_it_is():
    world = world_with(gpus(24), gpus(24), gpus(24), **{name: model() for name in "abcd"})
    world.use("a", "b", "c", "a", "d")
    assert world.evicted() == ["b"]


def test_a_lower_priority_goes_first_even_if_it_is_in_use():
    world = world_with(gpus(24, 24), low=model(priority=-1), idle=model(), new=model())
    world.use("idle")
    world.keep_busy("low")
    world.run(15)
    world.ask("new")
    assert world.evicted()[0] == "low"


def test_an_idle_model_goes_before_a_spare_replica_and_that_before_a_last_one():
    apps = {"idle": model(), "two": model(most=2), "one": model(), "x": model(), "y": model()}
    world = world_with(gpus(24, 24, 24, 24), **apps)
    world.use("idle")
    world.keep_busy("one", 1)
    world.keep_busy("two", 4)
    world.run(15)
    for newcomer in "xy":
        world.keep_busy(newcomer, 1)
        world.run(8)
    world.run(60)
    assert (world.evicted(), world.loaded()) == (["idle", "two"], ["one", "two", "x", "y"])


def test_only_what_makes_the_newcomer_fit_is_evicted():
    world = world_with(gpus(24, 8), a=model(2), b=model(6), c=model(20), new=model(18))
    world.use("b", "a", "c", "new")
    assert world.evicted() == ["c"]


def test_no_app_goes_below_its_min_and_a_model_that_cannot_fit_is_refused_at_once():
    world = world_with(gpus(24), a=model(10, most=2), big=model(20))
    world.deploy(a=model(10, least=1, most=2))
    world.keep_busy("a", 4)
    world.run(20)
    request = world.ask("big")
    assert (request.refusal, request.waited_s <= 1) == ("no node has room for the app", True)
    assert (world.evicted(), world.loaded()) == ([], ["a", "a"])


@pytest.mark.parametrize("ticks", range(4))
def test_a_model_that_has_only_just_become_busy_is_evicted_for_no_lower_one(ticks):
    world = world_with(gpus(24), high=model(priority=1), low=model())
    world.use("high")
    world.run(40)
    world.send("high", length_s=20)
    for _ in range(ticks):
        world.tick()
    world.send("low")
    world.run(10)
    assert world.evicted() == []


def test_a_busy_model_is_evicted_for_no_lower_one_and_nothing_loads_for_a_refused_request():
    world = world_with(gpus(24), high=model(priority=1), low=model(start_timeout=30))
    world.keep_busy("high")
    world.run(15)
    request = world.send("low")
    world.run(2)
    assert "app high is in use, and has a higher priority" in world.app("low").message
    assert not world.app("low").blocked
    assert world.answer(request).refusal == (
        "the app is waiting for room: on n1, app high is in use, and has a higher priority"
    )
    world.clients.clear()
    world.run(30)
    assert (world.evicted(), world.starts("low")) == ([], 0)
    assert world.ask("low").replica


def test_a_model_is_not_starved_by_one_whose_clients_never_pause():
    world = world_with(gpus(24), a=model(), b=model(env={"START": "2"}))
    world.keep_busy("a", length_s=4)
    world.run(2)
    request = world.ask("b")
    min_uptime_s, longest_request_s, start_s = 10, 5, 2
    assert request.replica and request.waited_s <= min_uptime_s + longest_request_s + start_s + 1


def test_busy_models_take_turns_at_most_once_per_min_uptime():
    world = world_with(gpus(24), a=model(), b=model(), c=model())
    for name in "abc":
        world.keep_busy(name)
    world.run(120)
    times = [event.time for event in world.events("evict replica")]
    assert min(later - earlier for earlier, later in pairwise(times)) >= 10
    assert world.evicted()[:6] == list("abcabc")
    assert not any(request.refusal for request in world.sent)


def test_with_no_min_uptime_a_model_still_serves_those_that_it_was_started_for():
    world = world_with(gpus(24), a=model(min_uptime=0), b=model(min_uptime=0))
    requests = [world.send(name) for name in "ab" * 5]
    world.run(15)
    assert all(request.replica for request in requests)
    assert (world.starts("a"), world.starts("b")) == (1, 1)


def test_small_models_that_take_turns_do_not_starve_a_large_one():
    small = {name: model(12) for name in "abcd"}
    world = world_with(gpus(24), large=model(24), **small)
    for name in small:
        world.keep_busy(name, 2)
        world.run(6)
    request = world.ask("large")
    assert request.replica and request.waited_s < 45


def test_requests_for_a_victim_wait_their_turn_and_do_not_revive_it():
    world = world_with(gpus(24), a=model(), b=model())
    world.ask("a", length_s=30)
    for_b = world.send("b")
    world.run(15)
    assert world.states("a") == ["DRAINING"]
    for_a = world.answer(world.send("a"))
    assert for_a.replica and for_b.replica and for_b.answered_at < for_a.answered_at


def test_a_victims_last_requests_do_not_make_it_load_again():
    world = world_with(gpus(24), a=model(), b=model())
    world.ask("a", length_s=30)
    world.ask("b")
    world.run(60)
    assert (world.loaded(), world.starts("a")) == (["b"], 1)


def test_room_that_is_being_made_stays_with_its_app_through_a_controller_restart():
    world = world_with(gpus(24), a=model(), b=model(), c=model(priority=1))
    world.ask("a", length_s=30)
    for_b = world.send("b")
    world.run(15)
    world.start_controller()
    for_c = world.ask("c")
    assert for_b.replica and for_b.answered_at < for_c.answered_at


def test_a_queued_replica_takes_room_that_comes_free_sooner_elsewhere():
    world = world_with(gpus(24), gpus(24), a=model(), b=model())
    world.deploy(fixed=spec(gpus=1))
    world.ask("a", length_s=200)
    request = world.send("b")
    world.run(15)
    world.command(commands.delete, "fixed")
    assert world.answer(request).replica and request.waited_s < 20


def test_a_starting_model_is_not_evicted():
    world = world_with(gpus(24), slow=model(env={"START": "40"}), high=model(priority=1))
    first = world.send("slow")
    world.run(2)
    assert world.ask("high").answered_at > first.answered_at
    assert world.starts("slow") == 1


def test_a_client_of_the_python_api_gets_room_and_keeps_it_until_it_can_choose():
    world = world_with(gpus(24), a=model(min_uptime=0), b=model(min_uptime=0))
    world.use("a")
    while not world.targets("b"):
        world.command(load.wake, "b")
        world.tick()
    world.send("a")
    world.run(2)
    assert world.loaded() == ["b"]


def test_changing_one_app_leaves_a_loaded_model_alone():
    world = world_with(gpus(24), a=model(), b=model())
    world.use("a")
    world.deploy(a=model(priority=5, min_uptime=1), b=model(route="/x"), web=spec())
    assert (world.loaded(), world.starts("a")) == (["a", "web"], 1)


def test_ten_models_are_proven_in_turn_beside_one_that_is_in_use():
    world = world_with(gpus(24), busy=model(6))
    world.keep_busy("busy")
    world.run(15)
    for version in (1, 2):
        world.apply(**{f"m{number}": model(6, version) for number in range(10)})
        assert world.app("m9").message.startswith(("waiting for room", "0 of 1"))
        while not all(app.settled for app in world.status().apps.values()):
            assert not any(app.blocked for app in world.status().apps.values()) and world.now < 200
            world.tick()
        assert {app.stable for name, app in world.state.apps.items() if name != "busy"} == {version}
    assert "busy" not in world.evicted()


def test_a_model_that_cannot_start_gives_up_its_room_and_stays_failed():
    world = ModelWorld(gpus(24))
    world.deploy(broken=model(env={"BROKEN": "1"}), good=model())
    broken = world.app("broken")
    assert (world.loaded(), broken.state, broken.failed_revision) == (["good"], "FAILED", 1)
    assert "exited with code 1" in broken.message


def test_a_model_that_cannot_start_is_listed_as_failed():
    world = ModelWorld(gpus(24))
    world.apply(broken=model(env={"BROKEN": "1"}, models=["org/name"]))
    world.run(10)
    assert [each.state for each in models(world.state, with_output=True)] == ["FAILED"]
    with pytest.raises(NotFound, match="that is a model of app broken"):
        commands.find(world.state, "org/name")


def test_a_model_larger_than_the_node_is_told_that_evicting_would_not_help():
    world = world_with(gpus(24), small=model())
    world.use("small")
    world.apply(large=model(30))
    world.run(2)
    assert "(needs 30GiB, 24GiB free) even if all else leaves it" in world.app("large").message


def test_a_node_that_has_had_no_time_to_report_is_not_said_to_report():
    world = ModelWorld(gpus(24))
    world.start_controller()
    with pytest.raises(Conflict, match="not yet had time to report"):
        world.command(membership.forget, "n1")


@pytest.mark.parametrize("name", ["new", "old"], ids=["first revision", "rollout"])
def test_a_misconfigured_model_keeps_its_room_only_until_another_needs_it(name):
    world = world_with(gpus(24), good=model(), old=model())
    world.apply(**{name: model(env={"WRONG_PATH": "1"})})
    world.run(60)
    assert world.states(name) == ["STARTING"]
    request = world.ask("good")
    assert request.replica and request.waited_s <= 5
    world.run(30)
    assert (world.loaded(), world.states(name)) == (["good"], [])
    assert world.app(name).failed_revision == {"new": 1, "old": 2}[name]
    assert "failing its check (HTTP 404); check the health path" in world.app(name).message


def test_a_rollback_for_room_leaves_the_stable_replica_serving():
    world = world_with(gpus(24, 24), good=model(), old=model())
    world.use("old")
    serving = set(world.app("old").replicas)
    world.apply(old=model(env={"WRONG_PATH": "1"}))
    world.keep_busy("old")
    world.run(15)
    assert world.ask("good").replica
    world.run(10)
    assert (set(world.app("old").replicas), world.app("old").failed_revision) == (serving, 2)


def test_a_rollout_evicts_to_surge_and_the_victims_requests_are_held_meanwhile():
    world = world_with(gpus(24, 24), other=model())
    world.deploy(a=spec(gpus=1))
    world.keep_busy("other")
    world.run(5)
    world.apply(a=spec(2, gpus=1))
    for _ in range(80):
        world.tick()
        assert world.targets("a")
    assert (world.evicted(), world.loaded()) == (["other"], ["a", "other"])
    assert world.state.apps["a"].stable == 2
    assert not any(request.refusal for request in world.sent)


def test_an_idle_model_makes_way_for_its_own_next_revision():
    world = world_with(gpus(24), a=model())
    world.use("a")
    world.deploy(a=model(version=2))
    assert [each.revision for each in world.app("a").replicas.values()] == [2]


def test_a_drain_evicts_for_what_must_run_and_not_for_an_idle_model():
    world = ModelWorld(gpus(24, 24))
    world.deploy(fixed=spec(gpus=1), idle=model())
    world.add_node(**gpus(24, 24))
    world.run(3)
    world.deploy(a=model(), b=model())
    world.use("a", "b")
    world.command(membership.set_draining, "n1", True)
    world.run(60)
    assert world.status().nodes["n1"].state == "DRAINED"
    assert (world.evicted(), world.loaded()) == (["a"], ["b", "fixed"])


@pytest.mark.parametrize(
    ("max_unavailable", "force", "left"),
    [(0, False, 4), (1, False, 3), (2, False, 2), (0, True, 2)],
)
def test_a_drain_on_full_gpus_goes_as_far_as_max_unavailable_or_force(max_unavailable, force, left):
    world = ModelWorld(gpus(24, 24), gpus(24, 24))
    world.deploy(a=spec(gpus=1, replicas=4, max_unavailable=max_unavailable))
    world.command(membership.set_draining, "n1", True, force=force)
    world.run(60)
    node = world.status().nodes["n1"]
    assert len(world.targets("a")) == left
    assert (node.state, node.blocked) == (("DRAINED", False) if left == 2 else ("DRAINING", True))


def test_a_forced_drain_still_adds_before_it_removes_where_there_is_room():
    world = ModelWorld(gpus(24), gpus(24))
    world.deploy(a=spec(gpus=1, max_unavailable=1, env={"START": "5"}))
    world.command(membership.set_draining, "n1", True, force=True)
    for _ in range(40):
        assert world.targets("a")
        world.tick()
    assert [target["node"] for target in world.targets("a").values()] == ["n2"]


def test_a_move_into_room_that_is_kept_for_another_app_is_given_up():
    world = ModelWorld(gpus(8, memory=0))
    world.deploy(pair=spec(gpu_memory="4GiB", replicas=2))
    needs_n2 = {"memory": GIB, "env": {"START": "20"}}
    world.exchange(world.add_node(**gpus(24)))
    world.apply(slow=model(12, **needs_n2))
    world.apply(large=model(24, least=1, **needs_n2))
    world.run(15)
    assert len(world.events("move replica")) < 5

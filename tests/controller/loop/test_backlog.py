"""A command that changes more apps than one step takes up."""

import pytest

from tests.controller.model_world import ModelWorld, gpus, model
from tests.controller.simulation import APPS, DRAIN_TIMEOUT_S, Simulation
from tests.controller.test_simulation import FIRST, LAST
from tests.controller.world import World, spec
from towpath.controller.deployments import history
from towpath.controller.deployments.history import Origin
from towpath.controller.loop import backlog, step
from towpath.controller.loop.editor import MAX_EVENTS
from towpath.controller.nodes import load
from towpath.controller.state.effects import AddEvent
from towpath.controller.workloads import commands
from towpath.spec.app import AppSpec

NAMES = [f"app{n}" for n in range(7)]


@pytest.fixture(autouse=True)
def two_apps_in_a_step(monkeypatch):
    monkeypatch.setattr(backlog, "APPS_PER_STEP", 2)


def many(**fields):
    return {name: spec(**fields) for name in NAMES}


def group(world, app):
    return world.feeds.value("TARGET_GROUPS").get(f"{app}/http")


def started(world):
    return {replica.app for replica in world.state.replicas.values()}


def test_all_apps_are_stored_at_once_and_each_step_starts_and_publishes_the_next_few():
    world = World()
    world.apply(**many())
    assert {f"app/{name}" for name in NAMES} <= world.store.keys()
    for count in (2, 4, 6):
        assert started(world) == {name for name in NAMES if group(world, name)} == {*NAMES[:count]}
        assert world.editor.agenda.next_at <= world.now
        world.step()
    assert started(world) == {*NAMES} and not world.editor.agenda.backlog


def test_a_deployment_is_judged_once_its_last_app_has_had_its_turn():
    world = World()
    world.command(lambda s: history.recording(s, commands.apply(s, many(replicas=0)), Origin()))
    assert world.state.deployments["1"].outcome == "RUNNING"
    world.settle_agenda()
    assert world.state.deployments["1"].outcome == "SUCCEEDED"


def test_a_wake_and_a_small_command_go_before_the_apps_that_wait():
    world, idle = World(), {"min": 0, "max": 1, "idle_after": 1}
    world.apply(sleeper=spec(replicas=idle))
    world.run(10)
    assert not started(world)
    world.apply(**many(), sleeper=spec(replicas=idle, stop_timeout=1))
    world.observe(load.wake, "sleeper")
    world.apply(small=spec(), app6=spec(2))
    assert started(world) == {"sleeper", "small", "app6", *NAMES[:4]}


def test_an_app_that_waits_is_not_settled_until_proxies_have_its_change():
    world = World()
    world.apply(**many())
    world.settle()
    world.apply(**many(request_timeout=7))
    for node in world.nodes.values():
        world.exchange(node)
    assert not world.app("app6").settled and "waits its turn" in world.app("app6").message
    while world.editor.agenda.backlog:
        world.step()
    assert group(world, "app6")["request_timeout_s"] == 7 and not world.app("app6").settled
    world.settle()


def test_routes_and_models_that_pass_between_apps_are_published_in_one_step():
    world = World()
    world.apply(a=spec(route="/x"), b=spec(route="/y"), c=spec(models=["m"]))
    world.settle()
    provider = {"command": None, "provider": {"url": "http://127.0.0.1:9/v1"}, "models": ["m"]}
    moved = {"a": spec(route="/y"), "b": spec(route="/x"), "c": spec(models=["n"])}
    world.apply(**many(), **moved, d=AppSpec.model_validate(provider | {"targets": []}))
    assert [group(world, name)["route_prefix"] for name in "ab"] == ["/y", "/x"]
    assert [group(world, name)["models"] for name in "cd"] == [["n"], ["m"]]
    assert not group(world, "app6")


def test_the_highest_priority_gets_the_room_wherever_it_stands_in_the_file():
    world = ModelWorld(gpus(24))
    world.apply(**many(gpus=1), last=spec(gpus=1, priority=1))
    world.run(2)
    assert started(world) == {"last"}


def test_a_model_is_not_evicted_by_the_min_that_it_had_before_the_apply():
    world = ModelWorld(gpus(24))
    world.deploy(old=model())
    world.run(20)
    world.apply(new=model(least=1), **many(), old=model(least=1))
    world.run(20)
    assert not world.evicted()


def test_a_new_leader_takes_up_the_apps_that_were_waiting():
    world = World()
    world.apply(**many())
    world.start_controller()
    world.settle()
    assert started(world) == {*NAMES}


def test_an_apply_that_is_not_stored_leaves_nothing_behind_and_can_be_repeated():
    world = World()
    backlog.run_command(world.editor, commands.apply(world.state, many()))
    world.decide()
    step.abandon(world.editor, world.feeds)
    assert not world.editor.agenda.backlog and not world.state.apps
    world.apply(**dict(reversed(many().items())))
    world.settle()
    assert started(world) == {*NAMES}


def test_more_events_than_the_cluster_keeps_are_cut_short_and_counted():
    world = World()
    world.command(lambda _: (AddEvent("many", str(n)) for n in range(MAX_EVENTS + 1)))
    assert [event.reason for event in world.events("many")] == [*map(str, range(100))]
    assert [each.reason for each in world.events("omit events")] == ["the same change had 901 more"]


class ManyAtOnce(Simulation):
    def operate(self):
        super().operate()
        if self.state and self.chance(0.5):
            version, count = self.random.randrange(3), self.random.randrange(4)
            new = spec(version, replicas=count, min_healthy=1, drain_timeout=DRAIN_TIMEOUT_S)
            self.apply(**dict.fromkeys(APPS, new))
            self.promised = dict.fromkeys(APPS, count) if self.acknowledged else {}
            if self.state and self.chance(0.5):
                super().operate()


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1, 5))
def test_the_rules_hold_through_faults_when_each_step_takes_up_one_app(monkeypatch, seed):
    monkeypatch.setattr(backlog, "APPS_PER_STEP", 1)
    ManyAtOnce(seed).play(200)

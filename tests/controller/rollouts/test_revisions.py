"""Promotion, restarts and rollbacks, and revisions that never pass their check."""

from dataclasses import dataclass

import pytest

from tests.controller.fake_nodes import FakeNode, Process
from tests.controller.workloads.test_starting_elsewhere import Nodes
from tests.controller.world import World, spec
from towpath.controller.loop import step
from towpath.controller.state.refusals import Conflict
from towpath.controller.workloads import commands
from towpath.spec.app import AppSpec
from towpath.wire.report import Failure

STATIC = AppSpec(targets=["10.9.9.9:80"])


def with_canary(replicas, **fields):
    world = World()
    for version in (1, 2):
        world.apply(a=spec(version, replicas=replicas, canary="10%", **fields))
        world.settle()
    return world


def revisions(world):
    return sorted(target["revision"] for target in world.targets("a").values())


def test_a_promotion_is_refused_if_another_canary_has_replaced_the_one_that_it_names():
    world = with_canary(2)
    world.apply(a=spec(3, replicas=2, canary="10%"))
    with pytest.raises(Conflict, match="is revision 3, not 2"):
        world.command(commands.promote, "a", 2)
    world.settle()
    assert revisions(world) == [1, 3]
    world.command(commands.promote, "a", 3)
    world.settle()
    assert revisions(world) == [3, 3]


@pytest.mark.parametrize("replicas", [1, 2, 5])
def test_a_restart_during_a_canary_replaces_every_replica_and_keeps_the_canary(replicas):
    world = with_canary(replicas, env={"START": "2"})
    before, stable = set(world.targets("a")), revisions(world).count(1)
    assert world.command(commands.restart, "a").restarts == len(before)
    world.start_controller()
    while not world.app("a").settled:
        assert 1 in revisions(world) and len(revisions(world)) >= replicas
        world.tick()
    assert before.isdisjoint(world.targets("a"))
    assert (world.app("a").state, revisions(world)) == ("CANARY", [1] * stable + [3])


def test_a_rollback_ends_a_restart_during_a_canary():
    world = with_canary(3, env={"START": "2"})
    world.command(commands.restart, "a")
    world.command(commands.rollback, "a")
    world.settle()
    assert revisions(world) == [1, 1, 1]
    assert "its app was restarted" not in [each.reason for each in world.events("drain replica")]


def test_the_settings_that_targets_rule_out_return_with_the_command():
    world, own = World(), spec(replicas=3, nodes=["n1", "n2"], priority=7)
    for each in (own, STATIC, AppSpec(targets=["10.9.9.8:80"])):
        world.apply(a=each)
        world.settle()
    for number in (1, 2, 3, 1):
        world.command(commands.rollback, "a", number)
        world.start_controller()
        world.settle()
        assert (world.state.apps["a"].spec == own) == (number == 1)
    assert len(world.targets("a")) == 3


def test_a_rollback_to_targets_and_back_keeps_the_settings_that_changed_meanwhile():
    world = World()
    for each in (STATIC, spec(replicas=3)):
        world.apply(a=each)
        world.settle()
    world.command(commands.rollback, "a")
    world.apply(a=STATIC.model_copy(update={"route": "/moved"}))
    world.command(commands.rollback, "a", 2)
    assert world.state.apps["a"].spec == spec(replicas=3, route="/moved")
    world.command(commands.scale, "a", 2)
    for number in (1, 2):
        world.command(commands.rollback, "a", number)
    assert world.app("a").desired == 2


def test_models_return_with_a_revision_that_speaks_http():
    world = World()
    for each in (spec(protocols=["grpc"]), spec(2, models=["m"])):
        world.apply(a=each)
        world.settle()
    for number in (1, 2):
        world.command(commands.rollback, "a", number)
    assert world.state.apps["a"].spec == spec(2, models=["m"])


def test_an_app_that_is_deleted_and_created_in_one_step_is_prepared_again():
    world = Nodes(1)
    world.apply(a=spec(prepare="download one"))
    world.settle()

    world.editor.apply(commands.delete(world.state, "a"))
    world.apply(a=spec(prepare="download another"))
    world.settle()
    assert len(world.events("finish preparing")) == 2


def test_a_failure_that_the_store_refused_is_an_event_once_it_takes_writes_again():
    world = World(1)
    world.apply(a=spec(env={"BROKEN": "1"}))
    world.tick()
    world.deliver("n1", world.nodes["n1"].report(world.now + 1))
    world.decide()
    step.abandon(world.editor, world.feeds)
    assert not world.events("replica failed")
    world.step()
    world.step()
    assert len(world.events("replica failed")) == 1


class Hanging(Process):
    """It never passes its check, and is restarted after each `start_timeout`."""

    def report(self, now):
        report = super().report(now)
        if self.ends_at is not None:
            return report
        runs = int((now - self.started_at) // self.order["start_timeout_s"])
        failure = Failure(cause="was not ready in 10m", timed_out=True) if runs else None
        fields = {"phase": "starting", "restarts": runs, "failures": runs, "failure": failure}
        return report.model_copy(update=fields)


@dataclass
class HangingNode(FakeNode):
    hanging: bool = False

    def process_type(self, order, now):
        return (Hanging if self.hanging else Process)(order, now)


class HangingWorld(World):
    node_type = HangingNode

    def hang(self):
        for node in self.nodes.values():
            node.hanging = True

    def states(self, minutes):
        """The app's state after each minute."""
        return [self.run(60) or self.app("a").state for _ in range(minutes)]


@pytest.mark.parametrize("nodes", [2, 3])
def test_a_first_revision_that_never_passes_its_check_fails_and_stays_failed(nodes):
    world = HangingWorld(nodes)
    world.hang()
    world.apply(a=spec())
    states = world.states(45)
    assert "DEPLOYING" not in states[10:] and set(states[30:]) == {"FAILED"}
    assert world.app("a").blocked


def test_a_new_revision_that_never_passes_its_check_is_rolled_back():
    world = HangingWorld()
    world.apply(a=spec())
    world.settle()
    world.hang()
    world.apply(a=spec(2))
    assert world.states(31)[-1] == "RUNNING"
    assert world.app("a").failed_revision == 2


def test_a_stable_revision_that_no_longer_passes_its_check_is_not_deploying():
    world = HangingWorld()
    world.apply(a=spec(replicas=1))
    world.settle()
    world.hang()
    world.command(commands.scale, "a", 2)
    assert set(world.states(25)[10:]) == {"DEGRADED"}


def test_an_app_whose_check_has_the_wrong_path_fails_long_before_its_start_timeout():
    world = World()
    world.apply(a=spec(env={"WRONG_PATH": "1"}))
    world.run(12)
    assert world.app("a").state == "FAILED"
    assert "check the health path" in world.app("a").message

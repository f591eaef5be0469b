"""Deployments that change course while their `pre_deploy` is due, on a fake clock."""

from functools import partial

from tests.controller.runs.test_schedules import JobWorld
from tests.controller.world import spec
from towpath.controller.deployments import history
from towpath.controller.runs import jobs
from towpath.controller.workloads import commands


def app(version, takes=1, **fields):
    return spec(env={"TAKES": str(takes)}, source=f"sha256:{version:064}", min_healthy=1, **fields)


def ship(world, project=None, **specs):
    apply = partial(commands.apply, specs=specs, project=project, take_over=True)
    world.command(lambda s: history.recording(s, apply(s), history.Origin(project=project)))
    world.run(15)


def undo(world):
    world.command(history.undo, len(world.state.deployments), {}, "test")
    world.run(15)


def test_one_that_has_not_begun_never_runs_after_an_undo():
    world = JobWorld(1)
    ship(world, web=app(1))
    ship(world, web=app(2, pre_deploy="migrate", nodes=["typo"]))
    undo(world)
    assert [(run.state, run.node) for run in world.state.runs_of("web")] == [("FAILED", None)]
    assert (world.app("web").state, world.app("web").revision) == ("RUNNING", 1)


def test_two_projects_with_one_source_move_apart():
    world = JobWorld(1)
    ship(world, "staging", a=app(1))
    ship(world, "prod", b=app(1))
    ship(world, "staging", a=app(2, takes=600, pre_deploy="migrate"))
    ship(world, "prod", b=app(2))
    world.command(jobs.cancel, world.state.runs_of("a")[0].id, "test")
    world.run(15)
    assert [world.state.apps[name].stable for name in "ab"] == [1, 2]


def test_a_project_that_is_named_meanwhile_does_not_hold_it_up():
    world, web = JobWorld(1), app(1, takes=20, pre_deploy="migrate")
    ship(world, web=web)
    ship(world, "shop", web=web)
    world.run(40)
    assert world.app("web").state == "RUNNING"


def test_an_app_that_is_switched_off_does_not_stop_an_undo():
    world = JobWorld(1)
    for version in (1, 2):
        ship(world, web=app(version), off=app(version, replicas=0))
    undo(world)
    assert {each.spec.source for each in world.state.apps.values()} == {app(1).source}

"""An apply that has been drafted on a copy ends like one that has not, whatever happens between."""

import pytest

from tests.controller.world import World, spec
from towpath.controller.deployments import secret_values
from towpath.controller.state.effects import collect
from towpath.controller.state.refusals import Conflict
from towpath.controller.workloads import commands
from towpath.controller.workloads.drafts import Drafts

FILE = {"old": spec(2, replicas=2), "new": spec(secrets=["KEY"], route="/other/new")}


def drafted():
    world, drafts = World(), Drafts()
    world.command(secret_values.set_values, {"KEY": "first"}, "test")
    world.apply(old=spec())
    world.settle()
    collect(commands.apply(world.state.copy(), FILE, drafts=drafts))
    return world, drafts


@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda world: world.apply(old=spec(3)),
        lambda world: world.apply(new=spec(3)),
        lambda world: world.command(commands.delete, "old"),
        lambda world: world.command(secret_values.set_values, {"KEY": "second"}, "test"),
        lambda world: (world.apply(other=spec()), world.settle()),
    ],
    ids=["changed", "created", "deleted", "secret", "paths served"],
)
def test_a_change_between_the_draft_and_the_step_counts(meanwhile):
    world, drafts = drafted()
    wall = world.state.wall
    meanwhile(world)
    world.state.wall = wall
    fresh = collect(commands.apply(world.state, FILE))
    assert collect(commands.apply(world.state, FILE, drafts=drafts)) == fresh


def test_a_route_that_was_taken_meanwhile_refuses_the_apply():
    world, drafts = drafted()
    world.apply(other=spec(route="/other/new"))
    with pytest.raises(Conflict, match="in use by app other"):
        world.command(commands.apply, FILE, drafts=drafts)


def test_only_an_app_that_has_changed_is_worked_out_again(monkeypatch):
    world, drafts = drafted()
    world.command(commands.scale, "old", 3)
    again, with_spec = [], commands._with_spec
    monkeypatch.setattr(commands, "_with_spec", lambda *a: again.append(a[1]) or with_spec(*a))
    world.command(commands.apply, FILE, drafts=drafts)
    assert again == ["old"]

"""Judging a node's replicas late must not change who is evicted."""

import random

import pytest

from tests.controller.model_world import ModelWorld, gpus, model
from towpath.controller.scheduler import planner
from towpath.controller.scheduler.inputs import Demand
from towpath.controller.scheduler.inventory import ClusterInventory, needs_of
from towpath.controller.scheduler.room import Room

NEEDS = [
    {"gib": 6},
    {"gib": 12},
    {"gib": 20},
    {"gib": 12, "gpus": 2},
    {"gib": 0, "memory": "99GiB"},
]
NEWCOMERS = [*NEEDS, *({"gib": gib, "gpus": count} for gib in (0, 18) for count in (2, 3, 4))]


@pytest.mark.parametrize("seed", range(4))
def test_the_plan_is_the_same_as_when_every_replica_is_judged_at_once(monkeypatch, seed):
    chance = random.Random(seed)
    world = ModelWorld(*[gpus(24, 24, 24, 24)] * 3)
    for number in range(20):
        world.apply(**{f"m{number}": model(priority=chance.randrange(2), **chance.choice(NEEDS))})
        world.run(1)
    for name in chance.sample(sorted(world.loaded()), 5):
        world.send(name, chance.choice([1, 30]))
        world.run(1)
    demands = [Demand("new", 1, 2, needs_of(model(**needs)), priority=1) for needs in NEWCOMERS]

    def plans():
        return [planner.plan(ClusterInventory(world.state), [each])["new"] for each in demands]

    late = plans()
    assert any(len(place.evictions) > 1 for plan in late for place in plan.placements)
    monkeypatch.setattr(Room, "devices_lacking", lambda *_: 0)
    assert plans() == late

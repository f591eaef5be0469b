"""SIMULATION_SEEDS=FIRST-LAST runs other seeds."""

import os

import pytest

from tests.controller.model_simulation import ModelSimulation
from tests.controller.world import Broken
from towpath.controller.scheduler import victims
from towpath.controller.scheduler.outputs import Outlook
from towpath.controller.workloads import offers, placement

FIRST, LAST = map(int, os.environ.get("SIMULATION_SEEDS", "1-4").split("-"))
SECONDS = 200


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_models_of_equal_priority_are_all_served_in_turn(seed):
    ModelSimulation(seed).play_calmly(SECONDS)


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_the_rules_of_eviction_hold_through_faults(seed):
    ModelSimulation(seed).play(SECONDS)


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_sound_models_are_served_beside_bad_loads_clients_that_leave_and_a_lost_agent(seed):
    ModelSimulation(seed).play_with_bad_models(SECONDS)


def protect_all_that_is_in_use(demand, offer, keeps_more, now):
    """Few models are in use without a pause, so a pause of a minute counts as use too."""
    if offer.in_use(now - 60):
        return victims.Protection(Outlook.WHEN_IDLE, victims._idle_at(offer) + 60)
    return victims.Protection(Outlook.NOW)


def ignore_min(app, goal):
    return sum(goal.wanted.values()) if isinstance(app.spec.replicas, int) else 0


@pytest.mark.extended
@pytest.mark.parametrize(
    ("owner", "name", "broken", "play", "rule"),
    [
        (placement, "room_is_vacated", lambda *_: True, "play_calmly", "never overbooked"),
        (offers, "floor_of", ignore_min, "play", "never below min"),
        (victims, "app_protection", protect_all_that_is_in_use, "play_calmly", "starves|served"),
    ],
)
def test_a_rule_broken_on_purpose_is_caught(monkeypatch, owner, name, broken, play, rule):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(Broken, match=rule):
        for seed in range(1, 26):
            getattr(ModelSimulation(seed), play)(2 * SECONDS)

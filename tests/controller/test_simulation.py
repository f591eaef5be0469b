"""SIMULATION_SEEDS=FIRST-LAST runs other seeds."""

import os

import pytest

from tests.controller.simulation import Simulation
from tests.controller.world import Broken
from towpath.controller.loop import step
from towpath.controller.nodes import liveness, ports
from towpath.controller.workloads import drains

FIRST, LAST = map(int, os.environ.get("SIMULATION_SEEDS", "1-10").split("-"))
SECONDS = 300


def play(seed):
    try:
        Simulation(seed).play(SECONDS)
    except Exception as error:
        error.add_note(f"Repeat it with SIMULATION_SEEDS={seed}-{seed}")
        raise


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_the_rules_hold_through_faults_and_the_cluster_converges(seed):
    play(seed)


def publish_first(self):
    writes = self.editor.writes()
    step.publish(self.editor, self.feeds)
    if not self.chance(0.02):
        self.store = {path: text for path, text in (self.store | writes).items() if text}


@pytest.mark.parametrize(
    ("owner", "name", "broken", "rule"),
    [
        (Simulation, "store_and_publish", publish_first, "store, then publish|unknown is not"),
        (liveness, "most_are_silent", lambda state: False, "unknown is not empty"),
        (drains, "who_uses", lambda *_: None, "received is not applied"),
        (ports, "who_knows", lambda *_: None, "a port never leads to the wrong app"),
    ],
)
def test_a_rule_broken_on_purpose_is_caught_with_its_seed(monkeypatch, owner, name, broken, rule):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(Broken, match=rule) as caught:
        for seed in range(1, 26):
            play(seed)
    assert caught.value.__notes__ == [f"Repeat it with SIMULATION_SEEDS={seed}-{seed}"]

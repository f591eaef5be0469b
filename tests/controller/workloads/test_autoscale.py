"""The autoscaler on generated loads, with replicas that take minutes to start."""

import itertools
import math
import random

import pytest

from towpath.controller.workloads.autoscale import autoscale
from towpath.spec.app import Autoscaling

CONFIG = Autoscaling(min=0, max=20, target_ongoing_requests=2, scale_down_after=60, idle_after=300)
START_S = 180


def counts_for(arrivals, config=CONFIG):
    """The count in each second. A replica finishes two requests a second; the rest queue."""
    count, memory, backlog, started, counts = 1, None, 0, [-START_S], []
    for now, arriving in enumerate(arrivals):
        backlog += arriving
        count, memory = autoscale(config, count, memory, load=backlog, certain=True, now=now)
        started = (started + [now] * count)[:count]
        backlog = max(backlog - 2 * sum(now - at >= START_S for at in started), 0)
        counts.append(count)
    return counts


def turns(counts):
    """How often the count changes direction."""
    moves = [after > before for before, after in itertools.pairwise(counts) if after != before]
    return len(list(itertools.groupby(moves))) - 1


def test_a_burst_scales_up_at_once_to_what_it_needs_and_no_further():
    counts = counts_for([0] * 10 + [16] + [0] * 400)
    assert counts[10] == max(counts) == 8
    assert counts[10:70] == [8] * 60
    assert counts[-1] == 0


def test_a_ramp_up_and_down_never_passes_max_and_returns_to_min():
    ramp = [second // 40 for second in range(800)]
    counts = counts_for([*ramp, *reversed(ramp), *[0] * 100], CONFIG.model_copy(update={"min": 2}))
    assert (min(counts), counts[-1]) == (2, 2)
    assert 10 <= max(counts) <= 20
    assert turns(counts) <= 1 + 2 * len(ramp) // START_S


def test_a_square_wave_faster_than_the_delay_does_not_flap():
    counts = counts_for(([12] * 20 + [0] * 20) * 50)
    assert set(counts[600:]) == {6}


@pytest.mark.parametrize("seed", range(20))
def test_the_count_is_the_highest_need_within_the_delay(seed):
    generator = random.Random(seed)
    config, count, memory, needs = CONFIG.model_copy(update={"min": 1}), 1, None, []
    for now in range(600):
        load = generator.choice([0, 0, 1, 3, int(generator.expovariate(0.15))])
        needs.append(min(max(math.ceil(load / 2), 1), 20))
        count, memory = autoscale(config, count, memory, load=load, certain=True, now=now)
        assert count == max(needs[-61:])


def test_missing_figures_never_scale_down_and_restart_the_delay():
    count, memory = 5, None
    for now in range(1000):
        count, memory = autoscale(CONFIG, count, memory, load=0, certain=False, now=now)
    count, memory = autoscale(CONFIG, count, memory, load=0, certain=True, now=1000)
    assert count == 5
    assert memory.next_change(CONFIG) == 1060
    assert autoscale(CONFIG, count, memory, load=30, certain=False, now=1001)[0] == 15


def test_an_app_at_zero_stays_there_until_a_request_waits():
    count, memory = autoscale(CONFIG, 0, None, load=0, certain=True, now=0)
    assert count == 0
    assert autoscale(CONFIG, count, memory, load=1, certain=True, now=1)[0] == 1


@pytest.mark.parametrize(("target", "load"), [(1e-320, 1), (2, 10**400)], ids=["target", "load"])
def test_extreme_figures_ask_for_no_more_than_max(target, load):
    config = Autoscaling(max=3, target_ongoing_requests=target)
    assert autoscale(config, 1, None, load=load, certain=True, now=0)[0] == 3

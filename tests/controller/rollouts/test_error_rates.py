"""When a new revision counts as answering too many errors."""

import random

import pytest

from towpath.controller.rollouts.error_rates import Comparison
from towpath.wire.report import Counts


def compare(new, stable):
    return Comparison(*(Counts(errors=errors, requests=of) for errors, of in (new, stable)))


@pytest.mark.parametrize(
    ("new", "stable", "looks_worse", "is_worse"),
    [
        pytest.param((20, 20), (0, 20), True, True, id="all fail"),
        pytest.param((20, 20), (0, 0), True, True, id="the stable one got no request"),
        pytest.param((300, 1000), (10, 1000), True, True, id="some fail"),
        pytest.param((19, 19), (0, 1000), True, False, id="too few requests"),
        pytest.param((5, 20), (0, 1000), True, False, id="above the limit by chance"),
        pytest.param((520, 1000), (500, 1000), True, False, id="an outage hits both"),
        pytest.param((150, 1000), (0, 1000), False, False, id="below the limit"),
        pytest.param((0, 0), (0, 0), False, False, id="no traffic"),
        pytest.param((30, 25), (0, 25), True, True, id="errors ahead of requests"),
    ],
)
def test_a_limit_of_20_percent(new, stable, looks_worse, is_worse):
    found = compare(new, stable)
    assert (found.looks_worse(20), found.is_worse(20)) == (looks_worse, is_worse)


def test_an_equally_bad_revision_is_rarely_rolled_back_however_often_it_is_looked_at():
    chance, rolled_back = random.Random(1), 0
    for _ in range(200):
        new = stable = 0
        for requests in range(10, 500, 10):
            new += sum(chance.random() < 0.3 for _ in range(10))
            stable += sum(chance.random() < 0.3 for _ in range(10))
            if compare((new, requests), (stable, requests)).is_worse(20):
                rolled_back += 1
                break
    assert rolled_back <= 10

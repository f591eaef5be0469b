"""Usage over time adds up to the totals."""

from tests.controller.serving.test_usage import leap, report
from tests.controller.world import World
from towpath.controller.serving.usage import HOUR_S
from towpath.controller.serving.usage_history import usage_history
from towpath.wire.gateway import DAY_S


def series(world, since_s, by):
    found = usage_history(world.state, since_s, by, "requests").series
    assert all(each.tokens == [7 * count for count in each.requests] for each in found)
    return {each.name: each.requests for each in found}


def test_requests_fall_into_their_hour_or_day():
    world = World(node_count=1)
    report(world, "first", {("ci", "a"): 1, ("web", "a"): 2})
    leap(world, 2 * HOUR_S)
    report(world, "second", {("ci", "b"): 4})
    assert series(world, 2 * HOUR_S, "model") == {"b": [0, 0, 4], "a": [3, 0, 0]}
    assert series(world, HOUR_S, "key") == {"ci": [0, 4]}
    leap(world, 3 * DAY_S)
    assert series(world, 3 * DAY_S, "key") == {"ci": [5, 0, 0, 0], "web": [2, 0, 0, 0]}


def test_all_but_the_busiest_share_one_series():
    world = World(node_count=1)
    report(world, "only", {("ci", f"m{n}"): n for n in range(1, 10)})
    found = series(world, 1, "model")
    assert found == {f"m{n}": [n] for n in range(4, 10)} | {"*": [6]}

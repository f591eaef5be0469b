"""Usage over time, by key or by model."""

import heapq
from collections import defaultdict
from collections.abc import Callable

from towpath.controller.serving.usage import HOUR_S, KEPT_S, with_reported
from towpath.controller.state.cluster_state import ClusterState
from towpath.wire.api import UsageHistory, UsageSeries
from towpath.wire.gateway import DAY_S, UsageRow
from towpath.wire.keys import OTHERS

MOST_SERIES = 6
MEASURES: dict[str, Callable[[UsageRow], float]] = {
    "requests": lambda row: row.requests,
    "tokens": lambda row: row.input_tokens + row.output_tokens,
    "cost": lambda row: row.cost,
}


def usage_history(state: ClusterState, since_s: float, by: str, measure: str) -> UsageHistory:
    """`by` is `key` or `model`, and those with most of `measure` get a series of their own.

    A step is an hour while hours are kept, and otherwise a day.
    """
    state = with_reported(state)
    step_s = HOUR_S if since_s <= KEPT_S["hour"] else DAY_S
    first = int((state.wall - min(since_s, KEPT_S["day"])) // step_s)
    steps = int(state.wall // step_s) - first + 1
    records = [
        record
        for record in state.usage.values()
        if record.period != "earlier" and 0 <= record.start // step_s - first < steps
    ]
    sums = defaultdict[str, float](int)
    for record in records:
        sums[getattr(record.row, by)] += MEASURES[measure](record.row)
    names = heapq.nlargest(MOST_SERIES, sums, key=lambda name: sums[name])
    if len(sums) > MOST_SERIES:
        names.append(OTHERS)
    series = {
        name: UsageSeries(name=name, requests=[0] * steps, tokens=[0] * steps, cost=[0] * steps)
        for name in names
    }
    for record in records:
        row, step = record.row, record.start // step_s - first
        found = series.get(getattr(row, by)) or series[OTHERS]
        for name, amount_in in MEASURES.items():
            getattr(found, name)[step] += amount_in(row)
    return UsageHistory(start=first * step_s, step_s=step_s, series=list(series.values()))

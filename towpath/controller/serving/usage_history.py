"""Usage over time, by key or by model."""

from collections import Counter

from towpath.controller.serving.usage import HOUR_S, KEPT_S, with_reported
from towpath.controller.state.cluster_state import ClusterState
from towpath.wire.gateway import DAY_S
from towpath.wire.history import UsageHistory, UsageSeries
from towpath.wire.keys import OTHERS

MOST_SERIES = 6


def usage_history(state: ClusterState, since_s: float, by: str) -> UsageHistory:
    """`by` is `key` or `model`. A step is an hour while hours are kept, and otherwise a day."""
    state = with_reported(state)
    step_s = HOUR_S if since_s <= KEPT_S["hour"] else DAY_S
    first = int((state.wall - min(since_s, KEPT_S["day"])) // step_s)
    steps = int(state.wall // step_s) - first + 1
    records = [
        record
        for record in state.usage.values()
        if record.period != "earlier" and 0 <= record.start // step_s - first < steps
    ]
    requests = Counter[str]()
    for record in records:
        requests[getattr(record.row, by)] += record.row.requests
    names = [name for name, _ in requests.most_common(MOST_SERIES)]
    if len(requests) > MOST_SERIES:
        names.append(OTHERS)
    series = {
        name: UsageSeries(name=name, requests=[0] * steps, tokens=[0] * steps) for name in names
    }
    for record in records:
        row, step = record.row, record.start // step_s - first
        found = series.get(getattr(row, by)) or series[OTHERS]
        found.requests[step] += row.requests
        found.tokens[step] += row.input_tokens + row.output_tokens
    return UsageHistory(start=first * step_s, step_s=step_s, series=list(series.values()))

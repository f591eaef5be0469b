"""Totals of usage by key and model.

Gateways report totals and never increments. For each row of each gateway, a `CounterRecord` has
how much of it is already in the `UsageRecord`s, and the two are stored in one transaction. So a
report that arrives twice, late, or at a new leader adds exactly what has not been added.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from operator import add, attrgetter, sub

from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import CounterRecord, Period, UsageRecord
from towpath.wire.gateway import DAY_S, GatewayReport, UsageRow
from towpath.wire.keys import OTHERS, Usage

HOUR_S = 3600
STORE_EVERY_S = 2.0
MAX_RECORDS = 50_000
MOST_MERGED = 500
"""In one step, so that other decisions do not wait for long."""
_MERGE_PAUSE_S = 0.1
KEPT_S: dict[Period, float] = {"hour": 2 * DAY_S, "day": 400 * DAY_S, "earlier": math.inf}
"""How long a period's rows are kept, before they are merged into the next longer period."""
ENDED_COUNTER_S = HOUR_S
"""How long a counter that its node no longer lists is remembered, against a late report."""
ABSENT_COUNTER_S = 90 * DAY_S
"""The same for a counter of a forgotten node, which may return and report it again."""
COUNTS = ("requests", "input_tokens", "output_tokens", "cached_tokens", "unmetered", "estimated")


def _combined(how: Callable[[int, int], int], row: UsageRow, other: UsageRow | None) -> UsageRow:
    if other is None:
        return row
    return row.model_copy(update={c: how(getattr(row, c), getattr(other, c)) for c in COUNTS})


def take_report(state: ClusterState, node: str, report: GatewayReport) -> None:
    """Keep a report's totals until `store_reported` runs. This edits no record."""
    heard = state.gateways
    if node in state.nodes:
        heard.limits.take(state.nodes[node].facts.agent_id, report.limit_use)
    heard.first_token.take(node, report.counters)
    for id_, counter in report.counters.items():
        for row in counter.rows:
            place = (node, id_, row.key, row.model)
            heard.unstored[place] = _combined(max, row, heard.unstored.get(place))
    if heard.unstored or heard.limits.unstored:
        state.agenda.add_at(state.now + STORE_EVERY_S, "usage")


def store_reported(state: ClusterState) -> None:
    """Add to the records what gateways have counted since the last time."""
    unstored = state.gateways.unstored
    # A row is forgotten only once it is durable. Edits in the journal may yet be undone.
    all_durable = not state.journal
    for place, row in list(unstored.items()):
        counter = CounterRecord(node=place[0], counter=place[1], row=row, changed_at=state.wall)
        known = state.counters.get(counter.key)
        counted = known.row if known else None
        total = _combined(max, row, counted)
        if total != counted:
            state.put(counter.but(row=total))
            _add(state, "hour", state.wall, _combined(sub, total, counted))
        elif all_durable:
            del unstored[place]
    for key, spent in list(state.gateways.limits.unstored.items()):
        if state.spent.get(key) != spent:
            state.put(spent)
        elif all_durable:
            del state.gateways.limits.unstored[key]


def reconcile_usage(state: ClusterState, _: str) -> None:
    store_reported(state)
    if state.gateways.unstored or state.gateways.limits.unstored:
        state.agenda.add_at(state.now + STORE_EVERY_S, "usage")
    if state.now >= state.gateways.compact_at or len(state.usage) > MAX_RECORDS:
        state.gateways.compact_at = state.now + HOUR_S
        if _merge_old_rows(state) == MOST_MERGED:
            state.gateways.compact_at = state.now
            state.agenda.add_at(state.now + _MERGE_PAUSE_S, "usage")
        else:
            _forget_counters(state)


def _add(state: ClusterState, period: Period, time: float, row: UsageRow, end: int = 0) -> None:
    """Add a row to the hour or day that has this time, or to all that is earlier, up to `end`."""
    start = 0
    if length_s := {"hour": HOUR_S, "day": DAY_S}.get(period):
        start = int(time // length_s * length_s)
        end = start + length_s
    record = UsageRecord(period=period, start=start, end=end, row=row)
    if old := state.usage.get(record.key):
        record = record.but(row=_combined(add, row, old.row), end=max(end, old.end))
    state.put(record)


def _age(record: UsageRecord) -> tuple[int, int, str, str]:
    return record.start, record.row.requests, record.row.key, record.row.model


def _merge_old_rows(state: ClusterState) -> int:
    """Bound the number of records. Merging loses detail, and leaves the grand total as it is.

    Returns how many were merged.
    """
    # Going well below the limit keeps this from being needed again at the next report.
    most = MAX_RECORDS * 9 // 10 if len(state.usage) > MAX_RECORDS else MAX_RECORDS
    merged = 0
    for period, kept_s in KEPT_S.items():
        records = [r for r in state.usage.values() if r.period == period and r.row.key != OTHERS]
        for record in heapq.nsmallest(MOST_MERGED - merged, records, key=_age):
            if record.end > state.wall - kept_s and len(state.usage) <= most:
                break
            row = record.row
            if period == "earlier":
                row = row.model_copy(update={"key": OTHERS, "model": OTHERS})
            state.drop(record)
            _add(state, "day" if period == "hour" else "earlier", record.start, row, record.end)
            merged += 1
    return merged


def _forget_counters(state: ClusterState) -> None:
    yesterday = int(state.wall // DAY_S) - 1
    state.gateways.limits.forget_before(yesterday)
    for spent in [each for each in state.spent.values() if each.day < yesterday]:
        state.drop(spent)
    for record in list(state.counters.values()):
        kept_s: float = ABSENT_COUNTER_S
        if record.node in state.nodes:
            report = state.node_views[record.node].report
            if report is None or (report.gateway and record.counter in report.gateway.counters):
                continue
            if report.gateway:
                kept_s = ENDED_COUNTER_S
        if state.wall - record.changed_at > kept_s:
            state.drop(record)


def summed(records: Iterable[UsageRecord]) -> list[UsageRow]:
    """One row for each key and model. Every scrape of the metrics calls this on all records."""
    counts_of = attrgetter(*COUNTS)
    found: defaultdict[tuple[str, str], list[tuple[int, ...]]] = defaultdict(list)
    for record in records:
        found[record.row.key, record.row.model].append(counts_of(record.row))
    rows = []
    for (key, model), counts in sorted(found.items()):
        sums = map(sum, zip(*counts, strict=True))
        rows.append(UsageRow(key=key, model=model, **dict(zip(COUNTS, sums, strict=True))))
    return rows


def totals(state: ClusterState, since_s: float | None = None) -> Usage:
    """The totals of every period that reaches into the last `since_s`, with the latest reports."""
    store_reported(state)
    if since_s is None:
        return Usage(usage=summed(state.usage.values()))
    since = state.wall - since_s
    records = [record for record in state.usage.values() if record.end > since]
    began = min([since, *(record.start for record in records)])
    return Usage(usage=summed(records), since=began or None)

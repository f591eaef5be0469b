"""Totals of usage by key and model.

Gateways report totals and never increments. For each row of each gateway, a `CounterRecord` has
how much of it is already in the `UsageRecord`s, and the two are stored in one transaction. So a
report that arrives twice, late, or at a new leader adds exactly what has not been added.
"""

import heapq
import math
from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Iterable, MutableMapping
from operator import add, attrgetter, sub
from typing import NamedTuple

from towpath.controller.nodes.reports import node_report
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AwaitTime, Drop, Effects, Memory
from towpath.controller.state.records import CounterRecord, Period, Record, SpentRecord, UsageRecord
from towpath.wire.gateway import DAY_S, NANO, GatewayReport, UsageRow, month_of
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
SUMS = (
    "requests",
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "unmetered",
    "estimated",
    "cost",
)

UNSTORED = Memory[CounterRecord | SpentRecord | None](None, None)
"""By path, the latest totals that may not be stored yet."""
COMPACT_AT = Memory(None, 0.0)

Rows = MutableMapping[str, UsageRecord]


def _combined(how: Callable[[int, int], int], row: UsageRow, other: UsageRow | None) -> UsageRow:
    if other is None:
        return row
    both = {name: round(how(getattr(row, name), getattr(other, name)), 9) for name in SUMS}
    return row.model_copy(update=both)


def take_usage(
    state: ClusterState, node: str, report: GatewayReport, spent: Iterable[SpentRecord]
) -> Effects:
    """Remember a report's totals until `store_reported` runs."""
    yield from (UNSTORED.set(record.path, record) for record in spent)
    for id_, counter in report.counters.items():
        for row in counter.rows:
            record = CounterRecord(node=node, counter=id_, row=row, changed_at=state.wall)
            if isinstance(earlier := UNSTORED.of(state, record.path), CounterRecord):
                record = record.but(row=_combined(max, row, earlier.row))
            yield UNSTORED.set(record.path, record)


def store_reported(state: ClusterState) -> Effects:
    """Add to the records what gateways have counted since the last time."""
    added: dict[str, UsageRecord] = {}
    for path, reported in UNSTORED.all(state).items():
        assert reported is not None
        if isinstance(reported, CounterRecord):
            counted = known.row if (known := state.counters.get(reported.key)) else None
            if is_new := (total := _combined(max, reported.row, counted)) != counted:
                yield reported.but(row=total)
                _add(
                    ChainMap(added, state.usage), "hour", state.wall, _combined(sub, total, counted)
                )
        elif is_new := state.current(reported) != reported:
            yield reported
        # A total is forgotten only once it is durable, since a step may yet be undone.
        if not is_new and state.stamp(reported).position is not None:
            yield UNSTORED.forget(path)
    yield from added.values()


def with_reported(state: ClusterState) -> ClusterState:
    """A copy of the state that has the latest reports in its records."""
    return state.after(each for each in store_reported(state) if isinstance(each, Record))


def compact(state: ClusterState) -> Effects:
    """Bound the number of records. Merging loses detail, and leaves the grand total as it is."""
    if UNSTORED.all(state):
        yield AwaitTime(state.now + STORE_EVERY_S)
    if state.now < COMPACT_AT.of(state) and len(state.usage) <= MAX_RECORDS:
        return
    rows = dict(state.usage)
    is_done = _merge_old_rows(rows, state.wall) < MOST_MERGED
    yield from (Drop(record) for key, record in state.usage.items() if key not in rows)
    yield from (record for key, record in rows.items() if record is not state.usage.get(key))
    yield COMPACT_AT.set("", state.now + HOUR_S * is_done)
    yield from _forget_counters(state) if is_done else [AwaitTime(state.now + _MERGE_PAUSE_S)]


def _add(rows: Rows, period: Period, time: float, row: UsageRow, end: int = 0) -> None:
    """Add a row to the hour or day that has this time, or to all that is earlier, up to `end`."""
    start = 0
    if length_s := {"hour": HOUR_S, "day": DAY_S}.get(period):
        start = int(time // length_s * length_s)
        end = start + length_s
    record = UsageRecord(period=period, start=start, end=end, row=row)
    if old := rows.get(record.key):
        record = record.but(row=_combined(add, row, old.row), end=max(end, old.end))
    rows[record.key] = record


def _age(record: UsageRecord) -> tuple[int, int, str, str]:
    return record.start, record.row.requests, record.row.key, record.row.model


def _merge_old_rows(rows: Rows, wall: float) -> int:
    """Returns how many were merged."""
    # Going well below the limit keeps this from being needed again at the next report.
    most = MAX_RECORDS * 9 // 10 if len(rows) > MAX_RECORDS else MAX_RECORDS
    merged = 0
    for period, kept_s in KEPT_S.items():
        records = [r for r in rows.values() if r.period == period and r.row.key != OTHERS]
        for record in heapq.nsmallest(MOST_MERGED - merged, records, key=_age):
            if record.end > wall - kept_s and len(rows) <= most:
                break
            row = rows.pop(record.key).row
            if period == "earlier":
                row = row.model_copy(update={"key": OTHERS, "model": OTHERS})
            _add(rows, "day" if period == "hour" else "earlier", record.start, row, record.end)
            merged += 1
    return merged


def _forget_counters(state: ClusterState) -> Effects:
    yesterday = int(state.wall // DAY_S) - 1
    for each in state.spent.values():
        if each.day < (month_of(yesterday) if each.cost else yesterday):
            yield Drop(each)
    for record in state.counters.values():
        kept_s: float = ABSENT_COUNTER_S
        if record.node in state.nodes:
            report = node_report(state, record.node)
            if report is None or (report.gateway and record.counter in report.gateway.counters):
                continue
            if report.gateway:
                kept_s = ENDED_COUNTER_S
        if state.wall - record.changed_at > kept_s:
            yield Drop(record)


def summed(records: Iterable[UsageRecord]) -> list[UsageRow]:
    """One row for each key and model. Every scrape of the metrics calls this on all records."""
    counts_of = attrgetter(*SUMS)
    found: defaultdict[tuple[str, str], list[tuple[int, ...]]] = defaultdict(list)
    for record in records:
        found[record.row.key, record.row.model].append(counts_of(record.row))
    rows = []
    for (key, model), counts in sorted(found.items()):
        sums = (round(sum(column), 9) for column in zip(*counts, strict=True))
        rows.append(UsageRow(key=key, model=model, **dict(zip(SUMS, sums, strict=True))))
    return rows


def totals(state: ClusterState, since_s: float | None = None) -> Usage:
    """The totals of every period that reaches into the last `since_s`, with the latest reports."""
    state = with_reported(state)
    if since_s is None:
        return Usage(usage=summed(state.usage.values()))
    since = state.wall - since_s
    records = [record for record in state.usage.values() if record.end > since]
    began = min([since, *(record.start for record in records)])
    return Usage(usage=summed(records), since=began or None)


class Spending(NamedTuple):
    """By key name."""

    tokens_today: Counter[str]
    cost_this_month: Counter[str]
    """In `NANO`."""
    counted_today: Counter[str]
    """The tokens that nodes have counted against a limit, by their own clocks."""


def spending(state: ClusterState) -> Spending:
    found, today = Spending(Counter(), Counter(), Counter()), int(state.wall // DAY_S)
    for record in state.usage.values():
        row, day = record.row, record.start // DAY_S
        if day >= month_of(today):
            found.cost_this_month[row.key] += round(row.cost * NANO)
        if day == today:
            found.tokens_today[row.key] += row.input_tokens + row.output_tokens
    for spent in state.spent.values():
        found.counted_today[spent.key_name] += spent.tokens * (spent.day == today)
    return found

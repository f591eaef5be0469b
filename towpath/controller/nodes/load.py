"""Each app's requests, as the proxies report them."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from towpath.controller.nodes.reports import node_report
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Effects, Memory
from towpath.controller.state.records import AppRecord
from towpath.spec.app import Autoscaling
from towpath.wire.report import AppTraffic, Counts, Report

IN_USE_S = 1.0
"""An app counts as in use for this long after a request. Proxies report theirs twice a second."""
_WAKE_LASTS_S = 3.0
"""A client that waits for a replica repeats its call of `wake` about once a second."""
_NONE = Counts()


@dataclass(frozen=True, slots=True)
class Load:
    by_node: Mapping[str, AppTraffic] = field(default_factory=dict)
    used_at: float = -math.inf
    """When a report last showed a request."""
    arrived_at: float = -math.inf
    """When a request last came. It may have begun and ended between two reports."""
    owed: int = 0
    """Of the requests that waited for the first replica, those that have yet to reach it."""
    woken: bool = False
    """A client of the Python API has asked for a replica, and the autoscaler has yet to see it."""
    woken_until: float = -math.inf
    """Until then, such a client counts as waiting for the first replica."""

    @property
    def waiting(self) -> int:
        return sum(traffic.waiting for traffic in self.by_node.values())

    @property
    def busy(self) -> bool:
        return any(traffic.waiting or traffic.running for traffic in self.by_node.values())

    def in_use(self, now: float) -> bool:
        return self.busy or now < self.used_at + IN_USE_S

    def awaited(self, now: float) -> bool:
        return self.waiting > 0 or now < self.woken_until

    def running(self) -> Mapping[str, int]:
        """Requests by target."""
        counts = Counter[str]()
        for traffic in self.by_node.values():
            counts.update(traffic.running)
        return counts


@dataclass(frozen=True, slots=True)
class Totals:
    """The requests since this leader began."""

    all: Counts = _NONE
    revisions: Mapping[int, Counts] = field(default_factory=dict)

    def since(self, earlier: "Totals", revision: int) -> Counts:
        if revision not in self.revisions:
            return _NONE
        return self.revisions[revision] - earlier.revisions.get(revision, _NONE)


LOAD = Memory(AppRecord, Load())
TOTALS = Memory(AppRecord, Totals())


def new_counts(report: Report, last: Report | None) -> dict[str, Totals]:
    """By app, the counts of this report that were not in the last."""
    # An agent that missed the receipt for a report sends those counts again.
    repeated = last and last.session == report.session and report.acknowledged < last.sequence
    found = {}
    for app, traffic in report.traffic.items():
        found[app] = new = Totals(traffic.total, traffic.revisions)
        if repeated and last and (old := last.traffic.get(app)):
            then = Totals(old.total, old.revisions)
            found[app] = Totals(new.all - then.all, {n: new.since(then, n) for n in new.revisions})
    return found


def take_traffic(state: ClusterState, node: str, report: Report) -> Effects:
    """Run this before the report replaces the node's last one."""
    for name, new in new_counts(report, node_report(state, node)).items():
        if app := state.apps.get(name):
            yield from _add(state, app, node, report.traffic[name], new)
    yield from forget_traffic(state, node, but=report.traffic)


def _add(state: ClusterState, app: AppRecord, node: str, now: AppTraffic, new: Totals) -> Effects:
    totals, load = TOTALS.of(state, app.name), LOAD.of(state, app.name)
    revisions = {
        number: totals.revisions.get(number, _NONE) + new.revisions.get(number, _NONE)
        for number in (kept.number for kept in app.revisions)
    }
    yield TOTALS.set(app.name, Totals(totals.all + new.all, revisions))
    used = now.running or now.waiting or new.all.requests > 0
    load = replace(
        load,
        by_node={**load.by_node, node: now},
        used_at=max(load.used_at, state.now) if used else load.used_at,
        arrived_at=state.now if new.all.requests > 0 else load.arrived_at,
    )
    yield LOAD.set(app.name, _repaid(load, sum(each.requests for each in new.revisions.values())))


def forget_traffic(state: ClusterState, node: str, but: Mapping[str, object] = {}) -> Effects:
    """Take the requests in the node's last report out of the apps' loads."""
    last = node_report(state, node)
    for name in sorted(last.traffic.keys() - but.keys()) if last else ():
        if node in (load := LOAD.of(state, name)).by_node:
            others = {other: each for other, each in load.by_node.items() if other != node}
            yield LOAD.set(name, _repaid(replace(load, by_node=others), 0))


def _repaid(load: Load, dispatched: int) -> Load:
    if not load.owed:
        return load
    return replace(load, owed=max(min(load.owed - dispatched, load.waiting), 0))


def wake(state: ClusterState, name: str) -> Effects:
    """Count a Python client that waits for a replica as a request, so that the app scales up."""
    app, load = state.apps.get(name), LOAD.of(state, name)
    if app and isinstance(app.spec.replicas, Autoscaling):
        serves = any(replica.ready for replica in state.replicas_of(name))
        until = load.woken_until if serves else state.now + _WAKE_LASTS_S
        used_at = max(state.now, until - IN_USE_S)
        yield LOAD.set(name, replace(load, woken=True, woken_until=until, used_at=used_at))

"""Requests and errors of the last few minutes, for plots. Only the leader's memory has them."""

import math
from collections import deque
from collections.abc import Iterable, Iterator

from towpath.controller.nodes.load import new_counts
from towpath.controller.nodes.reports import REPORTS, listening_since
from towpath.controller.state.cluster_state import ClusterState
from towpath.wire.api import Traffic, TrafficSeries
from towpath.wire.report import Report

STEP_S = 2
STEPS = 150
_ALL_APPS = ""


class TrafficHistory:
    def __init__(self) -> None:
        self._steps: dict[int, dict[str, tuple[float, float]]] = {}
        """Requests and errors by step and app. A step's number is its start over `STEP_S`."""
        self._covered: deque[tuple[float, float]] = deque(maxlen=STEPS)
        """The periods that nodes' reports cover."""
        self._counted_from: dict[str, float] = {}

    def add(self, state: ClusterState, node: str, report: Report) -> None:
        """Spread a report's new counts over the time in which its node gathered them."""
        last = REPORTS.of(state, node)
        if last.report is None or report.acknowledged >= last.report.sequence:
            self._counted_from[node] = last.at
        start = self._counted_from.get(node, -math.inf)
        # The first reports to a new or resumed leader bring requests of a time of unknown length.
        if start < listening_since(state) + state.settings.report_interval / 2:
            return
        self._cover(start, state.now)
        for name, new in new_counts(report, last.report).items():
            for step, share in _overlaps(start, state.now) if name in state.apps else ():
                counts = self._steps.setdefault(step, {})
                for app in (name, _ALL_APPS):
                    requests, errors = counts.get(app, (0, 0))
                    counts[app] = (
                        requests + share * new.all.requests,
                        errors + share * new.all.errors,
                    )
        if len(self._steps) > STEPS + 20:
            self._steps = dict(sorted(self._steps.items())[-STEPS - 10 :])

    def recent(self, state: ClusterState, apps: Iterable[str]) -> Traffic:
        # The latest moments are left out, because some nodes have yet to report them.
        last = int((state.now - 1.5 * state.settings.report_interval) // STEP_S)
        steps = [
            self._steps.get(step, {}) if self._is_covered(step) else None
            for step in range(last - STEPS, last)
        ]

        def series(app: str) -> TrafficSeries:
            requests, errors = (
                [None if each is None else round(each.get(app, (0, 0))[i], 3) for each in steps]
                for i in (0, 1)
            )
            return TrafficSeries(requests=requests, errors=errors)

        named = {app: series(app) for app in apps if app in state.apps}
        return Traffic(step_s=STEP_S, total=series(_ALL_APPS), apps=named)

    def _cover(self, start: float, end: float) -> None:
        while self._covered and self._covered[-1][1] >= start:
            start = min(start, self._covered.pop()[0])
        self._covered.append((start, end))

    def _is_covered(self, step: int) -> bool:
        covered = tuple(self._covered)  # The editor's thread may be adding to it.
        return any(a <= step * STEP_S and (step + 1) * STEP_S <= b for a, b in covered)


def _overlaps(start: float, end: float) -> Iterator[tuple[int, float]]:
    """Each recent step that this time touches, with the share of the time that falls into it."""
    last = int(end // STEP_S)
    if end <= start:
        yield last, 1
        return
    for step in range(max(int(start // STEP_S), last - STEPS), last + 1):
        yield step, (min(end, (step + 1) * STEP_S) - max(start, step * STEP_S)) / (end - start)

"""Requests and errors of the last few minutes, for plots. Only the leader's memory has them."""

from collections import deque
from collections.abc import Iterator, Mapping

from towpath.wire.history import TrafficSeries
from towpath.wire.report import Counts

STEP_S = 2
STEPS = 150


class RecentCounts:
    """Requests and errors by step. A step's number is its start divided by `STEP_S`."""

    def __init__(self) -> None:
        self._steps: dict[int, tuple[float, float]] = {}

    def add(self, counts: Counts, shares: Mapping[int, float]) -> None:
        for step, share in shares.items():
            requests, errors = self._steps.get(step, (0, 0))
            self._steps[step] = requests + share * counts.requests, errors + share * counts.errors
        if len(self._steps) > 2 * STEPS:
            self._steps = dict(sorted(self._steps.items())[-STEPS - 10 :])

    def series(self, known: Mapping[int, bool]) -> TrafficSeries:
        def column(index: int) -> list[float | None]:
            return [
                round(self._steps.get(step, (0, 0))[index], 3) if is_known else None
                for step, is_known in known.items()
            ]

        return TrafficSeries(requests=column(0), errors=column(1))


class TrafficHistory:
    """The counts of all apps together, and the periods that nodes' reports cover."""

    def __init__(self) -> None:
        self.total = RecentCounts()
        self._covered: deque[tuple[float, float]] = deque(maxlen=STEPS)

    def cover(self, start: float, end: float) -> None:
        """Note that a report covers this period."""
        while self._covered and self._covered[-1][1] >= start:
            start = min(start, self._covered.pop()[0])
        self._covered.append((start, end))

    def known_steps(self, until: float) -> dict[int, bool]:
        """The last `STEPS` whole steps before `until`, each with whether reports cover it."""
        last = int(until // STEP_S)
        return {
            step: any(
                start <= step * STEP_S and (step + 1) * STEP_S <= end
                for start, end in self._covered
            )
            for step in range(last - STEPS, last)
        }


def overlaps(start: float, end: float) -> Iterator[tuple[int, float]]:
    """Each recent step that this time touches, with the share of the time that falls into it."""
    last = int(end // STEP_S)
    if end <= start:
        yield last, 1
        return
    for step in range(max(int(start // STEP_S), last - STEPS), last + 1):
        yield step, (min(end, (step + 1) * STEP_S) - max(start, step * STEP_S)) / (end - start)

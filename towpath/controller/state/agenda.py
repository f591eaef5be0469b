"""The controller's work queue: the apps, nodes and ports to reconcile, now or at a set time."""

import heapq
import math
from typing import Literal, get_args

Kind = Literal[
    "place", "liveness", "node", "homes", "spread", "ports", "app", "schedule", "shutdown", "usage"
]
Topic = tuple[Kind, str]

# The order of work. Nodes come before apps, so that no room is given away that a node still uses.
# The scheduler runs once all apps have declared their demands, and its decisions (`place`) are
# carried out before anything else can change.
_ORDER: tuple[Kind, ...] = get_args(Kind)


class Agenda:
    def __init__(self) -> None:
        self._due: dict[Kind, dict[str, None]] = {kind: {} for kind in _ORDER}
        self._times: dict[Topic, float] = {}
        self._heap: list[tuple[float, Topic]] = []
        self._after_report: dict[str, set[Topic]] = {}

    @property
    def next_at(self) -> float:
        if any(self._due.values()):
            return -math.inf
        return self._heap[0][0] if self._heap else math.inf

    def due(self, *kinds: Kind) -> int:
        return sum(len(self._due[kind]) for kind in kinds)

    def add(self, kind: Kind, name: str = "") -> None:
        self._due[kind][name] = None

    def add_at(self, time: float, kind: Kind, name: str = "") -> None:
        """The earliest time wins. A topic that runs too soon schedules itself again."""
        if time < self._times.get((kind, name), math.inf):
            self._times[kind, name] = time
            heapq.heappush(self._heap, (time, (kind, name)))

    def add_after(self, node: str, topic: Topic) -> None:
        """Reconcile `topic` when `node` next reports or changes."""
        self._after_report.setdefault(node, set()).add(topic)

    def news_of(self, node: str) -> None:
        for topic in sorted(self._after_report.pop(node, ())):
            self.add(*topic)

    def advance(self, now: float) -> None:
        while self._heap and self._heap[0][0] <= now:
            time, topic = heapq.heappop(self._heap)
            if self._times.get(topic) == time:
                del self._times[topic]
                self.add(*topic)

    def take(self) -> list[Topic]:
        """Remove and return the due topics of one kind: the first in the order of work."""
        for kind, names in self._due.items():
            if names:
                self._due[kind] = {}
                return [(kind, name) for name in names]
        return []

"""The controller's work queue: the apps, nodes and ports to reconcile, now or at a set time."""

import heapq
import math
from typing import Literal, get_args

from towpath.controller.state.records import AppRecord

Kind = Literal[
    "place",
    "liveness",
    "node",
    "proxies",
    "spread",
    "ports",
    "app",
    "schedule",
    "shutdown",
    "usage",
    "deployments",
    "secrets",
    "tokens",
]
"""In the order of work. Nodes come before apps, so that no room is given away that a node still
uses. The scheduler runs once all apps have declared their demands, and its decisions (`place`) are
carried out before anything else can change."""
Topic = tuple[Kind, str]


class Agenda:
    def __init__(self) -> None:
        self._due: dict[Kind, dict[str, None]] = {kind: {} for kind in get_args(Kind)}
        self._times: dict[Topic, float] = {}
        self._heap: list[tuple[float, Topic]] = []
        self._waiting: dict[str, set[Topic]] = {}
        self.backlog: dict[str, AppRecord | None] = {}
        """The apps that `backlog.py` has put off, in order, each as it was last published."""
        self.running: Topic | None = None
        """The topic whose decisions are running."""
        self.room_changed = False
        """Something has happened since the last plan that may help demands that could never fit."""

    @property
    def next_at(self) -> float:
        if self.backlog or any(self._due.values()):
            return -math.inf
        return self._heap[0][0] if self._heap else math.inf

    def add(self, kind: Kind, name: str = "") -> None:
        self._due[kind][name] = None

    def discard(self, kind: Kind, name: str) -> None:
        self._due[kind].pop(name, None)

    def add_at(self, time: float, kind: Kind, name: str = "") -> None:
        """The earliest time wins. A topic that runs too soon schedules itself again."""
        if time < self._times.get((kind, name), math.inf):
            self._times[kind, name] = time
            heapq.heappush(self._heap, (time, (kind, name)))

    def add_after(self, what: str, topic: Topic) -> None:
        self._waiting.setdefault(what, set()).add(topic)

    def announce(self, what: str) -> None:
        for topic in sorted(self._waiting.pop(what, ())):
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

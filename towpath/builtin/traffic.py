"""What is in flight now, and what has happened since the last sample."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from towpath.builtin.attempt import Attempt
from towpath.wire.proxy import GroupSample, Sample, ServedGroup, Tally


class Traffic:
    def __init__(self) -> None:
        self.active = 0
        self.attempts: set[Attempt] = set()
        self.running: dict[str, Counter[str]] = {}
        """By group key, then target id."""
        self.waiting: Counter[str] = Counter()
        self._arrived = 0
        self._counts: defaultdict[str, GroupSample] = defaultdict(GroupSample)
        self._latencies: defaultdict[str, tuple[int, float]] = defaultdict(lambda: (0, 0.0))

    @contextmanager
    def serving(self) -> Iterator[None]:
        self._arrived += 1
        self.active += 1
        try:
            yield
        finally:
            self.active -= 1

    @contextmanager
    def holding(self, group: str) -> Iterator[None]:
        with _counted(self.waiting, group):
            yield

    @contextmanager
    def trying(self, attempt: Attempt) -> Iterator[None]:
        self.attempts.add(attempt)
        try:
            if attempt.target is None:
                yield
            else:
                with _counted(self.running.setdefault(attempt.group, Counter()), attempt.target):
                    yield
        finally:
            self.attempts.remove(attempt)
            if not self.running.get(attempt.group):
                self.running.pop(attempt.group, None)

    def answered(self, group: str, status: int, latency_s: float | None = None) -> None:
        """Count a reply. `latency_s` is None for one that the proxy made itself."""
        counts = self._counts[group]
        counts.requests += 1
        counts.responses[f"{status // 100}xx"] += 1
        if latency_s is not None:
            replies, total_s = self._latencies[group]
            self._latencies[group] = (replies + 1, total_s + latency_s)

    def tried(self, attempt: Attempt, *, failed: bool) -> None:
        if attempt.target is not None:
            tally = self._counts[attempt.group].targets.setdefault(attempt.target, Tally())
            tally.requests += 1
            tally.errors += failed

    def sample(self, routes: Mapping[str, ServedGroup]) -> Sample:
        groups, self._counts = self._counts, defaultdict(GroupSample)
        for group, running in self.running.items():
            for target, count in running.items():
                groups[group].targets.setdefault(target, Tally()).running = count
        for group, count in self.waiting.items():
            groups[group].waiting = count
        for group, (replies, total_s) in self._latencies.items():
            groups[group].latency_s = total_s / replies
        self._latencies.clear()
        arrived, self._arrived = self._arrived, 0
        # Unlike HAProxy, this proxy knows a removed server only while it has requests on it.
        busy = {a.address for a in self.attempts if not _is_current(a, routes.get(a.group))}
        requested = {attempt.address for attempt in self.attempts if not attempt.is_websocket}
        return Sample(dict(groups), self.active, arrived, busy, requested, known=set(busy))


def _is_current(attempt: Attempt, route: ServedGroup | None) -> bool:
    if route is None:
        return False
    if attempt.target is None:
        return route.home == attempt.address
    target = route.group.targets.get(attempt.target)
    return target is not None and target.address == attempt.address


@contextmanager
def _counted(counter: Counter[str], key: str) -> Iterator[None]:
    counter[key] += 1
    try:
        yield
    finally:
        counter[key] -= 1
        if not counter[key]:
            del counter[key]

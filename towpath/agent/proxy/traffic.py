"""Adds up the proxy's samples, for the controller and for metrics."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from towpath.agent.limits.waiting_clients import WaitingClients
from towpath.wire.proxy import GroupSample, Sample
from towpath.wire.report import AppTraffic, Counts
from towpath.wire.targets import Target, TargetGroup


@dataclass
class Totals:
    """One group's counts since this agent started."""

    requests: int = 0
    responses: Counter[str] = field(default_factory=Counter)
    latency_s: float | None = None


@dataclass
class _Unsent:
    total: Counts = field(default_factory=Counts)
    revisions: dict[int, Counts] = field(default_factory=dict)

    def add(self, total: Counts, revisions: Mapping[int, Counts]) -> None:
        self.total += total
        for revision, counts in revisions.items():
            self.revisions[revision] = self.revisions.get(revision, Counts()) + counts


class Traffic:
    def __init__(self) -> None:
        self.now: Mapping[str, GroupSample] = {}
        """The last sample, by group key."""
        self.totals: dict[str, Totals] = {}
        self.waiting_clients = WaitingClients()
        self._unsent: dict[str, _Unsent] = {}
        self._departed: dict[str, Target] = {}

    def retire(self, targets: Mapping[str, Target]) -> None:
        """Remember the revisions of targets whose last requests are still to be counted."""
        self._departed |= targets

    def add(self, sample: Sample, groups: Mapping[str, TargetGroup]) -> None:
        self.now = sample.groups
        for key, measured in sample.groups.items():
            if group := groups.get(key):
                self._count(key, group, measured)
        active = {name for measured in sample.groups.values() for name in measured.targets}
        self._departed = {name: t for name, t in self._departed.items() if name in active}

    def forget(self, key: str) -> None:
        self.totals.pop(key, None)

    def take(self) -> dict[str, AppTraffic]:
        """Each app's traffic for a report. The counts restart at zero; see `give_back`."""
        running: dict[str, Counter[str]] = {}
        waiting = self.waiting_clients.by_app()
        for key, measured in self.now.items():
            app = key.partition("/")[0]
            if measured.waiting:
                waiting[app] += measured.waiting
            for name, tally in measured.targets.items():
                if tally.running:
                    running.setdefault(app, Counter())[name] += tally.running
        unsent, self._unsent = self._unsent, {}
        return {
            app: AppTraffic(
                running=running.get(app, {}),
                waiting=waiting[app],
                **vars(unsent.get(app) or _Unsent()),
            )
            for app in sorted({*running, *waiting, *unsent})
        }

    def give_back(self, traffic: Mapping[str, AppTraffic]) -> None:
        """Call this when a report got no receipt, so that the next one includes its counts."""
        for app, taken in traffic.items():
            self._unsent.setdefault(app, _Unsent()).add(taken.total, taken.revisions)

    def _count(self, key: str, group: TargetGroup, measured: GroupSample) -> None:
        totals = self.totals.setdefault(key, Totals())
        totals.requests += measured.requests
        totals.responses.update(measured.responses)
        if measured.latency_s is not None:
            totals.latency_s = measured.latency_s
        # The proxy's own refusals appear only among the 5xx responses, and requests that got no
        # reply appear only among the targets' errors.
        errors = max(measured.responses["5xx"], sum(t.errors for t in measured.targets.values()))
        for name, tally in measured.targets.items():
            target = group.targets.get(name) or self._departed.get(name)
            if target and target.revision is not None and (tally.requests or tally.errors):
                counts = Counts(requests=tally.requests, errors=tally.errors)
                self._of(group).add(Counts(), {target.revision: counts})
        if measured.requests or errors:
            self._of(group).add(Counts(requests=measured.requests, errors=errors), {})

    def _of(self, group: TargetGroup) -> _Unsent:
        return self._unsent.setdefault(group.app_name, _Unsent())

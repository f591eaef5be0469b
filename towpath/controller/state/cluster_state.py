"""All that a leader knows: the stored records, and what it has seen since it began to lead.

No time is stored. A new leader starts every timer afresh, which only ever makes it wait longer.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import JsonValue, ValidationError

from towpath.config.settings import ClusterSettings
from towpath.controller.apps.autoscale import Autoscaler
from towpath.controller.refusals import Invalid
from towpath.controller.scheduler.inputs import IN_USE_S
from towpath.controller.state.agenda import Agenda, Topic
from towpath.controller.state.gateway_reports import GatewayReports, SharedLimits
from towpath.controller.state.records import EventRecord, NodeRecord, Record, ReplicaRecord
from towpath.controller.state.scheduling import Scheduling
from towpath.controller.state.tables import Tables
from towpath.controller.state.traffic_history import RecentCounts, TrafficHistory
from towpath.wire.report import AppTraffic, Counts, Failure, ProxyReport, ReplicaReport, Report

MAX_EVENTS = 1000
STORE_GRACE_S = 2.0
MAX_STEP_GAP_S = 1.0
"""The longest that a running controller goes without telling `ClusterState` the time."""

Check = Literal["ready", "answered", "refused", "silent"]
Measure = Literal["replica_start", "proxy_shutdown"]


@dataclass(frozen=True)
class Wait:
    """Why something has not happened yet."""

    reason: str
    blocked: bool = False


@dataclass
class NodeView:
    seen_at: float
    proxy_since: float
    report: Report | None = None
    counted_from: float = float("-inf")
    """The start of the period that the request counts of its last report cover."""
    applied: int = -1
    """The position of TARGET_GROUPS that its proxy has; -1 for one from before this leader."""
    saved: int = -1
    busy: frozenset[str] = frozenset()
    known: frozenset[str] = frozenset()
    used_unreported: frozenset[str] | None = None
    """While its agent is silent: the replicas that its proxy is using, if the proxy has said."""
    check: Check | None = None
    failed_checks: int = 0
    replicas_answer: bool = True
    """For a node without a proxy: a replica's port still accepted when last tried."""
    wait: Wait | None = None

    @property
    def proxy(self) -> ProxyReport:
        return self.report.proxy if self.report else ProxyReport(idle=False)


@dataclass
class RolloutCounts:
    """What it takes to compare the requests of two revisions since a rollout began."""

    stable: int
    new: int
    at_start: dict[int, Counts]
    ended_at: float | None = None


@dataclass
class ComparedCounts:
    """The counts of each revision since requests have been split in one way."""

    split: tuple[int, float | None]
    """The newest revision, and its percentage if it is a canary."""
    since: float
    revisions: dict[int, Counts] = field(default_factory=dict)


@dataclass(frozen=True)
class FailedNode:
    """When and why a revision was given up on a node."""

    at: float
    event: int
    """The sequence number of the last event before that."""
    cause: str


@dataclass
class AppView:
    position: int = 0
    """The position of TARGET_GROUPS at which this app's last change was published."""
    wait: Wait | None = field(default_factory=lambda: Wait("recovering"))
    changed_replicas: set[str] = field(default_factory=set)
    """Replicas whose report, node or spec has changed since the app was last reconciled."""
    traffic: dict[str, AppTraffic] = field(default_factory=dict)
    """By node."""
    total: Counts = field(default_factory=Counts)
    revisions: dict[int, Counts] = field(default_factory=dict)
    compared: ComparedCounts | None = None
    recent: RecentCounts = field(default_factory=RecentCounts)
    cannot_start: Failure | None = None
    """Why requests are refused and not held, once no other node is left to try."""
    rollout: RolloutCounts | None = None
    failed_nodes: dict[tuple[int, str], FailedNode] = field(default_factory=dict)
    """By revision and node."""
    retrying: bool = False
    """A start was given up on one node, and the app has lacked replicas ever since."""
    autoscaler: Autoscaler | None = None
    woken: bool = False
    woken_until: float = float("-inf")
    """Until then, a client of the Python API counts as waiting for the app's first replica."""
    used_at: float = float("-inf")
    """When a report last showed a request."""
    owed: int = 0
    """Of the requests that waited for its first replica, those that have yet to reach it."""
    tried: int | None = None
    """The last revision that has had a proven replica while it was the current one."""
    home_term: int = 0
    """The highest `home_term` that any node has reported."""
    may_be_uneven: bool = True
    stats: dict[str, dict[str, JsonValue]] = field(default_factory=dict)
    """As published, by replica."""
    stats_at: float = float("-inf")
    start_s: float | None = None
    rendered: dict[str, dict[str, tuple[object, dict[str, Any]]]] = field(default_factory=dict)
    """A cache by protocol and replica: the inputs of its target, and the rendered target."""

    @property
    def waiting(self) -> int:
        return sum(traffic.waiting for traffic in self.traffic.values())

    @property
    def busy(self) -> bool:
        return any(traffic.waiting or traffic.running for traffic in self.traffic.values())

    def in_use(self, now: float) -> bool:
        return self.busy or now < self.used_at + IN_USE_S

    def awaited(self, now: float) -> bool:
        return self.waiting > 0 or now < self.woken_until

    def touch(self, now: float) -> None:
        """Note activity at this time, which postpones scaling to zero."""
        if self.autoscaler:
            self.autoscaler = replace(self.autoscaler, active_at=now)

    def running(self) -> dict[str, int]:
        counts: dict[str, int] = defaultdict(int)
        for traffic in self.traffic.values():
            for target, count in traffic.running.items():
                counts[target] += count
        return dict(counts)


@dataclass
class Departure:
    """Something that is leaving TARGET_GROUPS."""

    since: float
    topic: Topic
    position: int | None = None
    """The first position of TARGET_GROUPS known to lack it. None until this step is published."""
    blocked_by: str | None = None


class ClusterState(Tables):
    def __init__(
        self, records: Iterable[Record], settings: ClusterSettings, now: float, wall: float
    ) -> None:
        self.scheduling = Scheduling()
        super().__init__(records)
        self.began_at = now
        self.settings, self.now, self.wall = settings, now, wall
        self.silent_after_s = 2.5 * settings.report_interval
        self.agenda = Agenda()
        self.node_views: defaultdict[str, NodeView] = defaultdict(
            lambda: NodeView(self.now, self.now)
        )
        self.app_views: defaultdict[str, AppView] = defaultdict(AppView)
        self.placed_at: dict[str, float] = {}
        self.ready_at: dict[str, float] = {}
        """By replica, when it first became ready or was last woken."""
        self.healthy_since: dict[str, tuple[float, int]] = {}
        """By replica, with its count of restarts then."""
        self.departures: dict[str, Departure] = {}
        self.unpublished_departures: list[str] = []
        self.groups_to_republish: set[str] = set()
        """Apps whose groups may differ though no record does."""
        self.unstorable_since: float | None = None
        """Since when the store has refused every step."""
        self.incidents: list[tuple[ReplicaRecord, str, str]] = []
        """Failures and restarts from reports, each with an event's action and reason. A report
        tells of one only once, so it stays here until its event has been stored."""
        self.incidents_in_step = 0
        """How many of them the present step stores. More may come while it waits for the store."""
        self.gateways = GatewayReports(SharedLimits(self.spent.values()))
        self.traffic = TrafficHistory()
        self.listening_since = now
        self.suspicious_since: float | None = None
        self.measurements: list[tuple[Measure, float]] = []
        self.last_event = max((event.sequence for event in self.events.values()), default=0)
        self._made = 0

    def advance(self, now: float, wall: float) -> None:
        if now - self.now > MAX_STEP_GAP_S + self.settings.report_interval:
            # This process was paused, so nodes are not to blame for the silence.
            self.listening_since = now
            for view in self.node_views.values():
                view.failed_checks = 0
        self.now, self.wall = now, wall
        self.agenda.advance(now)

    @property
    def cannot_store(self) -> bool:
        """Whether the store has refused every step for longer than a passing fault would last."""
        since = self.unstorable_since
        return since is not None and self.now - since >= STORE_GRACE_S

    def silence(self, node: str) -> float:
        return self.now - max(self.node_views[node].seen_at, self.listening_since)

    def silent(self, node: str) -> bool:
        """Whether the node has missed two reports."""
        return self.nodes[node].lost or self.silence(node) > self.silent_after_s

    def heard(self, node: str) -> bool:
        """Whether the node's last report is recent, even if this controller was itself paused."""
        view = self.node_views[node]
        recent = view.report is not None and self.now - view.seen_at <= self.silent_after_s
        return recent and not self.nodes[node].lost

    def overdue(self, node: str) -> bool:
        """Whether the node has been silent for `node_timeout`, even if not yet declared lost."""
        return self.nodes[node].lost or self.silence(node) >= self.settings.node_timeout

    def put_checked(self, record: Record) -> None:
        """Validate and store outside input. An unreadable record would stop the next leader."""
        try:
            record.model_validate_json(record.text())
        except ValidationError as error:
            name = error.errors()[0]["loc"][-1]
            raise Invalid(
                f"The {name} of {record.key} is too large or too precise to store; round it."
            ) from None
        self.put(record)

    def report_of(self, replica: ReplicaRecord) -> ReplicaReport | None:
        report = self.node_views[replica.node].report
        return report.replicas.get(replica.id) if report else None

    def departure(self, key: str, topic: Topic) -> Departure:
        if key not in self.departures:
            self.departures[key] = Departure(self.now, topic)
            self.unpublished_departures.append(key)
        return self.departures[key]

    def review(self, replicas: Iterable[ReplicaRecord]) -> None:
        """Put their apps on the agenda, and have these replicas compared with their reports."""
        for replica in replicas:
            self.app_views[replica.app].changed_replicas.add(replica.id)
            self.agenda.add("app", replica.app)

    def capacity_changed(self) -> None:
        """Give the apps that lack room another chance."""
        if self.scheduling.demands:
            self.scheduling.capacity_changed = True
            self.agenda.add("schedule")
        for app in sorted(self.scheduling.queued):
            self.agenda.add("app", app)

    def _swap(self, old: Record | None, new: Record | None) -> None:
        super()._swap(old, new)
        match old or new:
            case ReplicaRecord(node=node) | NodeRecord(name=node):
                self.scheduling.rooms.pop(node, None)

    def forget_traffic(self, node: str) -> None:
        for app, view in self.app_views.items():
            if view.traffic.pop(node, None):
                self.agenda.add("app", app)

    def new_replica_id(self, app: str) -> str:
        while True:
            self._made += 1
            suffix = hashlib.sha256(f"{self.cluster.term}/{self._made}".encode()).hexdigest()[:6]
            if (name := f"{app[:56]}-{suffix}") not in self.replicas:
                return name

    def note(
        self,
        action: str,
        reason: str,
        *,
        app: str | None = None,
        node: str | None = None,
        replica: ReplicaRecord | None = None,
    ) -> None:
        """Add a decision to the history of events."""
        self.last_event += 1
        self.put(
            EventRecord(
                sequence=self.last_event,
                time=round(self.wall, 3),
                action=action,
                reason=reason,
                app=replica.app if replica else app,
                node=replica.node if replica else node,
                replica=replica.id if replica else None,
            )
        )

    def note_incidents(self) -> None:
        del self.incidents[:-MAX_EVENTS]
        for replica, action, reason in self.incidents:
            self.note(action, reason, replica=replica)
        self.incidents_in_step = len(self.incidents)

    def forget_stored_incidents(self) -> None:
        del self.incidents[: self.incidents_in_step]
        self.incidents_in_step = 0

    def trim_events(self) -> None:
        if len(self.events) > MAX_EVENTS:
            for key in sorted(self.events, key=int)[:-MAX_EVENTS]:
                self.drop(self.events[key])

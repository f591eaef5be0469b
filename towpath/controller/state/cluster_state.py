"""All that a leader knows. Decisions only read it; `loop/editor.py` changes it.

No time is stored. A new leader starts every timer afresh, which only ever makes it wait longer.
"""

import copy
import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from towpath.config.settings import ClusterSettings
from towpath.controller.state.records import (
    AppRecord,
    CertificateRecord,
    ClusterRecord,
    CounterRecord,
    CredentialRecord,
    DeploymentRecord,
    EventRecord,
    KeyRecord,
    NodeRecord,
    PreparationRecord,
    QuarantinedPort,
    Record,
    ReplicaRecord,
    RunRecord,
    SecretRecord,
    SpentRecord,
    TokenRecord,
    UndoRecord,
    UsageRecord,
)

T = TypeVar("T")
Index = dict[str, Mapping[str, T]]
"""A row is replaced and never edited, so copies of the state can share it."""

_TABLES: Mapping[type[Record], str] = {
    ClusterRecord: "_clusters",
    AppRecord: "apps",
    ReplicaRecord: "replicas",
    PreparationRecord: "preparations",
    NodeRecord: "nodes",
    TokenRecord: "tokens",
    EventRecord: "events",
    QuarantinedPort: "quarantined_ports",
    KeyRecord: "keys",
    UsageRecord: "usage",
    CounterRecord: "counters",
    SpentRecord: "spent",
    CredentialRecord: "credentials",
    CertificateRecord: "certificates",
    RunRecord: "runs",
    DeploymentRecord: "deployments",
    UndoRecord: "undos",
    SecretRecord: "secrets",
}
_NO_ROW: Mapping[str, Any] = {}


class Stamp(NamedTuple):
    """When a record entered its present `phase`."""

    at: float
    position: int | None = None
    """The first position of TARGET_GROUPS that shows it. None until its step has been stored."""


class Wait(NamedTuple):
    """Why something has not happened yet."""

    reason: str
    blocked: bool = False


class ClusterState:
    def __init__(
        self, records: Iterable[Record], settings: ClusterSettings, now: float, wall: float
    ) -> None:
        self.settings, self.now, self.wall = settings, now, wall
        self._clusters: dict[str, ClusterRecord] = {}
        self.apps: dict[str, AppRecord] = {}
        self.replicas: dict[str, ReplicaRecord] = {}
        self.preparations: dict[str, PreparationRecord] = {}
        self.nodes: dict[str, NodeRecord] = {}
        self.tokens: dict[str, TokenRecord] = {}
        self.events: dict[str, EventRecord] = {}
        self.quarantined_ports: dict[str, QuarantinedPort] = {}
        self.keys: dict[str, KeyRecord] = {}
        self.usage: dict[str, UsageRecord] = {}
        self.counters: dict[str, CounterRecord] = {}
        self.spent: dict[str, SpentRecord] = {}
        self.credentials: dict[str, CredentialRecord] = {}
        self.certificates: dict[str, CertificateRecord] = {}
        self.runs: dict[str, RunRecord] = {}
        self.deployments: dict[str, DeploymentRecord] = {}
        self.undos: dict[str, UndoRecord] = {}
        self.secrets: dict[str, SecretRecord] = {}
        self.moving: Index[None] = {}
        """The apps of each `Move.group`."""
        self._runs_by_app: Index[RunRecord] = {}
        self._run_replicas_by_app: Index[ReplicaRecord] = {}
        self.https_hosts: Index[None] = {}
        """The apps that have `https`, by host."""
        self.claims: Index[None] = {}
        """Apps by host and route. A row has two only in an apply that will be refused."""
        self.models: Index[None] = {}
        """Apps by the names in their `models`, likewise."""
        self.nodes_by_address: Index[None] = {}
        self.replicas_by_node: Index[ReplicaRecord] = {}
        self._replicas_by_app: Index[ReplicaRecord] = {}
        self._preparations_by_node: Index[PreparationRecord] = {}
        self._preparations_by_app: Index[PreparationRecord] = {}
        self._quarantined_by_ip: Index[QuarantinedPort] = {}
        self._ports: Index[int] = {}
        self._pending_routes: Index[None] = {}
        self.memory: dict[Any, dict[str, Any]] = {}
        """The entries of each `Memory`."""
        self.began = Stamp(now)
        self.stamps: dict[str, Stamp] = {}
        self._cache: dict[str, dict[str, tuple[object, Any]]] = {}
        for record in records:
            self.swap(None, record)
        self.last_event = max((event.sequence for event in self.events.values()), default=0)

    @property
    def cluster(self) -> ClusterRecord:
        return self._clusters["self"]

    def records(self) -> list[Record]:
        return [record for table in _TABLES.values() for record in getattr(self, table).values()]

    def current(self, record: Record) -> Record | None:
        """What the state has in this record's place."""
        table: dict[str, Record] = getattr(self, _TABLES[type(record)])
        return table.get(record.key)

    def stamp(self, record: Record) -> Stamp:
        return self.stamps.get(record.path, self.began)

    def replicas_of(self, app: str) -> Collection[ReplicaRecord]:
        return self._replicas_by_app.get(app, _NO_ROW).values()

    def run_replicas_of(self, app: str) -> Collection[ReplicaRecord]:
        return self._run_replicas_by_app.get(app, _NO_ROW).values()

    def runs_of(self, app: str) -> list[RunRecord]:
        """Oldest first."""
        runs = self._runs_by_app.get(app, _NO_ROW).values()
        return sorted(runs, key=lambda run: (run.created_at, run.id))

    def revisions_in_use(self, app: AppRecord) -> set[int]:
        """Those that processes run, or are about to."""
        replicas = [*self.replicas_of(app.name), *self.run_replicas_of(app.name)]
        waiting = [run.revision for run in self.runs_of(app.name) if run.waits]
        return {app.current, app.stable or app.current, *waiting, *(r.revision for r in replicas)}

    def peers(self, app: AppRecord) -> list[AppRecord]:
        """The apps that move together with this one, which is among them."""
        names = self.moving.get(app.move.group, _NO_ROW) if app.move else _NO_ROW
        return [self.apps[n] for n in sorted(names) if self.apps[n].project == app.project]

    def replicas_on(self, node: str) -> Collection[ReplicaRecord]:
        return self.replicas_by_node.get(node, _NO_ROW).values()

    def preparations_of(self, app: str) -> Collection[PreparationRecord]:
        return self._preparations_by_app.get(app, _NO_ROW).values()

    def preparations_on(self, node: str) -> Collection[PreparationRecord]:
        return self._preparations_by_node.get(node, _NO_ROW).values()

    def quarantined_at(self, ip: str) -> Collection[QuarantinedPort]:
        return self._quarantined_by_ip.get(ip, _NO_ROW).values()

    def ports_used(self, node: NodeRecord) -> set[int]:
        """The ports of the node's replicas, and of those of an earlier node at its address."""
        here, at_address = (self._ports.get(at, _NO_ROW) for at in (node.name, node.facts.address))
        return {*here.values(), *at_address.values()}

    def pending_routes(self) -> Collection[str]:
        return self._pending_routes.get("", _NO_ROW).keys()

    def apps_with_models(self) -> set[str]:
        return {app for apps in self.models.values() for app in apps}

    def new_id(self, prefix: str, node: str) -> str:
        """For a replica, run or preparation. The caller adds an event, so the next differs."""
        seed = f"{self.cluster.term}/{self.last_event}/{node}"
        while True:
            seed = hashlib.sha256(seed.encode()).hexdigest()
            if (name := f"{prefix[:56]}-{seed[:6]}") not in self.replicas and name not in self.runs:
                return name

    def cached(self, record: Record, name: str, sources: object, make: Callable[[], T]) -> T:
        """What `make` gave the last time, if the record and the other sources are the same."""
        return self.cached_across_edits(record, name, (record, sources), make)

    def cached_across_edits(
        self, record: Record, name: str, sources: object, make: Callable[[], T]
    ) -> T:
        """Like `cached`, for a value that does not depend on what may change in the record."""
        entries = self._cache.setdefault(record.path, {})
        entry = entries.get(name)
        if entry is None or not (entry[0] is sources or entry[0] == sources):
            entry = entries[name] = sources, make()
        value: T = entry[1]
        return value

    def prune_cache(self) -> None:
        """A reader of an older copy can put back the entry of a record that has just gone."""
        for path in set(self._cache) - {record.path for record in self.records()}:
            self._cache.pop(path, None)

    def copy(self) -> "ClusterState":
        """Every value is immutable, so only the tables are copied. The cache is shared."""
        other = copy.copy(self)
        for name, table in vars(self).items():
            if isinstance(table, dict) and table is not self._cache:
                setattr(other, name, table.copy())
        other.memory = {memory: entries.copy() for memory, entries in self.memory.items()}
        return other

    def after(self, records: Iterable[Record], dropped: Iterable[Record] = ()) -> "ClusterState":
        """A copy with other records, from which a decision can learn what its effects lead to."""
        other = self.copy()
        for record in dropped:
            other.swap(record, None)
        for record in records:
            other.swap(other.current(record), record)
        return other

    def swap(self, old: Record | None, new: Record | None) -> None:
        """Put `new` in the place of `old`. Only the editor does so to the real state."""
        if old:
            for index, row, key, _ in self._index_entries(old):
                rest = dict(index[row])
                del rest[key]
                if rest:
                    index[row] = rest
                else:
                    del index[row]
        if new:
            getattr(self, _TABLES[type(new)])[new.key] = new
            for index, row, key, value in self._index_entries(new):
                index[row] = {**index.get(row, _NO_ROW), key: value}
        elif old:
            del getattr(self, _TABLES[type(old)])[old.key]
            self._cache.pop(old.path, None)

    def _index_entries(self, record: Record) -> Iterator[tuple[Index[Any], str, str, object]]:
        key = record.key
        match record:
            case ReplicaRecord():
                by_app = self._run_replicas_by_app if record.is_run else self._replicas_by_app
                yield by_app, record.app, key, record
                yield self.replicas_by_node, record.node, key, record
                for protocol, port in record.ports.items():
                    for place in {record.node, record.ip}:
                        yield self._ports, place, f"{key}/{protocol}", port
            case PreparationRecord():
                yield self._preparations_by_app, record.app, key, record
                yield self._preparations_by_node, record.node, key, record
            case NodeRecord():
                yield self.nodes_by_address, record.facts.address, key, None
            case RunRecord():
                yield self._runs_by_app, record.app, key, record
            case QuarantinedPort():
                yield self._quarantined_by_ip, record.ip, key, record
            case AppRecord():
                yield from ((self.claims, claim, key, None) for claim in set(record.claims))
                yield from ((self.models, name, key, None) for name in set(record.spec.models))
                for host in record.spec.hosts if record.spec.https else ():
                    yield self.https_hosts, host, key, None
                if record.move and record.move.stage != "failed":
                    yield self.moving, record.move.group, key, None
                if record.route_pending:
                    yield self._pending_routes, "", key, None

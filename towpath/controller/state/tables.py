"""The stored records in memory: indexed, and with a journal of what is not yet durable."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from towpath.controller.state.records import (
    AppRecord,
    ClusterRecord,
    CounterRecord,
    EventRecord,
    KeyRecord,
    NodeRecord,
    PreparationRecord,
    Record,
    ReleasedPort,
    ReplicaRecord,
    SpentRecord,
    TokenRecord,
    UsageRecord,
)

Edit = tuple[Record | None, Record | None]
"""A record before and after."""


class Index(defaultdict[str, dict[str, Any]]):
    def __init__(self) -> None:
        super().__init__(dict)

    def discard(self, group: str, record: Record) -> None:
        del self[group][record.key]
        if not self[group]:
            del self[group]


class Ports(defaultdict[str, list[int]]):
    """The ports in use. They are lists and not sets, as a stray replica may share one."""

    def __init__(self) -> None:
        super().__init__(list)

    def discard(self, place: str, replica: ReplicaRecord) -> None:
        for port in replica.ports.values():
            self[place].remove(port)
        if not self[place]:
            del self[place]


Owners = dict[str, frozenset[str]]
"""The sets are frozen, so that a snapshot need not copy them."""


def _own(owners: Owners, names: Iterable[str], app: str) -> None:
    for name in names:
        owners[name] = owners.get(name, frozenset()) | {app}


def _disown(owners: Owners, names: Iterable[str], app: str) -> None:
    for name in names:
        owners[name] -= {app}
        if not owners[name]:
            del owners[name]


class Tables:
    cluster: ClusterRecord

    def __init__(self, records: Iterable[Record]) -> None:
        self.apps: dict[str, AppRecord] = {}
        self.replicas: dict[str, ReplicaRecord] = {}
        self.preparations: dict[str, PreparationRecord] = {}
        self.nodes: dict[str, NodeRecord] = {}
        self.tokens: dict[str, TokenRecord] = {}
        self.events: dict[str, EventRecord] = {}
        self.released_ports: dict[str, ReleasedPort] = {}
        self.keys: dict[str, KeyRecord] = {}
        self.usage: dict[str, UsageRecord] = {}
        self.counters: dict[str, CounterRecord] = {}
        self.spent: dict[str, SpentRecord] = {}
        self.key_ring: dict[str, Any] | None = None
        """The published form of the keys. An edit that affects it resets it to None."""
        self.claims: Owners = {}
        """Apps by host and route. There are two only in the middle of an apply."""
        self.models: Owners = {}
        """Apps by the names in their `models`, likewise."""
        self.pending_routes: set[str] = set()
        """The apps that have `route_pending`."""
        self._tables: dict[str, dict[str, Any]] = {
            ClusterRecord.TABLE: {},
            AppRecord.TABLE: self.apps,
            ReplicaRecord.TABLE: self.replicas,
            PreparationRecord.TABLE: self.preparations,
            NodeRecord.TABLE: self.nodes,
            TokenRecord.TABLE: self.tokens,
            EventRecord.TABLE: self.events,
            KeyRecord.TABLE: self.keys,
            UsageRecord.TABLE: self.usage,
            CounterRecord.TABLE: self.counters,
            SpentRecord.TABLE: self.spent,
            ReleasedPort.TABLE: self.released_ports,
        }
        self._of_app, self._on_node, self._released_at = Index(), Index(), Index()
        self._preparations_of, self._preparations_on = Index(), Index()
        self._ports_on, self._ports_at = Ports(), Ports()
        self.journal: list[Edit] = []
        for record in records:
            self._swap(None, record)

    def replicas_of(self, app: str) -> list[ReplicaRecord]:
        return list(self._of_app.get(app, {}).values())

    def replicas_on(self, node: str) -> list[ReplicaRecord]:
        return list(self._on_node.get(node, {}).values())

    def preparations_of(self, app: str) -> list[PreparationRecord]:
        return list(self._preparations_of.get(app, {}).values())

    def preparations_on(self, node: str) -> list[PreparationRecord]:
        return list(self._preparations_on.get(node, {}).values())

    def ports_used(self, node: NodeRecord) -> set[int]:
        """The ports of the node's replicas, and of those of an earlier node at its address."""
        return {*self._ports_on.get(node.name, ()), *self._ports_at.get(node.facts.address, ())}

    def count_on(self, node: str) -> int:
        return len(self._on_node.get(node, ()))

    def released_ports_at(self, ip: str) -> list[ReleasedPort]:
        return list(self._released_at.get(ip, {}).values())

    def apps_with_models(self) -> set[str]:
        return {app for apps in self.models.values() for app in apps}

    def records(self) -> list[Record]:
        return [record for table in self._tables.values() for record in table.values()]

    def put(self, record: Record) -> None:
        old = self._tables[record.TABLE].get(record.key)
        if old != record:
            self._edit(old, record)

    def drop(self, record: Record) -> None:
        self._edit(self._tables[record.TABLE][record.key], None)

    def undo(self, keep: int = 0) -> None:
        """Take back all but the first `keep` edits of the journal."""
        while len(self.journal) > keep:
            old, new = self.journal.pop()
            self._swap(new, old)

    def net_edits(self) -> dict[str, Edit]:
        """The journal's edits by path, without those that cancel each other out."""
        edits: dict[str, Edit] = {}
        for old, new in self.journal:
            path = (new or old).path  # type: ignore[union-attr]  # One of them is a record.
            if path not in edits:
                edits[path] = (old, new)
            elif (first := edits[path][0]) == new:
                del edits[path]
            else:
                edits[path] = (first, new)
        return edits

    def writes(self) -> dict[str, str | None]:
        return {path: new.text() if new else None for path, (_, new) in self.net_edits().items()}

    def _edit(self, old: Record | None, new: Record | None) -> None:
        self.journal.append((old, new))
        self._swap(old, new)

    def _swap(self, old: Record | None, new: Record | None) -> None:
        if isinstance(old or new, KeyRecord | ClusterRecord):
            self.key_ring = None
        if old is not None:
            self._unindex(old)
            if new is None:
                del self._tables[old.TABLE][old.key]
        if new is not None:
            self._tables[new.TABLE][new.key] = new
            self._index(new)

    def _index(self, record: Record) -> None:
        match record:
            case ReplicaRecord():
                self._of_app[record.app][record.id] = record
                self._on_node[record.node][record.id] = record
                self._ports_on[record.node].extend(record.ports.values())
                self._ports_at[record.ip].extend(record.ports.values())
            case PreparationRecord():
                self._preparations_of[record.app][record.id] = record
                self._preparations_on[record.node][record.id] = record
            case ReleasedPort():
                self._released_at[record.ip][record.key] = record
            case AppRecord():
                if record.route_pending:
                    self.pending_routes.add(record.name)
                _own(self.claims, record.claims, record.name)
                _own(self.models, record.spec.models, record.name)
            case ClusterRecord():
                self.cluster = record

    def _unindex(self, record: Record) -> None:
        match record:
            case ReplicaRecord():
                self._of_app.discard(record.app, record)
                self._on_node.discard(record.node, record)
                self._ports_on.discard(record.node, record)
                self._ports_at.discard(record.ip, record)
            case PreparationRecord():
                self._preparations_of.discard(record.app, record)
                self._preparations_on.discard(record.node, record)
            case ReleasedPort():
                self._released_at.discard(record.ip, record)
            case AppRecord():
                self.pending_routes.discard(record.name)
                _disown(self.claims, record.claims, record.name)
                _disown(self.models, record.spec.models, record.name)

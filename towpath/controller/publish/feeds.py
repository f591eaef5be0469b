"""Works out which long-poll documents some edits have touched, and publishes those."""

from collections.abc import Collection, Iterable
from typing import Any

from towpath.controller.publish import documents
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import (
    AppRecord,
    CertificateRecord,
    ClusterRecord,
    EventRecord,
    KeyRecord,
    NodeRecord,
    PreparationRecord,
    Record,
    ReplicaRecord,
    RunRecord,
    TokenRecord,
)
from towpath.longpoll.publisher import Publisher
from towpath.wire.targets import ASSIGNMENT, EVENTS, NODES, PROXIES, TARGET_GROUPS

Edit = tuple[Record | None, Record | None]
"""A record before and after."""


def edited_apps(state: ClusterState, edits: Iterable[Edit]) -> set[str]:
    """The apps whose groups these edits may have changed."""
    apps: set[str] = set()
    for old, new in edits:
        match record := new or old:
            case ReplicaRecord():
                apps.add(record.app)
            case AppRecord():
                apps.add(record.name)
                same = isinstance(old, AppRecord) and new and old.claims == record.claims
                # A pending route is published by what other apps claim.
                apps.update(() if same else state.pending_routes())
    return apps


def publish_groups(state: ClusterState, feeds: Publisher, apps: Iterable[str]) -> None:
    members: dict[str, Any] = {}
    for name in sorted(apps):
        members |= (groups := documents.groups(state, name))
        if name in state.apps:
            feeds.update(f"{TARGET_GROUPS}/{name}", groups)
        else:
            feeds.remove(f"{TARGET_GROUPS}/{name}")
    feeds.update(TARGET_GROUPS, members)


def publish_the_rest(state: ClusterState, feeds: Publisher, edits: Iterable[Edit]) -> None:
    assigned: set[str] = set()
    listed: set[str] = set()
    events = {}
    for old, new in edits:
        if _https_hosts(old) != _https_hosts(new):
            assigned.update(state.nodes)
        match record := new or old:
            case ReplicaRecord():
                if not (isinstance(old, ReplicaRecord) and new and old.started and record.started):
                    assigned.add(record.node)
            case PreparationRecord():
                assigned.add(record.node)
            case RunRecord() if record.node:
                assigned.add(record.node)
            case AppRecord() if not isinstance(old, AppRecord) or old.spec != record.spec:
                replicas = [*state.replicas_of(record.name), *state.run_replicas_of(record.name)]
                assigned.update(replica.node for replica in replicas)
            case NodeRecord():
                listed.add(record.name)
            case ClusterRecord():
                listed.update(state.nodes)
            case TokenRecord() | KeyRecord() | CertificateRecord():
                assigned.update(state.nodes)
            case EventRecord():
                events[record.key] = new and new.document()
    for name in sorted(assigned | listed):
        if node := state.nodes.get(name):
            feeds.replace(f"{ASSIGNMENT}/{name}", documents.assignment(state, node))
        else:
            feeds.remove(f"{ASSIGNMENT}/{name}")
    if listed:
        _publish_nodes(state, feeds, listed)
    feeds.update(EVENTS, events)


def _https_hosts(record: Record | None) -> list[str]:
    return record.spec.hosts if isinstance(record, AppRecord) and record.spec.https else []


def _publish_nodes(state: ClusterState, feeds: Publisher, names: Collection[str]) -> None:
    nodes = {name: state.nodes.get(name) for name in sorted(names)}
    feeds.update(
        NODES, {name: n and documents.peer(state, n).document() for name, n in nodes.items()}
    )
    proxies: dict[str, Any] = {}
    for listener in documents.LISTENERS:
        merged = dict(feeds.value(PROXIES).get(listener, {}))
        merged |= {name: n and documents.public_address(n, listener) for name, n in nodes.items()}
        addresses = {name: address for name, address in merged.items() if address}
        proxies[listener] = addresses if addresses or listener in documents.PROTOCOLS else None
    feeds.update(PROXIES, proxies)

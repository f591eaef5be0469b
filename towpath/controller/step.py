"""One step of the controller: decide, store, and only then publish."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from towpath.controller.apps.reconcile import reconcile_app
from towpath.controller.apps.scheduling import place, schedule
from towpath.controller.endpoint.usage import reconcile_usage
from towpath.controller.nodes.homes import review_homes
from towpath.controller.nodes.liveness import reconcile_liveness
from towpath.controller.nodes.membership import reconcile_node, review_spread
from towpath.controller.nodes.ports import reconcile_ports
from towpath.controller.nodes.shutdown import reconcile_shutdown
from towpath.controller.publish import documents
from towpath.controller.state.agenda import Kind, Topic
from towpath.controller.state.cluster_state import ClusterState, Wait
from towpath.controller.state.records import (
    AppRecord,
    ClusterRecord,
    EventRecord,
    KeyRecord,
    NodeRecord,
    PreparationRecord,
    ReplicaRecord,
    TokenRecord,
)
from towpath.controller.state.tables import Edit
from towpath.wire.targets import ASSIGNMENT, EVENTS, NODES, PROXIES, TARGET_GROUPS

_FAULT_RETRY_S = 5.0
_LARGE_STEP = 100
_MOST_FAULTS = 100
"""The most exceptions in one step. A topic that raises may have queued itself again."""
_MOST_VISITS = 200
"""The most runs of one topic in a step. Decisions that undo each other must not hang it."""
_RECONCILERS: Mapping[Kind, Callable[[ClusterState, str], None]] = {
    "liveness": reconcile_liveness,
    "node": reconcile_node,
    "homes": review_homes,
    "spread": review_spread,
    "ports": reconcile_ports,
    "app": reconcile_app,
    "schedule": schedule,
    "place": place,
    "shutdown": reconcile_shutdown,
    "usage": reconcile_usage,
}


class Feeds(Protocol):
    def update(self, key: str, members: Mapping[str, Any]) -> object: ...
    def replace(self, key: str, value: dict[str, Any]) -> object: ...
    def remove(self, key: str) -> object: ...
    def value(self, key: str) -> Mapping[str, Any]: ...
    def position(self, key: str) -> int: ...


def review_all(state: ClusterState) -> None:
    """Put everything on the agenda: for a new leader, and after a step that was not stored."""
    state.agenda.add("liveness")
    state.agenda.add("shutdown")
    state.scheduling.decisions.clear()
    state.capacity_changed()
    for name in state.nodes:
        state.agenda.add("node", name)
    for name in sorted({*state.apps, *state.app_views, *(r.app for r in state.replicas.values())}):
        state.agenda.add("app", name)
    state.review(state.replicas.values())
    for ip in sorted({released.ip for released in state.released_ports.values()}):
        state.agenda.add("ports", ip)


def may_be_large(state: ClusterState) -> bool:
    """Whether the topics that are due may take long. A wrong guess only makes readers wait."""
    if state.agenda.due("liveness", "homes", "spread", "shutdown"):  # Each can touch every app.
        return True
    work = state.agenda.due("node", "ports", "app") + len(state.scheduling.demands)
    if state.agenda.due("usage"):
        work += len(state.gateways.unstored) + len(state.usage)
    return work >= _LARGE_STEP


def decide(state: ClusterState) -> list[tuple[Topic, Exception]]:
    """Work through the agenda. The edits wait in the journal to be stored.

    A fault in deciding about one app or node is undone and returned, and delays no other.
    """
    faults = []
    visits: Counter[Topic] = Counter()
    state.agenda.advance(state.now)
    state.note_incidents()
    while topics := state.agenda.take():
        state.scheduling.open_nodes.clear()
        for kind, name in topics:
            edits, departures = len(state.journal), len(state.unpublished_departures)
            try:
                visits[kind, name] += 1
                if visits[kind, name] > _MOST_VISITS:
                    raise RuntimeError("The decisions about this topic do not come to rest.")
                _RECONCILERS[kind](state, name)
            except Exception as error:
                _undo(state, edits, departures)
                _set_aside(state, kind, name)
                faults.append(((kind, name), error))
                if len(faults) >= _MOST_FAULTS:
                    raise
    state.trim_events()
    return faults


def _set_aside(state: ClusterState, kind: Kind, name: str) -> None:
    """Try a failed topic again later. Meanwhile a failed app is left out of scheduling."""
    if kind in ("app", "place"):
        kind = "app"
        state.app_views[name].wait = Wait("the controller failed; see its log", True)
        state.scheduling.forget(name)
    state.agenda.add_at(state.now + _FAULT_RETRY_S, kind, name)


def _undo(state: ClusterState, edits: int, departures: int) -> None:
    state.undo(edits)
    for key in state.unpublished_departures[departures:]:
        state.departures.pop(key, None)
    del state.unpublished_departures[departures:]


def abandon(state: ClusterState, feeds: Feeds) -> None:
    """Undo a step that could not be stored.

    If that has lasted, no replica will be published soon, so proxies are told to stop holding
    requests for one. That takes no record, so it is the one thing published without being stored.
    """
    apps, _, _ = _touched(state, state.journal)
    _undo(state, 0, 0)
    for name in apps & state.apps.keys():
        state.app_views[name].wait = Wait("the controller cannot store its next step", True)
    for name in state.node_views.keys() - state.nodes.keys():
        del state.node_views[name]
    state.placed_at = {name: at for name, at in state.placed_at.items() if name in state.replicas}
    if state.unstorable_since is None:
        state.unstorable_since = state.now
    if state.cannot_store:
        _publish_groups(state, feeds, set())
    review_all(state)


def publish(state: ClusterState, feeds: Feeds, *, everything: bool = False) -> list[Edit]:
    """Publish the edits of a journal that has been stored, and return them."""
    edits: list[Edit] = list(state.net_edits().values())
    if everything:
        edits += [(None, record) for record in state.records()]
    state.journal.clear()
    state.forget_stored_incidents()
    state.unstorable_since = None
    apps, nodes, listed = _touched(state, edits)
    # Groups go first: an agent should hear that a target has left no later than anything else.
    _publish_groups(state, feeds, apps)
    for name in sorted(nodes):
        if node := state.nodes.get(name):
            feeds.replace(f"{ASSIGNMENT}/{name}", documents.assignment(state, node))
        else:
            feeds.remove(f"{ASSIGNMENT}/{name}")
    if listed:
        _publish_nodes(state, feeds, listed)
    events = {
        event.key: new.document() if new else None
        for old, new in edits
        if isinstance(event := new or old, EventRecord)
    }
    feeds.update(EVENTS, events)
    _forget_views(state, edits)
    for key in state.unpublished_departures:
        if departure := state.departures.get(key):
            departure.position = feeds.position(TARGET_GROUPS)
            state.agenda.add(*departure.topic)
    state.unpublished_departures.clear()
    return edits


def _touched(state: ClusterState, edits: Iterable[Edit]) -> tuple[set[str], set[str], set[str]]:
    """Apps whose groups, nodes whose assignments, and nodes whose listing may have changed."""
    apps: set[str] = set()
    nodes: set[str] = set()
    listed: set[str] = set()
    routes_changed = False
    for old, new in edits:
        match record := new or old:
            case ReplicaRecord():
                apps.add(record.app)
                # Of a replica's changing fields, only `stage` appears in its node's assignment.
                if not (isinstance(old, ReplicaRecord) and new and old.stage == record.stage):
                    nodes.add(record.node)
            case PreparationRecord():
                nodes.add(record.node)
            case AppRecord():
                apps.add(record.name)
                if not (isinstance(old, AppRecord) and new and old.claims == record.claims):
                    routes_changed = True
                if not isinstance(old, AppRecord) or old.spec != record.spec:
                    nodes.update(replica.node for replica in state.replicas_of(record.name))
            case NodeRecord():
                listed.add(record.name)
            case TokenRecord() | KeyRecord() | ClusterRecord():
                nodes.update(state.nodes)
    if routes_changed:  # A pending route is published by what other apps claim.
        apps |= state.pending_routes
    return apps, nodes | listed, listed


def _publish_groups(state: ClusterState, feeds: Feeds, edited: set[str]) -> None:
    members: dict[str, Any] = {}
    for name in sorted(edited | state.groups_to_republish):
        groups = documents.groups(state, name)
        members |= groups
        if name in state.apps:
            feeds.update(f"{TARGET_GROUPS}/{name}", groups)
        else:
            feeds.remove(f"{TARGET_GROUPS}/{name}")
    feeds.update(TARGET_GROUPS, members)
    for name in edited & state.apps.keys():
        state.app_views[name].position = feeds.position(TARGET_GROUPS)
    state.groups_to_republish.clear()


def _publish_nodes(state: ClusterState, feeds: Feeds, names: set[str]) -> None:
    nodes = {name: state.nodes.get(name) for name in sorted(names)}
    feeds.update(
        NODES,
        {name: documents.peer(node).document() if node else None for name, node in nodes.items()},
    )
    proxies: dict[str, Any] = {}
    for listener in documents.LISTENERS:
        merged = dict(feeds.value(PROXIES).get(listener, {}))
        merged |= {name: n and documents.public_address(n, listener) for name, n in nodes.items()}
        endpoints = {name: endpoint for name, endpoint in merged.items() if endpoint}
        proxies[listener] = endpoints if endpoints or listener in documents.PROTOCOLS else None
    feeds.update(PROXIES, proxies)


def _forget_views(state: ClusterState, edits: Iterable[Edit]) -> None:
    for old, new in edits:
        if old is None or new is not None:
            continue
        if not isinstance(old, AppRecord):
            state.departures.pop(old.path, None)
        if isinstance(old, ReplicaRecord):
            state.placed_at.pop(old.id, None)
            state.ready_at.pop(old.id, None)
            state.healthy_since.pop(old.id, None)
        elif isinstance(old, NodeRecord):
            state.node_views.pop(old.name, None)
            state.departures.pop(f"home/{old.name}", None)

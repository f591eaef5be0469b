"""Finds a node whose proxy has not yet applied a change of routes.

Each search returns the first such node, and is scheduled again for when that node's report
changes. A report thus causes only the work that waits for its node.
"""

from collections.abc import Collection, Iterator

from towpath.controller.state.cluster_state import ClusterState, Departure
from towpath.controller.state.records import NodeRecord, ReleasedPort, ReplicaRecord

FAILED_CHECKS = 3


def has_proxy(state: ClusterState, node: NodeRecord) -> bool:
    """Whether the node should run a proxy, last reported one, or has one that answers checks."""
    view = state.node_views[node.name]
    shows = view.report is None and view.check in ("ready", "answered")
    return node.runs_proxy or view.proxy.pid is not None or shows


def may_have_proxy(state: ClusterState, node: NodeRecord) -> bool:
    """Also true before a node's first report, as its agent may have died and left a proxy."""
    return has_proxy(state, node) or state.node_views[node.name].report is None


def answers(state: ClusterState, node: NodeRecord) -> bool:
    """Whether the node's proxy answers the controller's checks, even if its agent is silent."""
    return has_proxy(state, node) and state.node_views[node.name].failed_checks < FAILED_CHECKS


def may_route(state: ClusterState, node: NodeRecord) -> bool:
    """Whether the node has a live proxy, or may start one with the last routes that it got."""
    return answers(state, node) if node.lost else has_proxy(state, node)


def _users(state: ClusterState, departure: Departure, addresses: Collection[str]) -> Iterator[str]:
    assert departure.position is not None
    for name, node in state.nodes.items():
        view = state.node_views[name]
        clear = view.applied >= departure.position and view.busy.isdisjoint(addresses)
        if not clear and may_route(state, node):
            state.agenda.add_after(name, departure.topic)
            yield name


def who_uses(state: ClusterState, departure: Departure, addresses: Collection[str]) -> str | None:
    """A node whose live proxy has, or may yet send, a request to one of these addresses."""
    return next(_users(state, departure, addresses), None)


def who_needs(
    state: ClusterState, departure: Departure, replica: ReplicaRecord, *, overdue: bool
) -> str | None:
    """Like `who_uses`, for a dismissed replica. Once it is overdue, WebSockets no longer count.

    A proxy without an agent never drops a target, so it counts only while it sends requests there,
    or while a replica that has merely moved is not overdue.
    """
    assert departure.position is not None
    for name in _users(state, departure, replica.addresses):
        view = state.node_views[name]
        if not state.heard(name):
            can_wait = replica.dismissed == "moved" and not overdue
            needs = can_wait or _may_use_unreported(state, name, replica.id)
        else:
            requested = view.busy.difference(view.proxy.only_websockets if overdue else ())
            needs = view.applied < departure.position or not requested.isdisjoint(replica.addresses)
        if needs:
            return name
    return None


def may_know(node: NodeRecord, since_event: int) -> bool:
    """Whether the node may have been sent a target that was placed after this event."""
    until = node.routes_until_event if node.lost else None
    return until is None or until >= since_event


def who_knows(state: ClusterState, departure: Departure, port: ReleasedPort) -> str | None:
    """A node, live or not, that still has this port in its proxy or in its saved routes."""
    assert departure.position is not None
    for name, node in state.nodes.items():
        if not may_know(node, port.since_event):
            continue
        view = state.node_views[name]
        if min(view.applied, view.saved) < departure.position or port.key in view.known:
            state.agenda.add_after(name, departure.topic)
            return name
    return None


def slowest(state: ClusterState) -> tuple[int, str] | None:
    """The oldest position of TARGET_GROUPS that a live proxy serves, and that proxy's node."""
    found = None
    for name, node in state.nodes.items():
        place = (state.node_views[name].applied, name)
        if (found is None or place < found) and may_route(state, node):
            found = place
    return found


def unheard_proxies(state: ClusterState) -> list[str]:
    """The nodes whose proxies may be sending requests that no agent reports."""
    nodes = state.nodes.items()
    return [name for name, node in nodes if not state.heard(name) and may_route(state, node)]


def unheard_user(state: ClusterState, unheard: Collection[str], replica: str) -> str | None:
    """One of the `unheard_proxies` that uses this replica, or that cannot be asked."""
    return next((node for node in unheard if _may_use_unreported(state, node, replica)), None)


def _may_use_unreported(state: ClusterState, node: str, replica: str) -> bool:
    used = state.node_views[node].used_unreported
    # A replica on the silent node cannot be stopped, so nothing is gained by calling it unused.
    return used is None or replica in used or state.replicas[replica].node == node


def record_unreported_use(state: ClusterState, name: str, addresses: set[str] | None) -> None:
    """Take in the addresses that a silent node's proxy uses, or None if they are not known."""
    view, used = state.node_views[name], None
    if addresses is not None:
        replicas = state.replicas.values() if addresses else ()
        used = frozenset(each.id for each in replicas if addresses.intersection(each.addresses))
    for replica in used or ():
        state.app_views[state.replicas[replica].app].touch(state.now)
    if used != view.used_unreported:
        view.used_unreported = used
        state.agenda.news_of(name)
        state.capacity_changed()

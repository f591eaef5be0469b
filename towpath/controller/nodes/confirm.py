"""Finds a node whose proxy has not yet applied a change of routes.

Each search returns the first such node, for which the caller then waits. A report thus causes only
the work that waits for its node.
"""

from collections.abc import Collection, Iterator

from towpath.controller.nodes.checks import UNREPORTED_USE, may_route
from towpath.controller.nodes.reports import REPORTS, heard
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import NodeRecord, QuarantinedPort, ReplicaRecord


def _users(state: ClusterState, position: int, addresses: Collection[str]) -> Iterator[str]:
    for name, node in state.nodes.items():
        last = REPORTS.of(state, name)
        clear = last.applied >= position and last.busy.isdisjoint(addresses)
        if not clear and may_route(state, node):
            yield name


def who_uses(state: ClusterState, position: int, addresses: Collection[str]) -> str | None:
    """A node whose live proxy has, or may yet send, a request to addresses that left there."""
    return next(_users(state, position, addresses), None)


def who_needs(
    state: ClusterState, position: int, replica: ReplicaRecord, *, overdue: bool
) -> str | None:
    """Like `who_uses`, for a dismissed replica. Once it is overdue, WebSockets no longer count.

    A proxy without an agent never drops a target, so it counts only while it sends requests there,
    or while a replica that has merely moved is not overdue.
    """
    for name in _users(state, position, replica.addresses):
        last = REPORTS.of(state, name)
        if heard(state, name):
            requested = last.busy.difference(last.proxy.only_websockets if overdue else ())
            needs = last.applied < position or not requested.isdisjoint(replica.addresses)
        else:
            can_wait = replica.dismissed == "moved" and not overdue
            needs = can_wait or unheard_user(state, [name], replica.id) is not None
        if needs:
            return name
    return None


def may_know(node: NodeRecord, since_event: int) -> bool:
    """Whether the node may have been sent a target that was placed after this event."""
    until = node.routes_until_event if node.lost else None
    return until is None or until >= since_event


def who_knows(state: ClusterState, position: int, port: QuarantinedPort) -> str | None:
    """A node, live or not, that still has this port in its proxy or in its saved routes."""
    for name, node in state.nodes.items():
        last = REPORTS.of(state, name)
        knows = min(last.applied, last.saved) < position or port.key in last.known
        if knows and may_know(node, port.since_event):
            return name
    return None


def slowest(state: ClusterState) -> tuple[int, str] | None:
    """The oldest position of TARGET_GROUPS that a live proxy serves, and that proxy's node."""
    found = None
    for name, node in state.nodes.items():
        place = (REPORTS.of(state, name).applied, name)
        if (found is None or place < found) and may_route(state, node):
            found = place
    return found


def unheard_proxies(state: ClusterState) -> list[str]:
    """The nodes whose proxies may be sending requests that no agent reports."""
    nodes = state.nodes.items()
    return [name for name, node in nodes if not heard(state, name) and may_route(state, node)]


def unheard_user(state: ClusterState, unheard: Collection[str], replica: str) -> str | None:
    """One of the `unheard_proxies` that uses this replica, or that cannot be asked."""
    for node in unheard:
        used = UNREPORTED_USE.of(state, node)
        # A replica on the silent node cannot be stopped, so nothing is gained by calling it unused.
        if used is None or replica in used or replica in state.replicas_by_node.get(node, ()):
            return node
    return None

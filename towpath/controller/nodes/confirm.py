"""Finds a node whose proxy has not yet applied a change of routes.

Each search returns the first such node, and is scheduled again for when that node's report
changes. A report thus causes only the work that waits for its node.
"""

from collections.abc import Collection

from towpath.controller.state.cluster_state import ClusterState, Departure
from towpath.controller.state.records import NodeRecord, ReleasedPort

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


def who_uses(state: ClusterState, departure: Departure, addresses: Collection[str]) -> str | None:
    """A node whose live proxy has, or may yet send, a request to one of these addresses."""
    assert departure.position is not None
    for name, node in state.nodes.items():
        view = state.node_views[name]
        clear = view.applied >= departure.position and view.busy.isdisjoint(addresses)
        if not clear and may_route(state, node):
            state.agenda.add_after(name, departure.topic)
            return name
    return None


def who_knows(state: ClusterState, departure: Departure, port: ReleasedPort) -> str | None:
    """A node, live or not, that still has this port in its proxy or in its saved routes."""
    assert departure.position is not None
    for name, node in state.nodes.items():
        until = node.routes_until_event if node.lost else None
        if until is not None and until < port.since_event:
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


def unheard_proxy(state: ClusterState) -> str | None:
    """A node whose proxy may be sending requests that the controller does not hear of."""
    for name, node in state.nodes.items():
        if not state.heard(name) and may_route(state, node):
            return name
    return None

"""Received is not applied: which node has yet to confirm a change.

Each question is answered with the first such node, and asked again when there is news of it. So
a report wakes only what waits for that node.
"""

from collections.abc import Collection

from towpath.controller.state.cluster_state import ClusterState, Departure
from towpath.controller.state.records import NodeRecord, ReleasedPort

FAILED_CHECKS = 3


def has_proxy(state: ClusterState, node: NodeRecord) -> bool:
    """Whether it should run one, last said that it still does, or says nothing and shows one."""
    view = state.node_views[node.name]
    shows = view.report is None and view.check in ("ready", "answered")
    return node.runs_proxy or view.proxy.pid is not None or shows


def may_have_proxy(state: ClusterState, node: NodeRecord) -> bool:
    """An agent that this controller has never heard may have died before it stopped its proxy."""
    return has_proxy(state, node) or state.node_views[node.name].report is None


def answers(state: ClusterState, node: NodeRecord) -> bool:
    """Whether its proxy's port answers, whatever its agent does."""
    return has_proxy(state, node) and state.node_views[node.name].failed_checks < FAILED_CHECKS


def may_route(state: ClusterState, node: NodeRecord) -> bool:
    """Whether it has a live proxy, or may start one from what it last heard."""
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
    """A node, live or not, that has this port in a worker or would after a reboot."""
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
    """The position of the live proxy that is furthest behind, and its node."""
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

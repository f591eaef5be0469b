"""Gives out replicas' ports, lowest first, and never one that a proxy may still route to."""

from collections import Counter
from collections.abc import Iterable
from itertools import filterfalse

from towpath.config.settings import ClusterSettings
from towpath.config.units import join_address, ports_in
from towpath.controller.nodes.confirm import may_know, who_knows
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import NodeRecord, ReleasedPort, ReplicaRecord
from towpath.spec.run import Protocol

BLOCKED_S = 60.0
"""How long a port that another program had is left untried."""


def range_of(settings: ClusterSettings, protocol: Protocol) -> str:
    return settings.http_port_range if protocol == "http" else settings.grpc_port_range


def _waits_for_silent_node(state: ClusterState, released: ReleasedPort) -> bool:
    departure = state.departures.get(released.path)
    blocker = departure.blocked_by if departure else None
    return blocker is not None and blocker in state.nodes and state.silent(blocker)


def free_port(
    state: ClusterState, node: NodeRecord, protocol: Protocol, app: str, planned: Iterable[int]
) -> int | None:
    """The lowest free port. One that only a silent node may route to is free for its last app."""
    facts = node.facts
    taken = state.ports_used(node).union(planned)
    taken.update([facts.agent_port, facts.peer_port, *facts.public_ports.values()])
    taken.update(
        released.port
        for released in state.released_ports_at(facts.address)
        if released.app != app or not _waits_for_silent_node(state, released)
    )
    return next(filterfalse(taken.__contains__, ports_in(range_of(state.settings, protocol))), None)


def why_no_port(state: ClusterState, node: NodeRecord, protocol: Protocol) -> tuple[str, bool]:
    """The explanation, and whether a port will come free by itself."""
    span = range_of(state.settings, protocol)
    ports = ports_in(span)
    uses: Counter[str] = Counter()
    passing = False
    if used := state.ports_used(node).intersection(ports):
        uses["in use"] = len(used)
    for released in state.released_ports_at(node.facts.address):
        if released.port not in ports or released.port in used:
            continue
        departure = state.departures.get(released.path)
        if released.blocked:
            uses["used by another program"] += 1
        elif departure and (blocker := departure.blocked_by) in state.nodes:
            gone = blocker is not None and state.silent(blocker)
            uses[
                f"held back until node {blocker} confirms{' or is forgotten' if gone else ''}"
            ] += 1
        else:
            uses["in quarantine"] += 1
            passing = True
    counts = ", ".join(f"{count} {use}" for use, count in sorted(uses.items()))
    remedy = "" if passing else f"; --{protocol}-port-range sets the range"
    return f"has no free port in {span} ({counts}{remedy})", passing


def why_never_port(state: ClusterState, node: NodeRecord, app: str, port: int) -> str | None:
    """Why an app could not have its fixed `port`, even if the replica that has it left."""
    facts = node.facts
    if port in (facts.agent_port, facts.peer_port, *facts.public_ports.values()):
        return f"uses port {port} for Towpath itself"
    users = [each for each in state.replicas_on(node.name) if port in each.ports.values()]
    if not users and port in state.ports_used(node):
        return f"has a replica on port {port}, from an earlier node at its address"
    released = state.released_ports.get(join_address(facts.address, port))
    held = released and released.app != app and _waits_for_silent_node(state, released)
    for user in users:
        if user.app != app and user.served:
            silent = (each for name, each in state.nodes.items() if state.silent(name))
            held = held or any(may_know(each, user.since_event) for each in silent)
    return f"holds port {port} back until a silent node confirms or is forgotten" if held else None


def why_not_port(
    state: ClusterState, node: NodeRecord, app: str, port: int, queued: str | None = None
) -> str | None:
    """Why a fixed `port` is not free for an app, or for its replica that is `queued` for it.

    An app gets its own port back at once, since a proxy that still knows it reaches the right app.
    """
    for user in state.replicas_on(node.name):
        if user.id != queued and port in user.ports.values():
            return f"has replica {user.id} on port {port}"
    released = state.released_ports.get(join_address(node.facts.address, port))
    if released is None or released.app == app:
        return None
    return why_never_port(state, node, app, port) or f"has port {port} in quarantine"


def release_ports(state: ClusterState, replica: ReplicaRecord) -> None:
    for port in replica.ports.values():
        released = ReleasedPort(
            ip=replica.ip,
            port=port,
            published=replica.served,
            blocked=port == replica.taken_port,
            app=replica.app,
            since_event=replica.since_event,
        )
        if (earlier := state.released_ports.get(released.key)) and earlier.published:
            # Some node may still route to the replica that had this port before this one.
            app = replica.app if earlier.app == replica.app else None
            released = released.but(published=True, app=app, since_event=earlier.since_event)
        state.departures.pop(released.path, None)
        state.put(released)
    state.agenda.add("ports", replica.ip)


def reconcile_ports(state: ClusterState, ip: str) -> None:
    for released in state.released_ports_at(ip):
        departure = state.departure(released.path, ("ports", ip))
        rest_s = max(state.settings.port_quarantine, BLOCKED_S if released.blocked else 0)
        if state.now < departure.since + rest_s:
            state.agenda.add_at(departure.since + rest_s, "ports", ip)
        elif departure.position is not None:
            blocker = who_knows(state, departure, released) if released.published else None
            if blocker is None:
                state.drop(released)
            if blocker is None or blocker != departure.blocked_by:
                state.capacity_changed()
            departure.blocked_by = blocker

"""Gives out replicas' ports, lowest first, and never one that a proxy may still route to."""

from collections import Counter
from collections.abc import Iterable
from itertools import filterfalse

from towpath.config.settings import ClusterSettings
from towpath.config.units import join_address, ports_in
from towpath.controller.nodes.confirm import may_know, who_knows
from towpath.controller.nodes.reports import silent
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import PUBLICATION, Await, AwaitTime, Drop, Effects, Memory
from towpath.controller.state.records import NodeRecord, QuarantinedPort, ReplicaRecord
from towpath.spec.run import Protocol

BLOCKED_S = 60.0
"""How long a port that another program had is left untried."""

HELD_BY = Memory[str | None](QuarantinedPort, None)
"""A node that may still route to the port, although its quarantine is over."""


def range_of(settings: ClusterSettings, protocol: Protocol) -> str:
    return settings.http_port_range if protocol == "http" else settings.grpc_port_range


def _waits_for_silent_node(state: ClusterState, held: QuarantinedPort) -> bool:
    holder = HELD_BY.of(state, held.key)
    return holder is not None and holder in state.nodes and silent(state, holder)


def free_port(
    state: ClusterState, node: NodeRecord, protocol: Protocol, app: str, planned: Iterable[int]
) -> int | None:
    """The lowest free port. One that only a silent node may route to is free for its last app."""
    facts = node.facts
    taken = state.ports_used(node).union(planned)
    taken.update([facts.agent_port, facts.peer_port, *facts.public_ports.values()])
    taken.update(
        held.port
        for held in state.quarantined_at(facts.address)
        if held.app != app or not _waits_for_silent_node(state, held)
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
    for held in state.quarantined_at(node.facts.address):
        if held.port not in ports or held.port in used:
            continue
        if held.blocked:
            uses["used by another program"] += 1
        elif (holder := HELD_BY.of(state, held.key)) in state.nodes:
            gone = " or is forgotten" if _waits_for_silent_node(state, held) else ""
            uses[f"held back until node {holder} confirms{gone}"] += 1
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
    held = state.quarantined_ports.get(join_address(facts.address, port))
    kept = held and held.app != app and _waits_for_silent_node(state, held)
    for user in users:
        if user.app != app and user.served:
            unheard = (each for name, each in state.nodes.items() if silent(state, name))
            kept = kept or any(may_know(each, user.since_event) for each in unheard)
    return f"holds port {port} back until a silent node confirms or is forgotten" if kept else None


def why_not_port(
    state: ClusterState, node: NodeRecord, app: str, port: int, queued: str | None = None
) -> str | None:
    """Why a fixed `port` is not free for an app, or for its replica that is `queued` for it.

    An app gets its own port back at once, since a proxy that still knows it reaches the right app.
    """
    for user in state.replicas_on(node.name):
        if user.id != queued and port in user.ports.values():
            return f"has replica {user.id} on port {port}"
    held = state.quarantined_ports.get(join_address(node.facts.address, port))
    if held is None or held.app == app:
        return None
    return why_never_port(state, node, app, port) or f"has port {port} in quarantine"


def remove_replicas(state: ClusterState, replicas: Iterable[ReplicaRecord]) -> Effects:
    """Drop these records, and put their ports in quarantine."""
    added: dict[str, QuarantinedPort] = {}
    for replica in replicas:
        yield Drop(replica)
        for number in replica.ports.values():
            port = QuarantinedPort(
                ip=replica.ip,
                port=number,
                published=replica.served,
                blocked=number == replica.taken_port,
                app=replica.app,
                since_event=replica.since_event,
            )
            if earlier := added.get(port.key) or state.quarantined_ports.get(port.key):
                yield Drop(earlier)  # The quarantine begins again.
                if earlier.published:  # A node may still route to the replica before this one.
                    app = replica.app if earlier.app == replica.app else None
                    port = port.but(published=True, app=app, since_event=earlier.since_event)
            added[port.key] = port
            yield port


def end_quarantines(state: ClusterState, ip: str) -> Effects:
    for port in state.quarantined_at(ip):
        since, position = state.stamp(port)
        ends_at = since + max(state.settings.port_quarantine, BLOCKED_S if port.blocked else 0)
        if state.now < ends_at:
            yield AwaitTime(ends_at)
        elif position is None:
            yield Await(PUBLICATION)
        elif port.published and (holder := who_knows(state, position, port)):
            yield from (HELD_BY.set(port.key, holder), Await(holder))
        else:
            yield Drop(port)

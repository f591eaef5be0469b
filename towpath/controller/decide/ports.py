"""Replicas' ports: lowest first, and never given out while a proxy may still know the last use."""

from collections import Counter
from itertools import filterfalse

from towpath.config.app import Protocol
from towpath.config.settings import ClusterSettings
from towpath.config.units import ports_in
from towpath.controller.decide.confirm import who_knows
from towpath.controller.decide.records import NodeRecord, PortHold, ReplicaRecord
from towpath.controller.decide.state import State

BLOCKED_S = 60.0
"""How long a port that a stranger held is left untried."""


def range_of(settings: ClusterSettings, protocol: Protocol) -> str:
    return settings.http_port_range if protocol == "http" else settings.grpc_port_range


def free_port(state: State, node: NodeRecord, protocol: Protocol) -> int | None:
    facts = node.facts
    taken = state.ports_used(node)
    taken.update([facts.agent_port, facts.peer_port, *facts.public_ports.values()])
    taken.update(hold.port for hold in state.holds_at(facts.address))
    return next(filterfalse(taken.__contains__, ports_in(range_of(state.settings, protocol))), None)


def why_no_port(state: State, node: NodeRecord, protocol: Protocol) -> tuple[str, bool]:
    """The explanation, and whether a port will come free by itself."""
    span = range_of(state.settings, protocol)
    ports = ports_in(span)
    uses: Counter[str] = Counter()
    passing = False
    if used := len(state.ports_used(node).intersection(ports)):
        uses["in use"] = used
    for hold in state.holds_at(node.facts.address):
        if hold.port not in ports:
            continue
        departure = state.departures.get(hold.path)
        if hold.blocked:
            uses["held by another program"] += 1
        elif departure and (holder := departure.held_by) in state.nodes:
            gone = holder is not None and state.silent(holder)
            uses[f"held back until node {holder} confirms{' or is forgotten' if gone else ''}"] += 1
        else:
            uses["in quarantine"] += 1
            passing = True
    counts = ", ".join(f"{count} {use}" for use, count in sorted(uses.items()))
    remedy = "" if passing else f"; --{protocol}-port-range sets the range"
    return f"has no free port in {span} ({counts}{remedy})", passing


def release_ports(state: State, replica: ReplicaRecord) -> None:
    for port in replica.ports.values():
        blocked = port == replica.taken_port
        hold = PortHold(ip=replica.ip, port=port, published=replica.served, blocked=blocked)
        state.departures.pop(hold.path, None)
        state.put(hold)
    state.agenda.add("ports", replica.ip)


def reconcile_ports(state: State, ip: str) -> None:
    for hold in state.holds_at(ip):
        departure = state.departure(hold.path, ("ports", ip))
        rest_s = max(state.settings.port_quarantine, BLOCKED_S if hold.blocked else 0)
        if state.now < departure.since + rest_s:
            state.agenda.add_at(departure.since + rest_s, "ports", ip)
        elif departure.position is not None:
            holder = who_knows(state, departure, hold.key) if hold.published else None
            if holder is None:
                state.drop(hold)
            if holder is None or holder != departure.held_by:
                state.room_appeared()
            departure.held_by = holder

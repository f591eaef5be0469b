"""Moves an app's replicas when they could be spread better, or should be guarded."""

from collections import Counter
from collections.abc import Sequence

from towpath.controller.nodes.encryption import can_guard
from towpath.controller.rollouts.plan import Member, Plan
from towpath.controller.scheduler import planner
from towpath.controller.scheduler.inputs import Location
from towpath.controller.scheduler.inventory import ClusterInventory
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import ROOM, AddEvent, Await, Effects, Memory
from towpath.controller.state.lifecycle import Life
from towpath.controller.state.records import AppRecord
from towpath.controller.workloads.demands import one_replica, why_unmet

WELL_SPREAD = Memory[frozenset[str] | None](AppRecord, None)
"""The replicas that the app had when no move could spread it better."""


def reconsider_spreads(state: ClusterState) -> Effects:
    yield from map(WELL_SPREAD.forget, WELL_SPREAD.all(state))


def spread(state: ClusterState, app: AppRecord, plan: Plan) -> Effects:
    """Move one replica at a time, and only to a strictly better node, so that moves end."""
    moving = [r for m in plan.outgoing if (r := state.replicas[m.id]).state is Life.MOVING]
    if moving and why_unmet(state, app):  # The room for the move has gone.
        yield from (replica.become(Life.READY) for replica in moving)
        yield WELL_SPREAD.set(app.name, frozenset(m.id for m in [*plan.keep, *plan.outgoing]))
    if len(plan.keep) < 2 or not _is_at_rest(state, app, plan):
        return
    if (members := frozenset(m.id for m in plan.keep)) == WELL_SPREAD.of(state, app.name):
        return
    if _is_even(state, plan.keep):
        yield WELL_SPREAD.set(app.name, members)
        return
    inventory, demand = ClusterInventory(state), one_replica(state, app, app.current, plan.keep)
    for member in _crowded(plan.keep):
        if there := planner.better_location(inventory, demand, Location(member.node, member.zone)):
            yield (replica := state.replicas[member.id].become(Life.MOVING))
            yield AddEvent("move replica", f"node {there.node} has fewer", replica)
            return
    yield WELL_SPREAD.set(app.name, members)


def guard(state: ClusterState, app: AppRecord, plan: Plan) -> Effects:
    """Replace, one at a time, replicas that should be guarded and are not. It takes free room."""
    kept = (state.replicas[member.id] for member in plan.keep if member.ready)
    open_ones = (r for r in kept if not r.guarded and can_guard(state, app, state.nodes[r.node]))
    if not _is_at_rest(state, app, plan) or (replica := next(open_ones, None)) is None:
        return
    demand = one_replica(state, app, app.current, plan.keep)
    if planner.best_free_location(ClusterInventory(state), demand):
        yield replica.become(Life.MOVING)
        yield AddEvent("move replica", "its successor will listen on loopback", replica)
    else:
        yield Await(ROOM)


def _is_at_rest(state: ClusterState, app: AppRecord, plan: Plan) -> bool:
    changing = plan.lingering or plan.retire or plan.outgoing or app.rolling
    return plan.complete and not changing and state.cluster.shutdown == "no"


def _is_even(state: ClusterState, members: Sequence[Member]) -> bool:
    """Whether not even an empty node would be better. This spares ranking all nodes."""
    in_zone = Counter(member.zone for member in members)
    counts = [in_zone[zone] for zone in {node.facts.zone or "" for node in state.nodes.values()}]
    return max(counts) - min(counts) <= 1 and len({each.node for each in members}) == len(members)


def _crowded(members: Sequence[Member]) -> list[Member]:
    """Replicas worth moving: the least busy on each zone's fullest node, fullest zone first."""
    in_zone = Counter(member.zone for member in members)
    on_node = Counter(member.node for member in members)
    ordered = sorted(members, key=lambda m: (-in_zone[m.zone], -on_node[m.node], m.running, m.id))
    firsts: dict[str, Member] = {}
    for member in ordered:
        firsts.setdefault(member.zone, member)
    return list(firsts.values())

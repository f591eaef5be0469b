"""Moves an app's replicas when they could be spread better over zones and nodes."""

from collections import Counter
from collections.abc import Sequence

from towpath.controller.rollouts.plan import Member, Plan
from towpath.controller.scheduler import planner
from towpath.controller.scheduler.inputs import Location
from towpath.controller.scheduler.inventory import ClusterInventory
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AddEvent, Effects, Memory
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
    is_at_rest = plan.complete and not (plan.lingering or plan.retire or app.rolling)
    if len(plan.keep) < 2 or not is_at_rest or state.cluster.shutdown != "no":
        return
    if (members := frozenset(m.id for m in plan.keep)) == WELL_SPREAD.of(state, app.name):
        return
    inventory, demand = ClusterInventory(state), one_replica(state, app, app.current, plan.keep)
    for member in _crowded(plan.keep):
        if there := planner.better_location(inventory, demand, Location(member.node, member.zone)):
            yield (replica := state.replicas[member.id].become(Life.MOVING))
            yield AddEvent("move replica", f"node {there.node} has fewer", replica)
            return
    yield WELL_SPREAD.set(app.name, members)


def _crowded(members: Sequence[Member]) -> list[Member]:
    """Replicas worth moving: the least busy on each zone's fullest node, fullest zone first."""
    in_zone = Counter(member.zone for member in members)
    on_node = Counter(member.node for member in members)
    ordered = sorted(members, key=lambda m: (-in_zone[m.zone], -on_node[m.node], m.running, m.id))
    firsts: dict[str, Member] = {}
    for member in ordered:
        firsts.setdefault(member.zone, member)
    return list(firsts.values())

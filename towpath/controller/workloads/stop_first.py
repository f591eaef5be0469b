"""Rollouts in which an old replica must stop before its successor can start."""

from towpath.controller.rollouts import preparations
from towpath.controller.rollouts.pace import nodes_to_prepare_first
from towpath.controller.rollouts.plan import Plan
from towpath.controller.scheduler.inputs import Demand
from towpath.controller.scheduler.inventory import (
    ClusterInventory,
    awake_footprint,
    can_be_met,
    find_open_nodes,
)
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Effects
from towpath.controller.state.records import AppRecord, ReplicaRecord
from towpath.controller.workloads import replicas
from towpath.controller.workloads.demands import one_replica


def _open_nodes(state: ClusterState, demand: Demand) -> set[str]:
    return {node for zone in find_open_nodes(state, demand.nodes).values() for node in zone}


def prepare_old_nodes(state: ClusterState, app: AppRecord) -> Effects:
    """Prepare where old replicas run, so that they serve until their successors can start."""
    if nodes := nodes_to_prepare_first(state, app):
        for node in sorted(nodes & _open_nodes(state, one_replica(state, app, app.current))):
            yield from preparations.begin(state, app, app.current, node)


def make_way_for_port(state: ClusterState, app: AppRecord, plan: Plan) -> Effects:
    """Retire one old replica if the new one needs its `port`, and can use no other node."""
    port = app.spec.port
    if port is None or app.current not in plan.start or not all(m.proven for m in plan.keep):
        return
    demand = one_replica(state, app, app.current, plan.keep)
    if preparations.under_way(state, app.name) or can_be_met(state, demand):
        return
    nodes = _open_nodes(state, demand)
    for member in sorted(plan.outgoing, key=lambda member: member.running):
        old = state.replicas[member.id]
        holds_port = old.revision != app.current and port in old.ports.values()
        if not (holds_port and old.node in nodes and _fits_in_place_of(state, demand, old)):
            continue
        if preparations.is_prepared(state, app, app.current, old.node):
            reason = f"revision {app.current} needs its port {port}, and can use no other node"
            yield from replicas.retire(app, old, reason)
        else:
            yield from preparations.begin(state, app, app.current, old.node)
        return


def _fits_in_place_of(state: ClusterState, demand: Demand, old: ReplicaRecord) -> bool:
    room = ClusterInventory(state).room(old.node).soon.copy()
    room.give_back(awake_footprint(old), old.gpus)
    return room.fit(demand.footprint) is not None

"""Rollouts in which an old replica must stop before its successor can start."""

from dataclasses import replace

from towpath.controller.apps import preparations, replicas
from towpath.controller.apps.demands import one_replica
from towpath.controller.apps.inventory import (
    ClusterInventory,
    awake_footprint,
    find_open_nodes,
)
from towpath.controller.apps.node_history import can_be_met
from towpath.controller.apps.rollout import Goal, Plan
from towpath.controller.scheduler.inputs import Demand
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import AppRecord, ReplicaRecord


def _open_nodes(state: ClusterState, demand: Demand) -> set[str]:
    return {node for zone in find_open_nodes(state, demand.nodes).values() for node in zone}


def keep_serving_while_preparing(
    state: ClusterState, app: AppRecord, goal: Goal, active: list[ReplicaRecord]
) -> Goal:
    """Let `max_unavailable` stop no old replica until the old replicas' nodes are prepared."""
    if not goal.unavailable or not goal.count or app.spec.prepare is None:
        return goal
    old = {each.node for each in active if each.ready and each.revision != app.current}
    if not old:
        return goal
    for node in sorted(old & _open_nodes(state, one_replica(state, app, app.current, []))):
        preparations.begin(state, app, app.current, node)
    done = [each.done for each in state.preparations_of(app.name) if each.revision == app.current]
    if not done:
        # No old replica's node can be used. Demanding one more replica prepares another node.
        return replace(goal, unavailable=0, surge=max(goal.surge, 1))
    return goal if all(done) else replace(goal, unavailable=0)


def make_way_for_port(state: ClusterState, app: AppRecord, plan: Plan) -> None:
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
        holds_port = old.active and old.revision != app.current and port in old.ports.values()
        if not (holds_port and old.node in nodes and _fits_in_place_of(state, demand, old)):
            continue
        if preparations.is_prepared(state, app, app.current, old.node):
            reason = f"revision {app.current} needs its port {port}, and can use no other node"
            replicas.retire(state, old, app.spec.drain_timeout, reason)
        else:
            preparations.begin(state, app, app.current, old.node)
        return


def _fits_in_place_of(state: ClusterState, demand: Demand, old: ReplicaRecord) -> bool:
    room = ClusterInventory(state).room(old.node).soon.copy()
    room.give_back(awake_footprint(old), old.gpus)
    return room.fit(demand.footprint) is not None

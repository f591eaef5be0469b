"""Tells the scheduler which of an app's replicas it may evict, and how much they are used."""

from towpath.controller.nodes.load import LOAD
from towpath.controller.rollouts.plan import Member, Plan
from towpath.controller.rollouts.revisions import why_hopeless
from towpath.controller.scheduler.inputs import Condition, Occupant, Offer
from towpath.controller.scheduler.inventory import OFFERS, awake_footprint, needs_of, sleeper
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Effects
from towpath.controller.state.records import AppRecord, ReplicaRecord
from towpath.controller.workloads.demands import floor_of
from towpath.spec.app import Autoscaling


def declare_offer(state: ClusterState, app: AppRecord, plan: Plan) -> Effects:
    """An app with a fixed count offers replicas only while a rollout or a move gives it too many.

    They are never evicted, but tell the scheduler that room will come free.
    """
    load, floor = LOAD.of(state, app.name), floor_of(app, plan.goal)
    members = [member for member in [*plan.keep, *plan.outgoing] if not member.lost]
    outgoing = {member.id for member in plan.outgoing}
    occupants = [sleeper(each) for each in state.replicas_of(app.name) if each.resting]
    if len(members) > floor:
        occupants += (_occupant(state, app, member, member.id in outgoing) for member in members)
    needs = (needs_of(app.run(state.replicas[each.id].revision)) for each in occupants)
    if all(footprint.empty for footprint in needs):
        yield OFFERS.forget(app.name)
        return
    offer = Offer(
        app=app.name,
        priority=app.spec.priority,
        floor=floor,
        min_uptime_s=app.spec.min_uptime,
        occupants=tuple(occupants),
        busy=load.busy,
        used_at=load.used_at,
        running=load.running(),
    )
    yield OFFERS.set(app.name, offer)


def is_last_stable(state: ClusterState, app: AppRecord, replica: ReplicaRecord) -> bool:
    """Whether this is the only replica of the stable revision, while the app has a canary."""
    if not app.in_canary or replica.revision != app.stable:
        return False
    return sum(r.active and r.revision == app.stable for r in state.replicas_of(app.name)) == 1


def _occupant(state: ClusterState, app: AppRecord, member: Member, outgoing: bool) -> Occupant:
    replica = state.replicas[member.id]
    ready_at = state.stamp(replica).at if replica.ready else state.began.at
    return Occupant(
        id=replica.id,
        node=replica.node,
        gpus=replica.gpus,
        footprint=awake_footprint(replica),
        condition=_condition(state, app, replica, member),
        asleep_gpu_memory=replica.asleep_gpu_memory if replica.ready and not outgoing else None,
        safe_until=max(ready_at + app.spec.min_uptime, LOAD.of(state, app.name).woken_until),
        outgoing=outgoing,
        last_stable=is_last_stable(state, app, replica),
    )


def _condition(
    state: ClusterState, app: AppRecord, replica: ReplicaRecord, member: Member
) -> Condition:
    load = LOAD.of(state, app.name)
    if not isinstance(app.spec.replicas, Autoscaling):
        return "starting"
    if replica.ready:
        return "ready" if member.proven and not load.owed else "starting"
    if why_hopeless(state, replica):
        return "failed"
    if app.failed_to_start:
        return "retry"
    return "loading" if replica.served or load.used_at >= state.stamp(replica).at else "trial"

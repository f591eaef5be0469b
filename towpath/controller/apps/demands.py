"""What one app tells the scheduler: the replicas that it lacks, and those that it can give up."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from towpath.controller.apps.inventory import (
    asleep_footprint,
    awake_footprint,
    needs_of,
    node_choice,
)
from towpath.controller.apps.node_history import failed_nodes, with_failed_nodes_if_needed
from towpath.controller.apps.preparations import narrow_demands
from towpath.controller.apps.revisions import why_hopeless
from towpath.controller.apps.rollout import Goal, Member, Plan
from towpath.controller.scheduler.inputs import (
    IN_USE_S,
    Condition,
    Demand,
    Location,
    Occupant,
    Offer,
    Urgency,
)
from towpath.controller.scheduler.outputs import Unmet
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import AppRecord, ReplicaRecord
from towpath.spec.app import Autoscaling


def floor_of(app: AppRecord, goal: Goal) -> int:
    """The fewest replicas that eviction may leave the app. A canary may add one to its `min`."""
    replicas = app.spec.replicas
    least = replicas.min if isinstance(replicas, Autoscaling) else goal.count
    return least and least + sum(goal.wanted.values()) - goal.count


def awaits_trial(state: ClusterState, app: AppRecord) -> bool:
    """Whether the app wants room to find out if its current revision starts."""
    return app.untried and not (app.in_canary and state.app_views[app.name].tried == app.current)


def failed_to_start(app: AppRecord) -> bool:
    """Whether a replica of the current revision gave up its room as failed, and none ran since."""
    return app.failed is not None and app.failed.number == app.current


def is_last_stable(state: ClusterState, app: AppRecord, replica: ReplicaRecord) -> bool:
    """Whether this is the only replica of the stable revision, while the app has a canary."""
    if not app.in_canary or replica.revision != app.stable:
        return False
    return sum(r.active and r.revision == app.stable for r in state.replicas_of(app.name)) == 1


def one_replica(
    state: ClusterState, app: AppRecord, revision: int, staying: Sequence[Member]
) -> Demand:
    run = app.run(revision)
    return Demand(
        app=app.name,
        revision=revision,
        count=1,
        footprint=needs_of(run),
        protocols=tuple(run.protocols),
        nodes=replace(
            node_choice(app), excluded=frozenset(failed_nodes(state, app.name, revision))
        ),
        priority=app.spec.priority,
        staying=tuple(Location(member.node, member.zone) for member in staying),
    )


def declare_demands(state: ClusterState, app: AppRecord, goal: Goal, plan: Plan) -> Unmet | None:
    """Ask for the replicas that `plan` starts. Returns why they were refused, if they have been."""
    scheduling = state.scheduling
    before = scheduling.demands.get(app.name, [])
    since = before[0].since if before else state.now
    urgencies = [_urgency(state, app, goal, plan, index) for index in range(len(plan.start))]
    demands = [
        _with_sleepers(
            state,
            replace(
                one_replica(state, app, revision, plan.keep),
                count=count,
                urgency=urgency,
                since=since,
            ),
        )
        for (revision, urgency), count in Counter(zip(plan.start, urgencies, strict=True)).items()
    ]
    demands = narrow_demands(state, app, [with_failed_nodes_if_needed(state, d) for d in demands])
    if demands != before:
        scheduling.withdraw_demands(app.name)
        state.agenda.add("schedule")  # Room that was kept for the old demands may suit others.
        if demands:
            scheduling.demands[app.name] = demands
    if demands and state.now < (idle_at := state.app_views[app.name].used_at + IN_USE_S):
        state.agenda.add_at(idle_at, "app", app.name)
    return scheduling.unmet.get(app.name)


def _urgency(state: ClusterState, app: AppRecord, goal: Goal, plan: Plan, index: int) -> Urgency:
    """The urgency of the replica at this index among those that the plan starts."""
    view, has = state.app_views[app.name], len(plan.keep) + index
    replacing = index < len(plan.outgoing)
    if replacing and all(state.replicas[member.id].moving for member in plan.outgoing):
        return Urgency.OPTIONAL
    if has < floor_of(app, goal):
        return Urgency.NEEDED
    # If no replica serves, only waiting requests count. Any other was refused, and is over.
    serves = any(member.ready for member in [*plan.keep, *plan.outgoing])
    if not (view.in_use(state.now) if serves else view.awaited(state.now)):
        return Urgency.TRIAL if awaits_trial(state, app) else Urgency.OPTIONAL
    if failed_to_start(app):
        return Urgency.RETRY
    if has == 0 or replacing:
        return Urgency.NEEDED
    # The count lags behind a falling load, and nothing is evicted for a load that has passed.
    if view.autoscaler and has < view.autoscaler.need:
        return Urgency.EXTRA
    if app.in_canary and not awaits_trial(state, app) and has < 2:
        return Urgency.EXTRA  # However low the load, each of the two revisions needs a replica.
    return Urgency.TRIAL if awaits_trial(state, app) else Urgency.OPTIONAL


def _with_sleepers(state: ClusterState, demand: Demand) -> Demand:
    if not demand.footprint.can_sleep:
        return demand
    resting = [
        replica
        for replica in state.replicas_of(demand.app)
        if replica.resting
        and replica.revision == demand.revision
        and not state.silent(replica.node)
    ]
    running = state.app_views[demand.app].running()
    return replace(
        demand,
        sleepers=tuple(_sleeper(replica) for replica in resting if replica.asleep),
        awaits_sleeper=any(not (replica.asleep or running.get(replica.id)) for replica in resting),
    )


def _sleeper(replica: ReplicaRecord) -> Occupant:
    return Occupant(replica.id, replica.node, replica.gpus, asleep_footprint(replica), "asleep")


def declare_offer(state: ClusterState, app: AppRecord, goal: Goal, plan: Plan) -> None:
    """Tell the scheduler which of the app's replicas it may evict, and how much they are used.

    An app with a fixed count offers replicas only while a rollout or a move gives it too many.
    They are never evicted, but tell the scheduler that room will come free.
    """
    view, floor = state.app_views[app.name], floor_of(app, goal)
    members = [m for m in [*plan.keep, *plan.outgoing] if m.id in state.replicas and not m.lost]
    outgoing = {member.id for member in plan.outgoing}
    occupants = [_sleeper(each) for each in state.replicas_of(app.name) if each.resting]
    for member in members if len(members) > floor else ():
        if (replica := state.replicas[member.id]).active:
            occupants.append(_occupant(state, app, replica, member, member.id in outgoing))
    needs = (needs_of(app.run(state.replicas[each.id].revision)) for each in occupants)
    if all(footprint.empty for footprint in needs):
        withdraw_offer(state, app.name)
        return
    offer = Offer(
        app=app.name,
        priority=app.spec.priority,
        floor=floor,
        min_uptime_s=app.spec.min_uptime,
        occupants=tuple(occupants),
        busy=view.busy,
        used_at=view.used_at,
        running=view.running(),
    )
    if offer != state.scheduling.offers.get(app.name):
        state.capacity_changed()
    if offer.loads:
        state.agenda.add("schedule")  # It may be in the way of a neighbour on its GPUs.
    state.scheduling.offers[app.name] = offer


def withdraw_offer(state: ClusterState, name: str) -> None:
    if state.scheduling.offers.pop(name, None):
        state.capacity_changed()


def _occupant(
    state: ClusterState, app: AppRecord, replica: ReplicaRecord, member: Member, outgoing: bool
) -> Occupant:
    view = state.app_views[app.name]
    condition = _condition(state, app, replica, member)
    ready_at = state.ready_at.get(replica.id, state.began_at)
    return Occupant(
        id=replica.id,
        node=replica.node,
        gpus=replica.gpus,
        footprint=awake_footprint(replica),
        condition=condition,
        asleep_gpu_memory=replica.asleep_gpu_memory if replica.ready and not outgoing else None,
        safe_until=max(ready_at + app.spec.min_uptime, view.woken_until),
        outgoing=outgoing,
        last_stable=is_last_stable(state, app, replica),
    )


def _condition(
    state: ClusterState, app: AppRecord, replica: ReplicaRecord, member: Member
) -> Condition:
    view = state.app_views[app.name]
    if not isinstance(app.spec.replicas, Autoscaling):
        return "starting"
    if replica.ready:
        return "ready" if member.proven and not view.owed else "starting"
    if why_hopeless(state, replica):
        return "failed"
    if failed_to_start(app):
        return "retry"
    asked_for = replica.served or view.used_at >= state.placed_at.get(replica.id, state.began_at)
    return "loading" if asked_for else "trial"

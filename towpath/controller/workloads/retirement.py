"""Retires the replicas that an app no longer needs, or that must leave a draining node."""

from towpath.controller.nodes.load import LOAD
from towpath.controller.rollouts.plan import Member, Plan
from towpath.controller.rollouts.revisions import lasting_failure
from towpath.controller.scheduler.outputs import Outlook
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Effects
from towpath.controller.state.lifecycle import Life
from towpath.controller.state.records import AppRecord
from towpath.controller.workloads import replicas
from towpath.controller.workloads.demands import floor_of, why_unmet
from towpath.spec.app import Autoscaling


def retire_surplus(state: ClusterState, app: AppRecord, plan: Plan) -> Effects:
    for member in plan.retire:
        replica, reason = state.replicas[member.id], _why_leaving(state, app, plan, member)
        suits = member.revision in plan.goal.wanted and not (member.lost or member.outdated)
        if suits and member.misplaced and replica.started and not member.ready and plan.start:
            continue  # It only has to move, so it may recover until its replacement has a place.
        is_own_decision = suits and replica.started and state.cluster.shutdown == "no"
        if is_own_decision and replica.state is Life.MOVING:
            yield from replicas.dismiss(app, replica, "moved", reason)
        elif (
            is_own_decision and isinstance(app.spec.replicas, Autoscaling) and not member.misplaced
        ):
            sleep = member.ready and bool(app.run(member.revision).sleep)
            yield from replicas.dismiss(app, replica, "surplus", reason, sleep=sleep)
        else:
            yield from replicas.retire(app, replica, reason)


def _why_leaving(state: ClusterState, app: AppRecord, plan: Plan, member: Member) -> str:
    if member.lost:
        return "its node is lost"
    if state.cluster.shutdown != "no":
        return "the cluster is shutting down"
    if member.revision not in plan.goal.wanted:
        return f"revision {app.current} replaces revision {member.revision}"
    if member.outdated:
        return "its app was restarted"
    if state.nodes[member.node].draining:
        return "its node is draining"
    if state.replicas[member.id].state is Life.MOVING:
        return "it has been replaced by a replica that is better placed"
    if member.misplaced:
        return "its node no longer suits the app"
    return f"revision {member.revision} needs only {plan.goal.wanted[member.revision]}"


def leave_draining_nodes(state: ClusterState, app: AppRecord, plan: Plan) -> Effects:
    """Let replicas leave a draining node before they are replaced, if no replacement is in sight.

    As many go as `max_unavailable` allows, or as the app's `min` does if it is idle. With
    `--force`, all go.
    """
    waiting = [m for m in [*plan.retire, *plan.outgoing] if state.nodes[m.node].draining]
    if not waiting:
        return
    kept = (state.replicas[member.id] for member in plan.keep if not member.ready)
    failing, unmet = any(lasting_failure(state, each) for each in kept), why_unmet(state, app)
    no_room = unmet is not None and unmet.outlook is not Outlook.SOON
    least = plan.goal.count - plan.goal.unavailable
    if not LOAD.of(state, app.name).in_use(state.now):
        least = min(least, floor_of(app, plan.goal))
    available = sum(member.proven for member in plan.keep) + len(plan.outgoing)
    for member in waiting:
        forced = state.nodes[member.node].drain_forced and (unmet or failing)
        if forced or (no_room and available - member.ready >= least):
            reason = "its node is draining, and it has nowhere to go"
            yield from replicas.retire(app, state.replicas[member.id], reason)
            available -= member.ready

"""Retires the replicas that an app no longer needs, or that must leave a draining node."""

from towpath.controller.apps import replicas
from towpath.controller.apps.demands import floor_of
from towpath.controller.apps.revisions import lasting_failure
from towpath.controller.apps.rollout import Goal, Member, Plan
from towpath.controller.scheduler.outputs import Outlook, Unmet
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import AppRecord
from towpath.spec.app import Autoscaling


def retire_surplus(state: ClusterState, app: AppRecord, goal: Goal, plan: Plan) -> None:
    for member in plan.retire:
        replica, reason = state.replicas[member.id], _why_leaving(state, app, goal, member)
        suits = member.revision in goal.wanted and not (member.lost or member.outdated)
        may_recover = suits and member.misplaced and not member.ready and replica.stage == "wanted"
        if may_recover and plan.start:
            continue  # It only has to move, so it stays until its replacement has a place.
        scaled_down = isinstance(app.spec.replicas, Autoscaling) and not member.misplaced
        is_own_decision = suits and (scaled_down or replica.moving)
        if is_own_decision and replica.stage == "wanted" and state.cluster.shutdown == "no":
            sleep = scaled_down and member.ready and bool(app.run(member.revision).sleep)
            replicas.dismiss(
                state, replica, "moved" if replica.moving else "surplus", reason, sleep=sleep
            )
        else:
            replicas.retire(state, replica, app.spec.drain_timeout, reason)


def _why_leaving(state: ClusterState, app: AppRecord, goal: Goal, member: Member) -> str:
    if member.lost:
        return "its node is lost"
    if state.cluster.shutdown != "no":
        return "the cluster is shutting down"
    if member.revision not in goal.wanted:
        return f"revision {app.current} replaces revision {member.revision}"
    if member.outdated:
        return "its app was restarted"
    if state.nodes[member.node].draining:
        return "its node is draining"
    if state.replicas[member.id].moving:
        return "it has been replaced on a node where the app had fewer"
    if member.misplaced:
        return "its node no longer suits the app"
    return f"revision {member.revision} needs only {goal.wanted[member.revision]}"


def leave_draining_nodes(
    state: ClusterState, app: AppRecord, goal: Goal, plan: Plan, unmet: Unmet | None
) -> None:
    """Let replicas leave a draining node before they are replaced, if no replacement is in sight.

    As many go as `max_unavailable` allows, or as the app's `min` does if it is idle. With
    `--force`, all go.
    """
    waiting = [m for m in [*plan.retire, *plan.outgoing] if state.nodes[m.node].draining]
    waiting = [m for m in waiting if m.id in state.replicas and state.replicas[m.id].active]
    if not waiting:
        return
    kept = (state.replicas[member.id] for member in plan.keep if not member.ready)
    failing = any(lasting_failure(state, replica) for replica in kept)
    no_room = unmet is not None and unmet.outlook is not Outlook.SOON
    least = goal.count - goal.unavailable
    if not state.app_views[app.name].in_use(state.now):
        least = min(least, floor_of(app, goal))
    available = sum(member.proven for member in plan.keep) + len(plan.outgoing)
    for member in waiting:
        forced = state.nodes[member.node].drain_forced and (unmet or failing)
        if forced or (no_room and available - member.ready >= least):
            reason = "its node is draining, and it has nowhere to go"
            replicas.retire(state, state.replicas[member.id], app.spec.drain_timeout, reason)
            available -= member.ready

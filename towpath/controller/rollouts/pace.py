"""Describes an app and its replicas to `plan.py`."""

import math
from dataclasses import replace

from towpath.controller.nodes.load import LOAD
from towpath.controller.nodes.reports import HEALTHY_SINCE
from towpath.controller.rollouts.plan import Goal, Member, Plan, plan, share_of
from towpath.controller.rollouts.probation import probation_s
from towpath.controller.scheduler.inventory import node_choice
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AwaitTime, Outcome
from towpath.controller.state.lifecycle import Life
from towpath.controller.state.records import AppRecord

LINGER_S = 5.0
"""How long a draining replica counts toward `max_surge`. Long requests must not stall a rollout."""


def goal_of(state: ClusterState, app: AppRecord) -> Goal:
    count = 0 if state.cluster.shutdown in ("replicas", "done") else app.count
    wanted = {app.current: count}
    if app.held:
        wanted = {app.current: 0}
        if app.stable and app.run(app.stable).command and app.run(app.stable).kind != "job":
            wanted = {app.stable: count, **wanted}
    elif app.in_canary and app.spec.canary and app.stable:
        canaries = wanted[app.current] = math.ceil(count * app.spec.canary / 100)
        if app.run(app.stable).targets is None:
            # The stable revision comes first, so that it gets the room if only one replica fits.
            wanted = {app.stable: count and max(count - canaries, 1), **wanted}
    surge = share_of(app.spec.max_surge, count, round_up=True)
    unavailable = share_of(app.spec.max_unavailable, count, round_up=False)
    unavailable = unavailable if surge else max(unavailable, 1)
    stop_first = app.spec.kind == "worker" and not surge
    return Goal(
        count if any(wanted.values()) else 0, wanted, surge, unavailable, app.stable, stop_first
    )


def nodes_to_prepare_first(state: ClusterState, app: AppRecord) -> set[str]:
    """The nodes of old replicas that `max_unavailable` would stop while `prepare` still runs."""
    if app.held or not app.spec.needs_preparation:
        return set()
    if not ((goal := goal_of(state, app)).unavailable and goal.count):
        return set()
    return {r.node for r in state.replicas_of(app.name) if r.ready and r.revision != app.current}


def _goal_while_preparing(state: ClusterState, app: AppRecord, goal: Goal) -> Goal:
    done = [each.done for each in state.preparations_of(app.name) if each.revision == app.current]
    if not done:
        # No old replica's node can be used. Demanding one more replica prepares another node.
        return replace(goal, unavailable=0, surge=max(goal.surge, 1))
    return goal if all(done) else replace(goal, unavailable=0)


def make_plan(state: ClusterState, app: AppRecord) -> Outcome[Plan]:
    """Its only effects are to wait for the times at which the plan will change."""
    goal, running = goal_of(state, app), LOAD.of(state, app.name).running()
    if nodes_to_prepare_first(state, app):
        goal = _goal_while_preparing(state, app, goal)
    choice, members, lingering = node_choice(app), [], 0
    for replica in state.replicas_of(app.name):
        node = state.nodes[replica.node]
        if not replica.active:
            until = state.stamp(replica).at + LINGER_S
            if goal.stop_first and not node.lost:
                lingering += 1
            elif state.now < until and replica.state is not Life.ASLEEP and not node.lost:
                lingering += 1
                yield AwaitTime(until)
            continue
        proven = replica.ready
        # A worker, which has no port, is ready only after `min_healthy`.
        if proven and app.rolling and replica.revision != app.stable and replica.ports:
            due = HEALTHY_SINCE.of(state, replica.id) + probation_s(state, app)
            if not (proven := state.now >= due):
                yield AwaitTime(due)
        suits = not node.draining and choice.allows(node.name, node.facts.labels)
        member = Member(
            id=replica.id,
            revision=replica.revision,
            ready=replica.ready,
            proven=proven,
            node=replica.node,
            zone=node.facts.zone or "",
            running=running.get(replica.id, 0),
            misplaced=replica.state is Life.MOVING or not suits,
            outdated=replica.since_event < app.restarted_at_event,
            lost=node.lost,
        )
        members.append(member)
    return plan(goal, members, lingering)

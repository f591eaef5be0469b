"""Tells the scheduler which replicas an app lacks, and how urgently."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from towpath.controller.nodes.load import IN_USE_S, LOAD
from towpath.controller.nodes.reports import silent
from towpath.controller.rollouts import preparations
from towpath.controller.rollouts.node_history import failed_nodes, with_failed_nodes_if_needed
from towpath.controller.rollouts.plan import Goal, Member, Plan
from towpath.controller.rollouts.revisions import awaits_trial
from towpath.controller.scheduler.inputs import Demand, Location, Urgency
from towpath.controller.scheduler.inventory import DEMANDS, UNMET, needs_of, node_choice, sleeper
from towpath.controller.scheduler.outputs import Unmet
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AwaitTime, Effects
from towpath.controller.state.lifecycle import Life
from towpath.controller.state.records import AppRecord, RunRecord
from towpath.controller.workloads.scaling import AUTOSCALERS
from towpath.spec.app import Autoscaling


def floor_of(app: AppRecord, goal: Goal) -> int:
    """The fewest replicas that eviction may leave the app. A canary may add one to its `min`."""
    replicas = app.spec.replicas
    least = replicas.min if isinstance(replicas, Autoscaling) else goal.count
    return least and least + sum(goal.wanted.values()) - goal.count


def one_replica(
    state: ClusterState, app: AppRecord, revision: int, staying: Sequence[Member] = ()
) -> Demand:
    run = app.run(revision)
    return Demand(
        app=app.name,
        revision=revision,
        count=1,
        footprint=needs_of(run),
        protocols=tuple(run.protocols),
        nodes=replace(node_choice(app), excluded=frozenset(failed_nodes(state, app, revision))),
        priority=app.spec.priority,
        staying=tuple(Location(member.node, member.zone) for member in staying),
    )


def why_unmet(state: ClusterState, app: AppRecord) -> Unmet | None:
    # Nodes that are being prepared are left out of the demands, so a refusal then says nothing.
    return None if preparations.under_way(state, app.name) else UNMET.of(state, app.name)


def job_without_room(state: ClusterState, app: AppRecord) -> RunRecord | None:
    runs = (run for run in state.runs_of(app.name) if run.is_job and run.waits)
    return next((run for run in runs if run.id not in state.replicas), None)


def run_demand(state: ClusterState, app: AppRecord, run: RunRecord) -> Demand:
    demand = one_replica(state, app, run.revision)
    if run.only_node:
        demand = replace(demand, nodes=replace(demand.nodes, only=frozenset([run.only_node])))
    return with_failed_nodes_if_needed(state, demand)


def declare_demands(state: ClusterState, app: AppRecord, plan: Plan) -> Effects:
    before, demands = DEMANDS.of(state, app.name), []
    job = job_without_room(state, app)
    if not (plan.start or before or job):
        return
    since = before[0].since if before else state.now
    urgencies = [_urgency(state, app, plan, index) for index in range(len(plan.start))]
    for (revision, urgency), count in Counter(zip(plan.start, urgencies, strict=True)).items():
        one = one_replica(state, app, revision, plan.keep)
        demand = _with_sleepers(state, replace(one, count=count, urgency=urgency, since=since))
        demands.append(with_failed_nodes_if_needed(state, demand))
    if job:
        demands.append(replace(run_demand(state, app, job), urgency=Urgency.NEEDED, since=since))
    if (wanted := tuple(preparations.narrow_demands(state, app, demands))) != before:
        yield from (DEMANDS.set(app.name, wanted), UNMET.forget(app.name))
    if wanted and state.now < (idle_at := LOAD.of(state, app.name).used_at + IN_USE_S):
        yield AwaitTime(idle_at)


def _urgency(state: ClusterState, app: AppRecord, plan: Plan, index: int) -> Urgency:
    """The urgency of the replica at this index among those that the plan starts."""
    load, has = LOAD.of(state, app.name), len(plan.keep) + index
    replacing = index < len(plan.outgoing)
    if replacing and all(state.replicas[each.id].state is Life.MOVING for each in plan.outgoing):
        return Urgency.OPTIONAL
    if has < floor_of(app, plan.goal):
        return Urgency.NEEDED
    # If no replica serves, only waiting requests count. Any other was refused, and is over.
    serves = any(member.ready for member in [*plan.keep, *plan.outgoing])
    if not (load.in_use(state.now) if serves else load.awaited(state.now)):
        return Urgency.TRIAL if awaits_trial(state, app) else Urgency.OPTIONAL
    if app.failed_to_start:
        return Urgency.RETRY
    if has == 0 or replacing:
        return Urgency.NEEDED
    # The count lags behind a falling load, and nothing is evicted for a load that has passed.
    if (autoscaler := AUTOSCALERS.of(state, app.name)) and has < autoscaler.need:
        return Urgency.EXTRA
    if app.in_canary and not awaits_trial(state, app) and has < 2:
        return Urgency.EXTRA  # However low the load, each of the two revisions needs a replica.
    return Urgency.TRIAL if awaits_trial(state, app) else Urgency.OPTIONAL


def _with_sleepers(state: ClusterState, demand: Demand) -> Demand:
    if not demand.footprint.can_sleep:
        return demand
    resting = [
        each
        for each in state.replicas_of(demand.app)
        if each.resting and each.revision == demand.revision and not silent(state, each.node)
    ]
    running = LOAD.of(state, demand.app).running()
    return replace(
        demand,
        sleepers=tuple(sleeper(replica) for replica in resting if replica.asleep),
        awaits_sleeper=any(not (replica.asleep or running.get(replica.id)) for replica in resting),
    )

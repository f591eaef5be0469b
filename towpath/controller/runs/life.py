"""The life of a run. Once it has a node, a replica with the same id holds its room there."""

from towpath.controller.nodes.failures import FAILED_RUNS
from towpath.controller.nodes.protocol import is_of_last_release
from towpath.controller.nodes.reports import replica_report
from towpath.controller.rollouts import preparations
from towpath.controller.rollouts.moves import goes_on
from towpath.controller.scheduler import planner
from towpath.controller.scheduler.inputs import Demand
from towpath.controller.scheduler.inventory import (
    ClusterInventory,
    find_open_nodes,
    room_is_vacated,
    room_will_be_vacated,
)
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import (
    ROOM,
    AddEvent,
    Await,
    AwaitTime,
    Drop,
    Effects,
    Outcome,
)
from towpath.controller.state.lifecycle import Life
from towpath.controller.state.records import AppRecord, ReplicaRecord, RunRecord
from towpath.controller.workloads import replicas
from towpath.controller.workloads.demands import run_demand
from towpath.wire.report import Failure
from towpath.wire.runs import Purpose, RunState

KEPT_RUNS = 20
"""For each app and purpose, and as many skipped ticks."""
KEPT_PRE_DEPLOYS = 50


def new_run(
    state: ClusterState, app: AppRecord, revision: int, purpose: Purpose, /, **fields: object
) -> Outcome[RunRecord]:
    prefix = f"{app.name[:44]}-{'pre-deploy' if purpose == 'pre_deploy' else 'run'}"
    run = RunRecord(
        id=state.new_id(prefix, purpose),
        app=app.name,
        revision=revision,
        purpose=purpose,
        created_at=round(state.wall, 3),
    ).but(**fields)
    if run.state == "SKIPPED":
        event = AddEvent("skip run", run.message, app=app.name)
    else:
        why = {"schedule": "it is due", "pre_deploy": "a deployment needs it"}.get(purpose)
        event = AddEvent("create run", f"{run.id}, as {why or f'{run.by} asked'}", app=app.name)
    yield from (run, event)
    return run


def end(state: ClusterState, run: RunRecord, outcome: RunState, ending: Failure) -> Effects:
    yield run.but(
        state=outcome,
        exit_code=ending.exit_code,
        ended_at=round(state.wall, 3),
        message=f"it {ending.cause}",
        failure=None if outcome == "SUCCEEDED" else ending,
    )
    action = f"run {outcome.lower().replace('_', ' ')}"
    yield AddEvent(action, f"{run.id} {ending.cause}", app=run.app, node=run.node)
    if (replica := state.replicas.get(run.id)) and replica.active:
        yield from replicas.stop(state.apps[run.app], replica, "its run has ended")


def advance_runs(state: ClusterState, app: AppRecord) -> Effects:
    """This changes one run at a time, since each may take the room of the next."""
    runs = state.runs_of(app.name)
    for run in runs:
        effects = list(_advance(state, app, run))
        yield from effects
        if any(not isinstance(each, Await | AwaitTime) for each in effects):
            return
    kinds = [(run.purpose, run.state == "SKIPPED") for run in runs]
    for index, run in enumerate(runs):
        is_needed = goes_on(state, run) or run.id in state.replicas
        if kinds[index:].count(kinds[index]) > KEPT_RUNS and not is_needed:
            yield Drop(run)


def _advance(state: ClusterState, app: AppRecord, run: RunRecord) -> Effects:
    replica = state.replicas.get(run.id)
    if run.state != "RUNNING" and not (replica and replica.active):
        return
    if state.cluster.shutdown in ("replicas", "done"):
        yield from end(state, run, "FAILED", Failure(cause="was stopped by a shutdown"))
    elif run.waits and run.purpose == "pre_deploy" and not _is_awaited(app, run):
        yield from end(state, run, "FAILED", Failure(cause="never began, as its deployment ended"))
    elif run.waits and replica is None and _has_newer_job(app, run):
        yield run.but(revision=app.current)  # The new revision may fit where the old one did not.
    elif run.waits:
        yield from _find_a_place(state, app, run, replica)
    elif replica is None or state.nodes[replica.node].facts.agent_id != run.agent_id:
        yield from end(state, run, "LOST", Failure(cause="was on a machine that has gone"))
    else:
        yield from _follow(state, app, run, replica)


def _has_newer_job(app: AppRecord, run: RunRecord) -> bool:
    return run.is_job and app.spec.kind == "job" and not app.move and run.revision != app.current


def _is_awaited(app: AppRecord, run: RunRecord) -> bool:
    return (
        app.move is not None
        and app.move.stage in ("prepare", "prepared")
        and app.move.pre_deploy_run == run.id
    )


def _find_a_place(
    state: ClusterState, app: AppRecord, run: RunRecord, queued: ReplicaRecord | None
) -> Effects:
    name = None if run.is_job or queued else some_node(state, app, run_demand(state, app, run))
    is_prepared = name and preparations.is_prepared(state, app, run.revision, name)
    attempts = [p for p in preparations.under_way(state, app.name) if p.revision == run.revision]
    attempts = [] if is_prepared else attempts
    failures = (preparations.failure_of(state, each, FAILED_RUNS) for each in attempts)
    left_s = run.created_at + (app.spec.job_timeout or 0) - state.wall
    if limited := run.is_job and app.spec.job_timeout:
        yield AwaitTime(state.now + left_s)
    yield Await(ROOM)
    if limited and left_s <= 0:
        yield from end(state, run, "TIMED_OUT", Failure(cause="got no room within job_timeout"))
    elif failure := next(filter(None, failures), None):
        # The exit code is that of `prepare`, and the run's own command has none.
        yield from end(state, run, "FAILED", failure.model_copy(update={"exit_code": None}))
    elif queued:
        node = state.nodes[queued.node]
        if node.lost or node.draining or not room_will_be_vacated(state, queued):
            yield from replicas.stop(app, queued, "its room has gone")
        elif room_is_vacated(state, queued):
            yield from _start(state, run, queued)
    elif name:
        if is_prepared:
            yield from _start(state, run, _without_room(state, run, name))
        elif not attempts and state.cluster.shutdown == "no":
            yield from preparations.begin(state, app, run.revision, name)


def _without_room(state: ClusterState, run: RunRecord, node: str) -> ReplicaRecord:
    return ReplicaRecord(
        id=run.id,
        app=run.app,
        revision=run.revision,
        node=node,
        ip=state.nodes[node].facts.address,
        ports={},
        is_run=True,
        state=Life.QUEUED,
    )


def some_node(state: ClusterState, app: AppRecord, demand: Demand) -> str | None:
    """A node for a command that takes no room: best one that has the app's code and files."""
    zones = find_open_nodes(state, demand.nodes).values()
    nodes = [n for zone in zones for n in zone if not is_of_last_release(state.nodes[n].facts)]
    own = (each for each in state.preparations_of(app.name) if each.revision == demand.revision)
    prepared = {each.node for each in own if each.done}
    used = {each.node for each in state.replicas_of(app.name) if each.ready}
    free = planner.best_free_location(ClusterInventory(state), demand)

    def rank(name: str) -> tuple[bool, bool, bool, str]:
        return name not in prepared, name not in used, free is None or name != free.node, name

    return min(nodes, key=rank, default=None)


def _start(state: ClusterState, run: RunRecord, replica: ReplicaRecord) -> Effects:
    yield replica.become(Life.STARTING)
    yield run.but(node=replica.node, agent_id=state.nodes[replica.node].facts.agent_id)
    yield AddEvent("start run", f"it runs revision {run.revision}", replica)


def _follow(state: ClusterState, app: AppRecord, run: RunRecord, replica: ReplicaRecord) -> Effects:
    report = replica_report(state, replica)
    if state.nodes[replica.node].lost:
        # The replica stays, so that a node that returns can still tell the outcome.
        if run.state == "RUNNING":
            failure = Failure(cause=f"is on node {replica.node}, which is lost")
            yield run.but(
                state="LOST", may_start=False, message=f"it {failure.cause}", failure=failure
            )
            yield AddEvent("run lost", f"{run.id} {failure.cause}", replica)
    elif report is None:
        return
    elif ending := report.outcome:
        outcome: RunState = "TIMED_OUT" if ending.timed_out else "FAILED"
        run = run.but(started_at=report.started_at)
        yield from end(state, run, "SUCCEEDED" if ending.exit_code == 0 else outcome, ending)
        if ending.exit_code == 0 and run.pre_deploy_key:
            yield app.but(pre_deployed=[*app.pre_deployed, run.pre_deploy_key][-KEPT_PRE_DEPLOYS:])
    elif report.unknowable or report.phase == "stopped":
        yield from end(state, run, "LOST", Failure(cause="ended in a way that nobody saw"))
    elif report.started_at and (run.state, run.started_at) != ("RUNNING", report.started_at):
        yield run.but(state="RUNNING", started_at=report.started_at, message="", failure=None)

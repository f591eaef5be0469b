"""Starts runs: a job's when its schedule is due, and any that an admin asks for."""

from dataclasses import replace
from typing import Literal

from towpath.controller.rollouts.moves import goes_on
from towpath.controller.runs.life import end, new_run
from towpath.controller.scheduler.inventory import UNMET, find_open_nodes, node_choice
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AwaitTime, Effects, Outcome
from towpath.controller.state.records import AppRecord, RunRecord
from towpath.controller.state.refusals import Conflict, NotFound
from towpath.controller.workloads.commands import find
from towpath.spec.schedule import next_tick
from towpath.wire.report import Failure
from towpath.wire.runs import Run

MAX_COMMANDS = 20
"""How many may run at once in one app's setting."""
_LOOK_AGAIN_S = 60
"""The wall clock may be set meanwhile."""


def next_run_at(app: AppRecord) -> float | None:
    if app.spec.schedule is None or app.ticked_at is None:
        return None
    return next_tick(app.spec.schedule, app.spec.timezone, app.ticked_at)


def _not_skipped(state: ClusterState, app: str) -> list[RunRecord]:
    return [run for run in state.runs_of(app) if run.is_job and run.state != "SKIPPED"]


def last_job(state: ClusterState, app: str) -> RunRecord | None:
    runs = _not_skipped(state, app)
    return runs[-1] if runs else None


def job_state(state: ClusterState, app: str) -> Literal["FAILED", "RUNNING", "IDLE"]:
    """A failure shows until a later run has succeeded."""
    runs = _not_skipped(state, app)
    ended = [run for run in runs if run.state != "RUNNING"]
    if ended and ended[-1].has_failed:
        return "FAILED"
    return "RUNNING" if len(ended) < len(runs) else "IDLE"


def _why_not_now(state: ClusterState, app: AppRecord) -> str | None:
    if running := [run for run in state.runs_of(app.name) if run.is_job and goes_on(state, run)]:
        return f"its run {running[0].id} goes on"
    is_job = app.run(_revision(app)).kind == "job"
    return None if is_job and (app.stable or not app.held) else "its first deployment is not done"


def _revision(app: AppRecord) -> int:
    """New code runs only once the apps that share it have all taken it."""
    return (app.stable if app.move else None) or app.current


def tick(state: ClusterState, app: AppRecord) -> Effects:
    """However many ticks were missed, they make one run."""
    if app.spec.schedule is None or state.cluster.shutdown != "no":
        return
    if (due := next_run_at(app)) is None:
        yield app.but(ticked_at=state.wall)
    elif state.wall < due:
        yield AwaitTime(state.now + min(due - state.wall, _LOOK_AGAIN_S))
    else:
        yield app.but(ticked_at=state.wall)
        skipped = {"state": "SKIPPED", "message": why} if (why := _why_not_now(state, app)) else {}
        yield from new_run(state, app, _revision(app), "schedule", **skipped)


def start(
    state: ClusterState,
    name: str,
    by: str,
    command: list[str] | None,
    node: str | None,
    *,
    terminal: bool,
) -> Outcome[RunRecord]:
    app = find(state, name)
    if state.cluster.shutdown != "no":
        raise Conflict("The cluster is shut down; `towpath resume` starts it again.")
    if node and node not in state.nodes:
        raise NotFound(f"There is no node {node}; `towpath status` lists the nodes.", "node")
    if node and not find_open_nodes(state, replace(node_choice(app), only=frozenset([node]))):
        raise Conflict(
            f"Node {node} is draining, silent or without the app's labels; pick another."
        )
    if node and app.spec.nodes and node not in app.spec.nodes:
        raise Conflict(f"Node {node} is not among the nodes of {name}; pick one of those.")
    if app.run(_revision(app)).command is None:
        raise Conflict(f"{name} has no command of its own, so nothing can run in its setting.")
    if command:
        if sum(run.state == "RUNNING" for run in state.runs_of(name)) >= MAX_COMMANDS:
            raise Conflict(f"{name} has {MAX_COMMANDS} runs already; `towpath runs` lists them.")
        fields = {"by": by, "command": command, "only_node": node, "terminal": terminal}
        return new_run(state, app, _revision(app), "command", **fields)
    if app.spec.kind != "job":
        raise Conflict(f"{name} is no job; name a command, as in `towpath run {name} -- env`.")
    if why := _why_not_now(state, app):
        raise Conflict(f"{name} cannot run now, as {why}; wait for that.")
    return new_run(state, app, _revision(app), "request", by=by, only_node=node)


def find_run(state: ClusterState, run_id: str) -> RunRecord:
    if run_id not in state.runs:
        raise NotFound(f"There is no run {run_id[:100]!r}; `towpath runs` lists them.")
    return state.runs[run_id]


def cancel(state: ClusterState, run_id: str, by: str) -> Effects:
    run, replica = find_run(state, run_id), state.replicas.get(run_id)
    if run.state == "RUNNING" or (replica and replica.active):
        yield from end(state, run, "FAILED", Failure(cause=f"was cancelled by {by}"))


def shown(state: ClusterState, run: RunRecord, *, to_admin: bool) -> Run:
    fields = {name: getattr(run, name) for name in Run.model_fields}
    if run.waits:
        unmet = UNMET.of(state, run.app) if run.is_job else None
        fields["message"] = f"it waits for room: {unmet.reason}" if unmet else "it waits for a node"
    if to_admin and run.failure and run.failure.error_line:
        fields["message"] += f": {run.failure.error_line}"
    elif to_admin and run.failure and not run.started_at and run.failure.output:
        fields["message"] += f": {run.failure.output}"
    return Run(**fields | {"command": run.command if to_admin else None})

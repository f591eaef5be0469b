"""Has a node unpack the source and run `prepare`, before a revision's first replica there.

The scheduler picks the node as it would for the replica, but nothing is reserved or evicted. Once
the node is prepared, the app demands the replica again.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace

from towpath.controller.nodes.failures import FAILED_RUNS, describe_failure
from towpath.controller.nodes.reports import node_report
from towpath.controller.rollouts.plan import Plan
from towpath.controller.scheduler.inputs import Demand, Location
from towpath.controller.scheduler.inventory import can_be_met, node_choice
from towpath.controller.state.cluster_state import ClusterState, Wait
from towpath.controller.state.effects import AddEvent, Drop, Effects
from towpath.controller.state.records import AppRecord, PreparationRecord
from towpath.wire.report import Failure, PreparationReport

_NAMED_NODES = 5


def under_way(state: ClusterState, app: str) -> list[PreparationRecord]:
    return [each for each in state.preparations_of(app) if not each.done]


def copy_id(app: AppRecord, number: int) -> str | None:
    """Apps that agree in all that `prepare` sees share one copy of their source on a node."""
    revision = app.revision(number)
    run = revision.run
    seen = [run.source, run.prepare, run.cwd, run.env, run.env_file, revision.secrets]
    if any(name in str(run.prepare) for name in ("TOWPATH_APP", "TOWPATH_DATA_DIR")):
        seen.append(app.name)
    return run.source and hashlib.sha256(json.dumps(seen, sort_keys=True).encode()).hexdigest()[:16]


def _find(state: ClusterState, app: str, revision: int, node: str) -> PreparationRecord | None:
    found = (p for p in state.preparations_on(node) if (p.app, p.revision) == (app, revision))
    return next(found, None)


def is_prepared(state: ClusterState, app: AppRecord, revision: int, node: str) -> bool:
    if not app.run(revision).needs_preparation:
        return True
    found = _find(state, app.name, revision, node)
    return found is not None and found.done


def begin(state: ClusterState, app: AppRecord, revision: int, node: str) -> Effects:
    """Order the node to prepare, unless it has been ordered to already."""
    if _find(state, app.name, revision, node):
        return
    reason = f"it has not been prepared for revision {revision}"
    yield AddEvent("start preparing", reason, app=app.name, node=node)
    yield PreparationRecord(
        id=state.new_id(f"{app.name[:44]}-prepare", node),
        app=app.name,
        revision=revision,
        node=node,
        agent_id=state.nodes[node].facts.agent_id,
        since_event=state.last_event,
    )


def cancel(preparations: Iterable[PreparationRecord], reason: str) -> Effects:
    for each in preparations:
        yield Drop(each)
        if not each.done:
            yield AddEvent("stop preparing", reason, app=each.app, node=each.node)


def update_preparations(state: ClusterState, app: AppRecord) -> Effects:
    """Take in what the nodes report, and drop the preparations that are of no more use."""
    for each in state.preparations_of(app.name):
        if reason := _why_useless(state, each):
            yield from cancel([each], reason)
        elif not each.done and _report_of(state, each).done:
            yield each.but(done=True)
            reason = f"it is ready for revision {each.revision}"
            yield AddEvent("finish preparing", reason, app=app.name, node=each.node)


def restore_copies(state: ClusterState, app: AppRecord) -> Effects:
    """A replica cannot start without its copy, which may have been removed since it was placed."""
    for revision, node in sorted(_needed_copies(state, app)):
        yield from begin(state, app, revision, node)


def _needed_copies(state: ClusterState, app: AppRecord) -> set[tuple[int, str]]:
    if not (with_source := {kept.number for kept in app.revisions if kept.run.source}):
        return set()
    replicas = [*state.replicas_of(app.name), *state.run_replicas_of(app.name)]
    return {(r.revision, r.node) for r in replicas if r.started and r.revision in with_source}


def cancel_failing(state: ClusterState, app: AppRecord, plan: Plan) -> Effects:
    """Cancel the failing preparations of an app that has all its replicas. The others go on."""
    failing = [each for each in under_way(state, app.name) if _report_of(state, each).failures]
    needed = _needed_copies(state, app)
    failing = [each for each in failing if (each.revision, each.node) not in needed]
    if plan.complete and not (app.held or any(run.waits for run in state.runs_of(app.name))):
        yield from cancel(failing, "it has failed, and no replica waits for it")


def _why_useless(state: ClusterState, preparation: PreparationRecord) -> str | None:
    app, node = state.apps[preparation.app], state.nodes.get(preparation.node)
    if node is None or node.facts.agent_id != preparation.agent_id:
        return "its node was forgotten or replaced"
    if preparation.done:
        return _why_forgotten(state, app, preparation)
    if (preparation.revision, preparation.node) in _needed_copies(state, app):
        return None
    awaited = [run.revision for run in state.runs_of(app.name) if run.waits]
    if preparation.revision not in (app.current, app.stable, *awaited):
        return f"revision {app.current} replaces revision {preparation.revision}"
    if state.cluster.shutdown != "no":
        return "the cluster is shutting down"
    if app.awaits_apply and not awaited:
        return "its deployment has failed"
    if app.spec.replicas == 0 and not (app.held or awaited):
        return "its app has no replicas"
    if node.lost or node.draining or not node_choice(app).allows(node.name, node.facts.labels):
        return "its node takes no new replica of the app"
    return None


def _why_forgotten(state: ClusterState, app: AppRecord, done: PreparationRecord) -> str | None:
    if not any(revision.number == done.revision for revision in app.revisions):
        return "its revision is no longer kept"
    if (copy := copy_id(app, done.revision)) is None:
        return None
    if (report := node_report(state, done.node)) and copy not in report.copies:
        return "its copy has gone"
    in_use = state.revisions_in_use(app)  # A deleted namesake's replicas may still be leaving.
    kept = {copy_id(app, each.number) for each in app.revisions if each.number in in_use}
    serving = copy_id(app, app.stable or app.current)
    served = (copy_id(app, each.number) for each in reversed(app.revisions) if each.proven)
    kept.add(next((each for each in served if each != serving), None))
    return None if copy in kept else "its revision no longer runs"


def _report_of(state: ClusterState, preparation: PreparationRecord) -> PreparationReport:
    report = node_report(state, preparation.node)
    return (report and report.preparations.get(preparation.id)) or PreparationReport()


def failure_of(state: ClusterState, preparation: PreparationRecord, runs: int) -> Failure | None:
    """The last failure, after `runs` of them. Its cause is worded to follow "the revision"."""
    report = _report_of(state, preparation)
    if report.failure is None or report.failures < runs:
        return None
    who = "prepare" if state.apps[preparation.app].run(preparation.revision).prepare else "it"
    cause = f"cannot be prepared on {preparation.node}, where {who} {report.failure.cause}"
    return report.failure.model_copy(update={"cause": cause})


def worst_failure(state: ClusterState, app: AppRecord, runs: int = FAILED_RUNS) -> Failure | None:
    """A failure to prepare the current revision. By default only one that counts as lasting."""
    current = (each for each in under_way(state, app.name) if each.revision == app.current)
    return next(filter(None, (failure_of(state, each, runs) for each in current)), None)


def narrow_demands(state: ClusterState, app: AppRecord, demands: list[Demand]) -> list[Demand]:
    """Demand one replica less for each node that is being prepared, and prefer prepared nodes."""
    narrowed, spoken_for = [], under_way(state, app.name)
    for demand in demands:
        if not app.run(demand.revision).needs_preparation:
            narrowed.append(demand)
            continue
        own = [each for each in state.preparations_of(app.name) if each.revision == demand.revision]
        waiting = [each for each in spoken_for if each.revision == demand.revision][: demand.count]
        unused = {each.node for each in own if each.done} - {at.node for at in demand.staying}
        allowed = unused if demand.nodes.only is None else unused & demand.nodes.only
        on_unused = replace(demand, nodes=replace(demand.nodes, only=frozenset(allowed)))
        if allowed and can_be_met(state, on_unused):
            # Even an eviction there is quicker than a download elsewhere.
            narrowed.append(replace(on_unused, count=min(demand.count, len(allowed))))
        elif count := demand.count - len(waiting):
            coming = (Location(p.node, state.nodes[p.node].facts.zone or "") for p in waiting)
            demand = replace(demand, count=count, staying=(*demand.staying, *coming))
            narrowed.append(demand.excluding(each.node for each in own if not each.done))
        spoken_for = [each for each in spoken_for if each not in waiting]
    return narrowed


def waiting_for(state: ClusterState, app: AppRecord) -> Wait | None:
    nodes = sorted({each.node for each in under_way(state, app.name)})
    listed = ", ".join(nodes[:_NAMED_NODES]) + (", ..." if nodes[_NAMED_NODES:] else "")
    doing = "prepare runs" if app.spec.prepare else "its source is unpacked"
    return Wait(f"{doing} on {listed}") if nodes else None


def trouble(state: ClusterState, app: AppRecord, *, with_output: bool) -> Wait | None:
    if not (failure := worst_failure(state, app, runs=1)):
        return None
    reason = f"revision {app.current} {describe_failure(failure, with_output=with_output)}"
    return Wait(reason, blocked=worst_failure(state, app) is not None)

"""Has `prepare` run on a node before a revision's first replica there.

The scheduler picks the node as it would for the replica, but nothing is reserved or evicted. Once
the node is prepared, the app demands the replica again.
"""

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


def _find(state: ClusterState, app: str, revision: int, node: str) -> PreparationRecord | None:
    found = (p for p in state.preparations_on(node) if (p.app, p.revision) == (app, revision))
    return next(found, None)


def is_prepared(state: ClusterState, app: AppRecord, revision: int, node: str) -> bool:
    if app.run(revision).prepare is None:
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
        id=state.new_id(f"{app.name[:48]}-prepare", node),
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


def cancel_failing(state: ClusterState, app: AppRecord, plan: Plan) -> Effects:
    """Cancel the failing preparations of an app that has all its replicas. The others go on."""
    failing = [each for each in under_way(state, app.name) if _report_of(state, each).failures]
    if plan.complete:
        yield from cancel(failing, "it has failed, and no replica waits for it")


def _why_useless(state: ClusterState, preparation: PreparationRecord) -> str | None:
    app, node = state.apps[preparation.app], state.nodes.get(preparation.node)
    if node is None or node.facts.agent_id != preparation.agent_id:
        return "its node was forgotten or replaced"
    if preparation.done:
        kept = any(revision.number == preparation.revision for revision in app.revisions)
        return None if kept else "its revision is no longer kept"
    if preparation.revision not in (app.current, app.stable):
        return f"revision {app.current} replaces revision {preparation.revision}"
    if state.cluster.shutdown != "no":
        return "the cluster is shutting down"
    if app.spec.replicas == 0:
        return "its app has no replicas"
    if node.lost or node.draining or not node_choice(app).allows(node.name, node.facts.labels):
        return "its node takes no new replica of the app"
    return None


def _report_of(state: ClusterState, preparation: PreparationRecord) -> PreparationReport:
    report = node_report(state, preparation.node)
    return (report and report.preparations.get(preparation.id)) or PreparationReport()


def failure_of(state: ClusterState, preparation: PreparationRecord, runs: int) -> Failure | None:
    """The last failure, after `runs` of them. Its cause is worded to follow "the revision"."""
    report = _report_of(state, preparation)
    if report.failure is None or report.failures < runs:
        return None
    cause = f"cannot be prepared on {preparation.node}, where prepare {report.failure.cause}"
    return report.failure.model_copy(update={"cause": cause})


def worst_failure(state: ClusterState, app: AppRecord, runs: int = FAILED_RUNS) -> Failure | None:
    """A failure to prepare the current revision. By default only one that counts as lasting."""
    current = (each for each in under_way(state, app.name) if each.revision == app.current)
    return next(filter(None, (failure_of(state, each, runs) for each in current)), None)


def narrow_demands(state: ClusterState, app: AppRecord, demands: list[Demand]) -> list[Demand]:
    """Demand one replica less for each node that is being prepared, and prefer prepared nodes."""
    narrowed, spoken_for = [], under_way(state, app.name)
    for demand in demands:
        if app.run(demand.revision).prepare is None:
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
    return Wait(f"prepare runs on {listed}") if nodes else None


def trouble(state: ClusterState, app: AppRecord, *, with_output: bool) -> Wait | None:
    if not (failure := worst_failure(state, app, runs=1)):
        return None
    reason = f"revision {app.current} {describe_failure(failure, with_output=with_output)}"
    return Wait(reason, blocked=worst_failure(state, app) is not None)

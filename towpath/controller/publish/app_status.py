"""An app's status: its state, and in one sentence what it waits for."""

import re
from collections.abc import Iterable
from typing import Literal

from towpath.config.units import join_address
from towpath.controller.nodes.encryption import can_guard, needs_guard
from towpath.controller.nodes.failures import describe_failure, recent_failure, why_not_ready
from towpath.controller.nodes.load import LOAD, TOTALS, Totals
from towpath.controller.nodes.reports import (
    REPORTS,
    overdue,
    replica_report,
    silent,
)
from towpath.controller.publish.documents import route_prefix
from towpath.controller.publish.gpus import overuse_warnings
from towpath.controller.rollouts import preparations
from towpath.controller.rollouts.comparison import compared_period
from towpath.controller.rollouts.moves import awaited_canary
from towpath.controller.rollouts.node_history import failed_nodes
from towpath.controller.rollouts.probation import error_warnings
from towpath.controller.rollouts.revisions import lasting_failure, why_hopeless
from towpath.controller.runs import jobs
from towpath.controller.serving import certificates
from towpath.controller.serving.endpoint import endpoint_notes
from towpath.controller.serving.features import unsupported
from towpath.controller.serving.routes import serving_meanwhile
from towpath.controller.serving.static_targets import (
    ALL_REFUSE,
    lookup_notes,
    static_addresses,
    unresolved,
)
from towpath.controller.state import lifecycle
from towpath.controller.state.cluster_state import ClusterState, Wait
from towpath.controller.state.lifecycle import Life
from towpath.controller.state.records import AppRecord, ReplicaRecord
from towpath.controller.workloads.drains import PUBLISHED_AT, blocker
from towpath.controller.workloads.other_nodes import RETRYING
from towpath.controller.workloads.progress import PROGRESS
from towpath.wire.report import Phase
from towpath.wire.status import AppState, AppStatus, ReplicaState, ReplicaStatus, RevisionStatus

_STATES: dict[Phase, ReplicaState] = {"unhealthy": "UNHEALTHY", "backoff": "BACKOFF"}


def _replica(
    state: ClusterState, replica: ReplicaRecord, running: int, output: bool
) -> ReplicaStatus:
    report = replica_report(state, replica)
    failure = recent_failure(report)
    shown: ReplicaState = _STATES.get(report.phase, "STARTING") if report else "STARTING"
    message = why_not_ready(report, with_output=output) if report else ""
    if state.nodes[replica.node].lost:
        shown, message = "LOST", "its node is lost" + ("; it still serves" if replica.ready else "")
    elif replica.state in lifecycle.DRAINING:
        node = blocker(state, replica)
        shown, message = "DRAINING", f"node {node} has not let go of it" if node else ""
    elif replica.state in lifecycle.STOPPING:
        shown, message = "STOPPING", ""
    elif replica.asleep:
        shown, message = "SLEEPING", "waits for room to wake" if replica.active else ""
    elif replica.state is Life.FALLING_ASLEEP:
        shown, message = "DRAINING", "is falling asleep"
    elif replica.state is Life.WAKING:
        message = message or "is waking"
    elif replica.ready:
        shown, message = "RUNNING", ""
        if report and report.info_error:
            message = f"its info is ignored: {report.info_error}"
        elif failure:
            message = f"was restarted, as it {describe_failure(failure, with_output=output)}"
    return ReplicaStatus(
        node=replica.node,
        state=shown,
        pid=report.pid if report else None,
        port=replica.ports.get("http") or replica.ports.get("grpc", 0),
        grpc_port=replica.ports.get("grpc"),
        revision=replica.revision,
        restarts=report.restarts if report else 0,
        running=running,
        gpus=replica.gpus,
        exit_code=failure.exit_code if failure else None,
        message=message,
    )


def _lag(state: ClusterState, position: int, slowest: tuple[int, str] | None) -> Wait | None:
    if not state.nodes:
        return Wait("no node has joined; start one with `towpath agent`", True)
    if slowest is None or slowest[0] >= position:
        return None
    node = slowest[1]
    if silent(state, node):
        remedy = f"restart its agent, or stop its proxy and run `towpath forget {node}`"
        return Wait(f"node {node} is silent, and lacks the change; {remedy}", overdue(state, node))
    if error := REPORTS.of(state, node).proxy.error:
        return Wait(f"the proxy on node {node} cannot apply the change: {error}", True)
    return Wait(f"the proxy on node {node} has yet to apply the change")


def stranded(state: ClusterState, replicas: Iterable[ReplicaRecord]) -> Wait | None:
    """Replicas that can be neither started nor stopped, on a node that is not declared lost."""
    for replica in replicas:
        if overdue(state, node := replica.node) and not state.nodes[node].lost:
            remedy = f"restart its agent, or run `towpath forget {node}`"
            return Wait(f"node {node} is silent; {remedy}", True)
    return None


def _trouble(state: ClusterState, wanted: list[ReplicaRecord], output: bool) -> Wait | None:
    """Why the app's replicas are not ready. Of several reasons, this picks the most useful."""
    if (replica := _worst(state, wanted)) is None:
        return None
    if failure := lasting_failure(state, replica):
        return Wait(f"replica {replica.id} {describe_failure(failure, with_output=output)}", True)
    if wait := stranded(state, (each for each in wanted if not each.ready)):
        return wait
    report = replica_report(state, replica)
    if silent(state, replica.node) and not recent_failure(report):
        return Wait(f"node {replica.node} is silent")
    reason = why_not_ready(report, with_output=output) if report else ""
    return Wait(f"replica {replica.id} {reason}") if reason else None


def _worst(state: ClusterState, wanted: list[ReplicaRecord]) -> ReplicaRecord | None:
    """Of the replicas that are not ready, the one that the app's message is about."""

    def badness(replica: ReplicaRecord) -> tuple[bool, ...]:
        report = replica_report(state, replica)
        check = report.failed_check if report else None
        return (
            bool(lasting_failure(state, replica)),
            bool(recent_failure(report)),
            silent(state, replica.node),
            bool(check and check.listening),
            bool(report and why_not_ready(report, with_output=False)),
        )

    return max((replica for replica in wanted if not replica.ready), key=badness, default=None)


def _last_output(state: ClusterState, app: AppRecord, wanted: list[ReplicaRecord]) -> str:
    """The output of the failure that the app's message names, unless the message has it all."""
    failure = app.failed.failure if app.failed else preparations.worst_failure(state, app, runs=1)
    if failure is None and (replica := _worst(state, wanted)):
        failure = recent_failure(replica_report(state, replica))
    return failure.output if failure and failure.output.strip() != failure.error_line else ""


def app_wait(
    state: ClusterState,
    name: str,
    slowest: tuple[int, str] | None = None,
    *,
    with_output: bool = False,
) -> Wait | None:
    lag, replicas = _lag(state, PUBLISHED_AT.of(state, name) or 0, slowest), state.replicas_of(name)
    if name not in state.apps:
        return (stranded(state, replicas) if replicas else lag) or Wait("its replicas are leaving")
    wait = unresolved(state.apps[name]) or PROGRESS.of(state, name).wait or lag
    wanted = [replica for replica in replicas if replica.started]
    if wait and (
        trouble := preparations.trouble(state, state.apps[name], with_output=with_output)
        or _trouble(state, wanted, with_output)
    ):
        return Wait(f"{wait.reason}; {trouble.reason}", wait.blocked or trouble.blocked)
    return wait


def _state(state: ClusterState, app: AppRecord, wanted: list[ReplicaRecord]) -> AppState:
    if unresolved(app):
        return "DEGRADED"
    wait, lacks_room, _ = PROGRESS.of(state, app.name)
    failing = any(why_hopeless(state, replica) for replica in wanted)
    failing |= preparations.worst_failure(state, app) is not None
    ready = sum(replica.ready for replica in wanted)
    if state.cluster.shutdown in ("replicas", "done"):
        return "STOPPED"
    if app.failed_to_start and not wanted:
        return "FAILED"
    if wait is None and app.spec.kind == "job":
        return jobs.job_state(state, app.name)
    if wait is None:
        if app.count == 0 and app.spec.targets is None:
            return "STOPPED" if app.spec.replicas == 0 else "IDLE"
        return "CANARY" if app.in_canary else "RUNNING"
    if (failing and not ready) or wait == ALL_REFUSE:
        return "FAILED"
    if not wanted and app.count and lacks_room:
        return "DEPLOYING" if preparations.under_way(state, app.name) else "PENDING"
    broken = any(replica.state is Life.UNREADY for replica in wanted)
    retrying = RETRYING.of(state, app.name)
    lacking = ready < app.count and (failing or broken or retrying or wait.blocked)
    return "DEGRADED" if lacking and not app.rolling else "DEPLOYING"


def _revisions(
    state: ClusterState, app: AppRecord, replicas: list[ReplicaRecord]
) -> dict[int, RevisionStatus]:
    def role(number: int) -> Literal["stable", "new", "canary", "old"]:
        if number == app.stable:
            return "stable"
        return "old" if number != app.current else "canary" if app.in_canary else "new"

    now, then = TOTALS.of(state, app.name), Totals()
    numbers = {app.current, app.stable or app.current, *(each.revision for each in replicas)}
    if len(numbers) > 1:
        then = period.at_start if (period := compared_period(state, app)) else now
    return {
        number: RevisionStatus(
            role=role(number),
            replicas=sum(each.revision == number and each.ready for each in replicas),
            **dict(now.since(then, number)),
        )
        for number in sorted(numbers)
    }


def _notes(state: ClusterState, app: AppRecord, wanted: list[ReplicaRecord]) -> list[str]:
    notes = unsupported(state, app.spec) + endpoint_notes(state, app) + lookup_notes(app)
    if other := serving_meanwhile(state, app):
        notes.append(f"until this app is ready, app {other} goes on answering at its route")
    for node, failed in sorted(failed_nodes(state, app, app.current).items())[:3]:
        notes.append(f"node {node} is avoided for now, as revision {app.current} {failed.cause}")
    if len(wanted) > 1 and len(nodes := {replica.node for replica in wanted}) == 1:
        notes.append(f"all replicas share node {nodes.pop()}, so the app cannot outlive that node")
    return notes


def _failing_checks(state: ClusterState, app: AppRecord, wanted: list[ReplicaRecord]) -> list[str]:
    """A server that is still loading answers 503 or nothing. Any other error may last."""
    found = set()
    for replica in (each for each in wanted if each.state is Life.STARTING):
        check = report.failed_check if (report := replica_report(state, replica)) else None
        if check and re.fullmatch(r"HTTP (?!503)\d+", check.reason):
            path = (app.run(replica.revision).health or "").partition("?")[0]
            found.add(f"its health check, GET {path}, answers {check.reason}")
    return sorted(found)


def _open_replicas(state: ClusterState, app: AppRecord, replicas: list[ReplicaRecord]) -> list[str]:
    """Warnings about replicas that other machines can reach, though they should not."""
    remedies = {}
    for replica in (each for each in replicas if each.state in (Life.READY, Life.ASLEEP)):
        node, report = state.nodes[replica.node], replica_report(state, replica)
        if replica.guarded and report and report.exposed:
            remedies["listens on all addresses; make it listen on $HOST alone"] = replica
        elif not replica.guarded and can_guard(state, app, node):
            remedy = f"add room, or raise max_unavailable and run `towpath restart {app.name}`"
            remedies[f"has no room for a successor on loopback; {remedy}"] = replica
        elif not replica.guarded and needs_guard(state, app, node) and "grpc" in replica.ports:
            remedies["serves gRPC, which only HAProxy can encrypt; run that on its node"] = replica
    return [
        f"replica {replica.id} is open to its network, as it {remedy}"
        for remedy, replica in remedies.items()
    ]


def app_status(
    state: ClusterState, name: str, slowest: tuple[int, str] | None, *, with_output: bool
) -> AppStatus:
    app, load, totals = state.apps.get(name), LOAD.of(state, name), TOTALS.of(state, name).all
    running = load.running()
    # A replica that is only queued has no process yet. The app's message says what it waits for.
    replicas = [replica for replica in state.replicas_of(name) if replica.state is not Life.QUEUED]
    shown = {r.id: _replica(state, r, running.get(r.id, 0), with_output) for r in replicas}
    wait = app_wait(state, name, slowest, with_output=with_output)
    message, blocked = (wait.reason, wait.blocked) if wait else ("", False)
    if app is None:
        return AppStatus(state="DELETING", replicas=shown, message=message, blocked=blocked)

    wanted = [replica for replica in replicas if replica.started]
    job = jobs.last_job(state, name)
    last_run = job and jobs.shown(state, job, to_admin=with_output)
    if app.failed:
        told = describe_failure(app.failed.failure, with_output=with_output)
        outcome = "gave up its room" if app.failed_to_start else "was rolled back"
        outcome = "was stopped" if app.held else outcome
        message = f"revision {app.failed.number} {outcome}, as it {told}"
    elif last_run and last_run.state != "SUCCEEDED" and last_run.message and not wait:
        message = f"run {last_run.id}: {last_run.message}"
    elif not wait and (canary := awaited_canary(state, app)):
        message = f"revision {app.current} waits for `towpath promote {canary}`"
    elif app.evicted_for and not wait and not wanted:
        message = f"evicted to make room for app {app.evicted_for}"
    elif app.in_canary and not wait:
        message = (
            f"revision {app.current} gets {app.spec.canary:g}% of requests "
            f"until `towpath promote {name} --revision {app.current}` or `towpath rollback {name}`"
        )
    revisions, compared = _revisions(state, app, replicas), compared_period(state, app)
    return AppStatus(
        state=_state(state, app, wanted),
        message=message,
        settled=wait is None,
        blocked=blocked,
        replicas=shown,
        kind=app.spec.kind,
        project=app.project,
        internal=app.spec.internal,
        last_run=last_run,
        next_run_at=jobs.next_run_at(app),
        desired=app.count,
        route=route_prefix(state, app)
        if "http" in app.protocols and not app.spec.internal
        else None,
        hosts=app.spec.hosts,
        revision=app.current,
        failed_revision=app.failed.number if app.failed else None,
        revisions=revisions,
        compared_since=compared.since if compared and len(revisions) > 1 else None,
        models=app.spec.models,
        targets=[join_address(*each) for each in static_addresses(app, app.run(app.current))],
        provider=app.spec.provider and app.spec.provider.url,
        fallback=app.spec.fallback,
        memory=app.spec.memory,
        lacks_room=PROGRESS.of(state, name).lacks_room,
        home=app.homes[0] if app.homes else None,
        running=sum(running.values()),
        waiting=load.waiting,
        requests=totals.requests,
        errors=totals.errors,
        notes=_notes(state, app, wanted),
        warnings=[
            *_failing_checks(state, app, wanted),
            *error_warnings(state, app),
            *overuse_warnings(state, replicas),
            *_open_replicas(state, app, replicas),
            *certificates.warnings(state, app),
        ],
        output=_last_output(state, app, wanted) if with_output else "",
    )

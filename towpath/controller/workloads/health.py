"""Publishes, withdraws or retires replicas by what their nodes report."""

import math
from dataclasses import replace

from towpath.controller.nodes.checks import REPLICAS_ANSWER, answers, has_proxy
from towpath.controller.nodes.failures import why_not_ready
from towpath.controller.nodes.load import LOAD
from towpath.controller.nodes.reports import node_report
from towpath.controller.scheduler.inventory import has_lost_its_gpu
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AddEvent, Await, AwaitTime, Effects, Memory, Outcome
from towpath.controller.state.lifecycle import Life
from towpath.controller.state.records import AppRecord, ReplicaRecord
from towpath.controller.workloads import replicas
from towpath.wire.report import ProxyReport, ReplicaReport
from towpath.wire.targets import ReplicaInfo

_TAKEN = {"app", "revision", "ports", "gpus", "gpu_share", "gpu_memory", "cpus", "memory"}
MOST_PORT_DELAY_S = 300.0

_PORT_BACKOFF = Memory(AppRecord, (-math.inf, 0.0))
"""When a replica was last replaced for a port that its failed run left taken, and the delay."""


def follow_reports(state: ClusterState, app: AppRecord) -> Effects:
    for replica in state.replicas_of(app.name):
        if not replica.started:
            continue
        node = state.nodes[replica.node]
        if replica.ip != node.facts.address:
            # Its agent now checks it at the new address, so its report says nothing of the old one.
            yield from replicas.stop(app, replica, "its node has another address")
        elif node.lost:
            # Perhaps only the agent died, so it serves until it is replaced or unreachable.
            if has_proxy(state, node):
                alive = answers(state, node)
            else:
                alive = REPLICAS_ANSWER.of(state, node.name)
            if replica.ready and not alive:
                yield replica.become(Life.UNREADY)
        elif whole := node_report(state, node.name):
            report = whole.replicas.get(replica.id)
            if whole.gpu_lost and has_lost_its_gpu(state, replica):
                yield from replicas.stop(app, replica, "its GPU is lost")
            elif report is None or report.phase != "healthy":
                yield from _while_down(state, app, replica, report)
            elif replica.guarded and not replica.ready and not _peer_port_is_open(whole.proxy):
                yield Await(node.name)
            elif not replica.ready or app.spec.info or replica.info:
                yield from _publish(state, app, replica, report)


def _peer_port_is_open(proxy: ProxyReport) -> bool:
    return proxy.pid is not None and proxy.tls.peers != "none"


def _may_take_another_port(
    state: ClusterState, app: AppRecord, report: ReplicaReport
) -> Outcome[bool]:
    """After a failed run, the port may be held by what that run left behind, such as a container.

    Its replacement would then do the same, and its agent's backoff begins anew with each replica.
    """
    if not report.failures:
        return True
    last_at, delay_s = _PORT_BACKOFF.of(state, app.name)
    if state.now < last_at + delay_s:
        yield AwaitTime(last_at + delay_s)
        return False
    is_first = state.now > last_at + delay_s + app.spec.start_timeout + MOST_PORT_DELAY_S
    next_delay_s = 1 if is_first else min(2 * delay_s, MOST_PORT_DELAY_S)
    yield _PORT_BACKOFF.set(app.name, (state.now, next_delay_s))
    return True


def _while_down(
    state: ClusterState, app: AppRecord, replica: ReplicaRecord, report: ReplicaReport | None
) -> Effects:
    if (
        report
        and report.phase == "port_taken"
        and (yield from _may_take_another_port(state, app, report))
    ):
        reason = f"another program uses port {report.taken_port}"
        yield from replicas.stop(app, replica.but(taken_port=report.taken_port), reason)
    elif report and report.phase == "stopped":
        failure = report.failure if replica.state is Life.WAKING else None
        reason = f"it {failure.cause}" if failure else "its node has already stopped it"
        yield from replicas.stop(app, replica, reason)
    elif replica.ready:
        reason = "its node no longer runs it"
        if report:
            reason = f"it {why_not_ready(report, with_output=False) or 'is starting again'}"
        yield from (replica.become(Life.UNREADY), AddEvent("withdraw replica", reason, replica))


def _publish(
    state: ClusterState, app: AppRecord, replica: ReplicaRecord, report: ReplicaReport
) -> Effects:
    info = replica.info if app.spec.info else None
    if app.spec.info and report.info:
        info = ReplicaInfo(model_ids=report.info.model_ids, metadata=report.info.metadata)
    if replica.ready:
        yield replica.but(info=info)
        return
    yield replica.become(Life.READY, info=info)
    why = "it passed its health check" if replica.ports else "it has stayed up for min_healthy"
    yield AddEvent("publish replica", why, replica)
    if app.failed_to_start:
        yield app.but(failed=None)
    load = LOAD.of(state, app.name)
    is_new = replica.state is not Life.UNREADY
    if is_new and load.waiting and not any(each.ready for each in state.replicas_of(app.name)):
        yield LOAD.set(app.name, replace(load, owed=load.waiting))


def drain_strays(state: ClusterState, name: str) -> Effects:
    """Drain what a node runs and no record names, such as what was replaced while it was lost."""
    node, report = state.nodes[name], node_report(state, name)
    for id_, stray in report.replicas.items() if report and not node.lost else ():
        if id_ not in state.replicas and stray.phase != "stopped":
            taken = stray.model_dump(include=_TAKEN)
            replica = ReplicaRecord(
                id=id_, node=name, ip=node.facts.address, state=Life.UNREADY, **taken
            )
            reason = "its node runs it, and it is no longer wanted"
            yield from replicas.stop(state.apps.get(stray.app), replica, reason)

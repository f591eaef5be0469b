"""Tracks the replicas that could serve again: those that sleep, and dismissed ones that drain."""

from towpath.controller.nodes.reports import node_report, replica_report
from towpath.controller.rollouts.pace import goal_of
from towpath.controller.scheduler.inventory import has_lost_its_gpu, node_choice, room_is_awaited
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AddEvent, Effects
from towpath.controller.state.lifecycle import Life
from towpath.controller.state.records import AppRecord, ReplicaRecord
from towpath.controller.workloads import replicas
from towpath.controller.workloads.scaling import AUTOSCALERS
from towpath.spec.app import Autoscaling


def update_sleepers(state: ClusterState, app: AppRecord) -> Effects:
    """Confirm that replicas have fallen asleep, and stop those that will never serve again."""
    others = [replica for replica in state.replicas_of(app.name) if not replica.started]
    if not others:
        return
    allowed = _most_replicas(app) - sum(each.active for each in state.replicas_of(app.name))
    for replica in others:
        if replica.dismissed and (reason := _why_node_is_going(state, replica)):
            yield from replicas.stop(app, replica, reason)
            continue
        if replica.state is Life.QUEUED_TO_WAKE:
            reason = _why_not_asleep(state, replica)
        elif replica.resting:
            allowed -= 1
            reason = _why_unwanted(state, app, replica) or _why_not_asleep(state, replica)
            if not reason and allowed < 0:
                reason = "its app has no use for a sleeping replica beside those that it has"
        else:
            continue
        report = replica_report(state, replica)
        if reason:
            yield from replicas.dismiss(app, replica, "surplus", reason)
        elif replica.state is Life.FALLING_ASLEEP and report and report.phase == "sleeping":
            yield replica.become(Life.ASLEEP)


def recall_dismissed(state: ClusterState, app: AppRecord) -> Effects:
    """Call off an eviction that nothing waits for any more, or a scale-down that came too soon."""
    everyone = state.replicas_of(app.name)
    returning = [each for each in everyone if each.dismissed and _may_return(state, app, each)]
    started = [each.revision for each in everyone if each.started] if returning else []
    for replica in returning:
        if replica.dismissed == "evicted" and len(started) < _most_replicas(app):
            reason = "nothing waits for its room any more"
            yield app.but(scaled=max(app.count, len(started) + 1), evicted_for=None)
            yield AUTOSCALERS.forget(app.name)
        elif started.count(replica.revision) < goal_of(state, app).wanted.get(replica.revision, 0):
            reason = "its app needs it again"
        else:
            continue
        yield from (replica.become(Life.READY), AddEvent("recall replica", reason, replica))
        started.append(replica.revision)


def _may_return(state: ClusterState, app: AppRecord, replica: ReplicaRecord) -> bool:
    report = replica_report(state, replica)
    if report is None or report.phase != "healthy":
        return False
    return not (_why_unwanted(state, app, replica) or room_is_awaited(state, replica))


def _most_replicas(app: AppRecord) -> int:
    config = app.spec.replicas
    most = config.max if isinstance(config, Autoscaling) else app.count
    return most + bool(most and app.in_canary)


def _why_node_is_going(state: ClusterState, replica: ReplicaRecord) -> str | None:
    node = state.nodes[replica.node]
    if state.cluster.shutdown != "no":
        return "the cluster is shutting down"
    if node.lost:
        return "its node is lost"
    if has_lost_its_gpu(state, replica):
        return "its GPU is lost"
    return "its node is draining" if node.draining else None


def _why_unwanted(state: ClusterState, app: AppRecord, replica: ReplicaRecord) -> str | None:
    node = state.nodes[replica.node]
    if reason := _why_node_is_going(state, replica):
        return reason
    if replica.revision != app.current and not (app.in_canary and replica.revision == app.stable):
        return f"revision {app.current} replaces revision {replica.revision}"
    if replica.since_event < app.restarted_at_event:
        return "its app was restarted"
    if node.facts.address != replica.ip or not node_choice(app).allows(
        node.name, node.facts.labels
    ):
        return "its node no longer suits it"
    return None


def _why_not_asleep(state: ClusterState, replica: ReplicaRecord) -> str | None:
    """What went wrong, if the node says that a replica is neither asleep nor falling asleep."""
    if replica.dismissed or node_report(state, replica.node) is None:
        return None
    if (report := replica_report(state, replica)) is None:
        return "its node no longer runs it"
    falling_asleep = not replica.asleep and report.phase in ("healthy", "unhealthy")
    if falling_asleep or report.phase == "sleeping":
        return None
    return f"it {report.failure.cause}" if report.failure else "it is not asleep"

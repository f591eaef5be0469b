"""Tracks the replicas that could serve again: those that sleep, and dismissed ones that drain."""

from towpath.controller.apps import replicas
from towpath.controller.apps.inventory import has_lost_its_gpu, node_choice, room_is_awaited
from towpath.controller.apps.lifecycle import Life, become
from towpath.controller.apps.rollout import Goal
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import AppRecord, ReplicaRecord
from towpath.spec.app import Autoscaling


def follow_sleepers(state: ClusterState, app: AppRecord) -> None:
    """Confirm that replicas have fallen asleep, and stop those that will never serve again."""
    all_replicas = state.replicas_of(app.name)
    if all(replica.stage == "wanted" for replica in all_replicas):
        return
    allowed = _most_replicas(app) - sum(each.active for each in all_replicas)
    for replica in all_replicas:
        if replica.dismissed and (reason := _why_node_is_going(state, replica)):
            replicas.stop(state, replica, app.spec.drain_timeout, reason)
            continue
        if replica.stage == "queued" and replica.asleep:
            reason = _why_not_asleep(state, replica)
        elif replica.resting:
            allowed -= 1
            reason = _why_unwanted(state, app, replica) or _why_not_asleep(state, replica)
            if not reason and allowed < 0:
                reason = "its app has no use for a sleeping replica beside those that it has"
        else:
            continue
        if reason:
            replicas.dismiss(state, replica, "surplus", reason, sleep=False)
        elif replica.stage == "sleeping" and not replica.asleep:
            _confirm_sleep(state, replica)


def recall_dismissed(state: ClusterState, app: AppRecord, goal: Goal) -> AppRecord:
    """Call off an eviction that nothing waits for any more, or a scale-down that came too soon."""
    for replica in state.replicas_of(app.name):
        if not (replica.dismissed and _may_return(state, app, replica)):
            continue
        started = [each for each in state.replicas_of(app.name) if each.stage == "wanted"]
        alike = [each for each in started if each.revision == replica.revision]
        if replica.dismissed == "evicted" and len(started) < _most_replicas(app):
            replicas.recall(state, replica, "nothing waits for its room any more")
            state.put(app := app.but(scaled=max(app.count, len(started) + 1), evicted_for=None))
            state.app_views[app.name].autoscaler = None
        elif len(alike) < goal.wanted.get(replica.revision, 0):
            replicas.recall(state, replica, "its app needs it again")
    return app


def _may_return(state: ClusterState, app: AppRecord, replica: ReplicaRecord) -> bool:
    report = state.report_of(replica)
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
    if replica.stage == "draining" or state.node_views[replica.node].report is None:
        return None
    if (report := state.report_of(replica)) is None:
        return "its node no longer runs it"
    falling_asleep = not replica.asleep and report.phase in ("healthy", "unhealthy")
    if falling_asleep or report.phase == "sleeping":
        return None
    return f"it {report.failure.cause}" if report.failure else "it is not asleep"


def _confirm_sleep(state: ClusterState, replica: ReplicaRecord) -> None:
    if (report := state.report_of(replica)) and report.phase == "sleeping":
        state.put(become(replica, Life.ASLEEP))
        state.departures.pop(replica.path, None)
        state.capacity_changed()

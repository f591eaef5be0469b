"""Each node's last report, and what its age says about the node."""

import math
from dataclasses import dataclass

from towpath.controller.nodes.failures import incidents
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AddEvent, Effects, Memory
from towpath.controller.state.records import NodeRecord, ReplicaRecord
from towpath.controller.state.refusals import Conflict
from towpath.wire.report import ProxyReport, ReplicaReport, Report

SILENT_AFTER_REPORTS = 2.5


@dataclass(frozen=True, slots=True)
class LastReport:
    report: Report | None = None
    at: float = -math.inf
    applied: int = -1
    """The position of TARGET_GROUPS that its proxy has; -1 for one from before this leader."""
    saved: int = -1
    busy: frozenset[str] = frozenset()
    known: frozenset[str] = frozenset()

    @property
    def proxy(self) -> ProxyReport:
        return self.report.proxy if self.report else ProxyReport(idle=False)


REPORTS = Memory(NodeRecord, LastReport())
FOREIGN_USE = Memory[dict[str, int]](NodeRecord, {})
"""By device, the GPU memory that other programs use."""
HEALTHY_SINCE = Memory(ReplicaRecord, math.inf)
"""When the replica's present run last began to pass its checks."""
LISTENING_SINCE = Memory(None, -math.inf)
"""When this controller's own pause or network fault ended. No silence counts from before."""
LAST_FIRST_REPORT = Memory(None, -math.inf)
"""When this leader last heard a node for the first time."""


def node_report(state: ClusterState, node: str) -> Report | None:
    return REPORTS.of(state, node).report


def replica_report(state: ClusterState, replica: ReplicaRecord) -> ReplicaReport | None:
    report = REPORTS.of(state, replica.node).report
    return report.replicas.get(replica.id) if report else None


def listening_since(state: ClusterState) -> float:
    return max(LISTENING_SINCE.of(state), state.began.at)


def silence(state: ClusterState, node: str) -> float:
    """A new leader takes a while to accept a large cluster's connections. So a node that it has
    never heard is not to blame for as long as others are still arriving."""
    last = REPORTS.of(state, node)
    heard_at = last.at if last.report else LAST_FIRST_REPORT.of(state)
    return state.now - max(heard_at, listening_since(state))


def is_recent(state: ClusterState, time: float) -> bool:
    return state.now - time <= SILENT_AFTER_REPORTS * state.settings.report_interval


def heard(state: ClusterState, node: str) -> bool:
    """Whether the node's last report is recent, even if this controller was itself paused."""
    return is_recent(state, REPORTS.of(state, node).at) and not state.nodes[node].lost


def silent(state: ClusterState, node: str) -> bool:
    """Whether the node has missed two reports."""
    if state.nodes[node].lost:
        return True
    return not (heard(state, node) or is_recent(state, listening_since(state)))


def overdue(state: ClusterState, node: str) -> bool:
    """Whether the node has been silent for `node_timeout`, even if not yet declared lost."""
    return state.nodes[node].lost or silence(state, node) >= state.settings.node_timeout


def check_cluster(state: ClusterState, name: str, cluster: str | None) -> None:
    if cluster not in (None, state.cluster.id):
        raise Conflict(
            f"This controller leads cluster {state.cluster.id}, and node {name} belongs to "
            f"{cluster}; restore that cluster's backup here, or restart the agent with "
            f"--cluster {state.cluster.id} to move it and stop its replicas.",
        )


def needs_admission(state: ClusterState, name: str, report: Report) -> bool:
    """Whether the node's record must change before its report can be taken in."""
    check_cluster(state, name, report.cluster)
    node = state.nodes.get(name)
    differs = node is None or node.lost or node.facts != report.facts
    return differs and not is_outdated(state, name, report)


def is_outdated(state: ClusterState, name: str, report: Report) -> bool:
    last = node_report(state, name)
    return last is not None and last.session == report.session and last.sequence >= report.sequence


def take_report(
    state: ClusterState, name: str, report: Report, applied: int, saved: int
) -> Effects:
    last, proxy = node_report(state, name), report.proxy
    busy, known = frozenset(proxy.busy), frozenset(proxy.known)
    yield REPORTS.set(name, LastReport(report, state.now, applied, saved, busy, known))
    if last is None:
        yield LAST_FIRST_REPORT.set("", state.now)
    foreign = {gpu: use.foreign for gpu, use in report.gpu_use.items() if use.foreign}
    if foreign != FOREIGN_USE.of(state, name):
        yield FOREIGN_USE.set(name, foreign)
    if last and last.replicas == report.replicas:
        return
    for replica in state.replicas_on(name):
        old, new = last.replicas.get(replica.id) if last else None, report.replicas.get(replica.id)
        if new is None or new == old:
            continue
        was_healthy = old and old.phase == "healthy" and old.restarts == new.restarts
        if new.phase == "healthy" and not was_healthy:
            yield HEALTHY_SINCE.set(replica.id, state.now)
        if last:  # A new leader would repeat old events.
            yield from (AddEvent(action, reason, replica) for action, reason in incidents(old, new))

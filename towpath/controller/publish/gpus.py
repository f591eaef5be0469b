"""The status of GPUs: who is on each device, and what they declared against what they use."""

from collections.abc import Iterable, Iterator

from towpath.config.units import format_size
from towpath.controller.nodes.reports import (
    node_report,
)
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.lifecycle import Life
from towpath.controller.state.records import NodeRecord, ReplicaRecord
from towpath.wire.gpus import STEP, Gpu, GpuReplica, GpuStatus, GpuUse


def devices(state: ClusterState, node: NodeRecord) -> dict[str, GpuStatus]:
    on_device: dict[str, dict[str, GpuReplica]] = {gpu: {} for gpu in node.facts.gpus}
    for replica in state.replicas_on(node.name):
        for gpu in replica.gpus:
            if gpu in on_device and replica.state is not Life.QUEUED:
                on_device[gpu][replica.id] = _on(state, replica, gpu)
    shown = {}
    for gpu, replicas in on_device.items():
        use = _use(state, node.name, gpu)
        shown[gpu] = GpuStatus(
            **dict(node.facts.gpu_devices.get(gpu, Gpu())),
            used=use.used if use else None,
            foreign=use.foreign if use else None,
            replicas=dict(sorted(replicas.items())),
        )
    return shown


def overuse_warnings(state: ClusterState, replicas: Iterable[ReplicaRecord]) -> Iterator[str]:
    for replica in replicas:
        for gpu in replica.gpus:
            on = _on(state, replica, gpu)
            if on.declared is None or (on.measured or 0) <= on.declared + STEP:
                continue
            field = "gpu_memory" if replica.gpu_memory else "gpus"
            yield (
                f"replica {replica.id} uses {format_size(on.measured or 0)} on GPU {gpu} of node "
                f"{replica.node}, more than the {format_size(on.declared)} that it declared; "
                f"raise {'sleep.gpu_memory' if on.asleep else field}, or limit the server"
            )


def _use(state: ClusterState, node: str, gpu: str) -> GpuUse | None:
    report = node_report(state, node)
    return report.gpu_use.get(gpu) if report and not state.nodes[node].lost else None


def _on(state: ClusterState, replica: ReplicaRecord, gpu: str) -> GpuReplica:
    memory = state.nodes[replica.node].facts.gpu_devices.get(gpu, Gpu()).memory
    declared: int | None = replica.booked_gpu_memory
    if not (replica.gpu_memory or replica.asleep):
        declared = int(replica.gpu_share * memory) if memory else None
    use = _use(state, replica.node, gpu)
    return GpuReplica(
        app=replica.app,
        asleep=replica.asleep,
        declared=declared,
        measured=use.replicas.get(replica.id) if use else None,
    )

"""The rows of the GPU table in `status`."""

from collections.abc import Iterator

from towpath.config.units import format_size
from towpath.wire.gpus import GpuReplica
from towpath.wire.status import Status


def gpu_rows(state: Status) -> Iterator[dict[str, object]]:
    """One row for each replica on each device, and one for a device that has none."""
    for name, node in sorted(state.nodes.items()):
        for gpu, device in node.devices.items():
            first = {
                "NODE": name,
                "GPU": gpu,
                "NAME": device.name,
                "MEMORY": _size(device.memory),
                "USED": _size(device.used),
                "BY OTHERS": _size(device.foreign),
            }
            replicas = [_replica(*each) for each in device.replicas.items()]
            for number, replica in enumerate(replicas or [_replica("", GpuReplica(app=""))]):
                yield (first if number == 0 else {"NODE": name, "GPU": gpu}) | replica


def _replica(name: str, replica: GpuReplica) -> dict[str, object]:
    return {
        "REPLICA": f"{name} (asleep)" if replica.asleep else name,
        "DECLARED": _size(replica.declared),
        "MEASURED": _size(replica.measured),
    }


def _size(size: int | None) -> str | None:
    return None if size is None else format_size(size)

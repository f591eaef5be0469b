"""What the driver says of each device, and which devices the node offers as a result."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from towpath.wire.gpus import Gpu


@dataclass(frozen=True)
class Reading:
    """One device or MIG instance at one moment. Sizes are in bytes, and None where unknown."""

    id: str
    """Its index, or the UUID of a MIG instance, which has no index."""
    uuid: str
    name: str | None = None
    total: int | None = None
    """Its memory, less what the driver keeps for itself."""
    used: int | None = None
    unified: bool = False
    processes: Mapping[int, int] = field(default_factory=dict)
    """Use by pid. In a container these may be the pids of the host, or be missing."""
    parent: str | None = None
    """For a MIG instance, the index of the device that it is part of."""
    fault: str | None = None
    """The driver's error, if it counts this device but cannot reach it. Only `id` is then known."""


def find(readings: list[Reading], name: str) -> Reading | None:
    """The device that CUDA would take `name` for: an index, a UUID or the start of one."""
    by_uuid = name.startswith(("GPU-", "MIG-"))
    return next(
        (r for r in readings if r.id == name or (by_uuid and r.uuid.startswith(name))), None
    )


def visible_ids(readings: list[Reading], visible: str | None) -> list[str]:
    """The installed devices, less those that the agent's own CUDA_VISIBLE_DEVICES leaves out."""
    if visible is None or not readings:
        return [reading.id for reading in readings]
    chosen = []
    for name in map(str.strip, visible.split(",")):
        if instances := [reading.id for reading in readings if reading.parent == name]:
            chosen += instances
        # nvidia-smi lists no MIG instances, and a lost device tells no UUID.
        elif find(readings, name) or name.startswith("MIG-") or any(r.fault for r in readings):
            chosen.append(name)
        else:
            break  # CUDA also ignores everything after an invalid entry.
    return chosen


def describe(reading: Reading | None, size: int | None) -> Gpu:
    """The device as the node offers it. A `size` from --gpus overrides the driver's figure."""
    if reading is None:
        return Gpu(memory=size)
    return Gpu(name=reading.name, memory=size or reading.total, unified=reading.unified)

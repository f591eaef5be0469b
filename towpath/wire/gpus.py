"""What a node reports about its GPUs, and what status shows of them. All sizes are in bytes."""

from towpath.wire.base import Wire

STEP = 64 * 2**20
"""Measured sizes jitter, so a difference below this one is ignored."""
SLEEPERS_SHARE = 0.1
"""The part of a device that is not booked for a replica with whole GPUs and `sleep`, so that other
replicas can sleep there. The replica is told the rest in TOWPATH_GPU_SHARE."""


class Gpu(Wire):
    """One device, or one MIG instance."""

    name: str | None = None
    memory: int | None = None
    """What replicas may use in all. A device of unknown size takes no app with `gpu_memory`."""
    unified: bool = False
    """The device has no memory of its own, and uses the machine's."""


class GpuUse(Wire):
    """What the driver last showed to be in use on one device."""

    used: int = 0
    foreign: int = 0
    """The part that programs other than replicas use, and that placement must leave alone."""
    replicas: dict[str, int] = {}
    """By replica id, for those whose processes the driver names."""


class GpuReplica(Wire):
    app: str
    asleep: bool = False
    declared: int | None = None
    """Its `gpu_memory`, what it keeps while asleep, or its share of a device of known size."""
    measured: int | None = None


class GpuStatus(Gpu):
    """One device in status. A figure that the driver does not give is None."""

    used: int | None = None
    foreign: int | None = None
    replicas: dict[str, GpuReplica] = {}

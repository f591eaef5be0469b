"""What a node reports about its GPUs. All sizes are in bytes."""

from towpath.wire.base import Wire

STEP = 64 * 2**20
"""Measured sizes jitter, so a difference below this one is ignored."""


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

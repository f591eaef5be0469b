"""How much of each of its devices the controller has booked for a replica."""

import math

from towpath.spec.run import RunSpec
from towpath.wire.gpus import SLEEPERS_SHARE, STEP

MAX_TOLD_SHARE = 0.95
"""A server's CUDA context takes some memory first. Many releases of vLLM then refuse to start if
they are told to use more than is left."""


def _booked_part(run: RunSpec) -> float:
    return 1 - SLEEPERS_SHARE if run.sleep and run.gpu_share == 1 else run.gpu_share


def booked_memory(run: RunSpec, offered: int) -> int:
    """The bytes booked on a device of which the node offers `offered`."""
    return run.gpu_memory or int(_booked_part(run) * offered) // STEP * STEP


def told_share(run: RunSpec, sizes: list[tuple[int | None, int | None]]) -> float:
    """The value of TOWPATH_GPU_SHARE. `sizes` has the offered and the total size of each device.

    Servers take one fraction for all their devices, so the smallest one counts.
    """
    parts = [
        (run.gpu_memory or _booked_part(run) * offered) / total
        for offered, total in sizes
        if offered and total
    ]
    share = min(parts, default=_booked_part(run) or 1)
    return math.floor(round(min(share, MAX_TOLD_SHARE) * 10_000, 6)) / 10_000

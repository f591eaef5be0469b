"""What this machine offers to replicas: GPUs, CPUs and memory."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import structlog

from towpath.config.settings import AgentSettings

NVIDIA_SMI_TIMEOUT_S = 20

log = structlog.get_logger(__name__)


@dataclass(frozen=True)
class Resources:
    gpus: list[str]
    cpus: float
    memory: int


def discover(settings: AgentSettings) -> Resources:
    """A setting wins over what is found. This blocks for as long as nvidia-smi takes."""
    gpus = _visible_gpus() if settings.gpus is None else settings.gpus
    groups = list(_control_groups())
    return Resources(
        gpus=[gpu for gpu in dict.fromkeys(gpus) if gpu != "none"],
        cpus=usable_cpus(groups) if settings.cpus is None else settings.cpus,
        memory=usable_memory(groups) if settings.memory is None else int(settings.memory),
    )


def _visible_gpus() -> list[str]:
    """The installed GPUs, less those that the agent's own CUDA_VISIBLE_DEVICES leaves out."""
    installed = _installed_gpus()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None or not installed:
        return list(installed)
    chosen = []
    for name in map(str.strip, visible.split(",")):
        by_uuid = name.startswith("GPU-") and any(u.startswith(name) for u in installed.values())
        if not (name in installed or by_uuid or name.startswith("MIG-")):
            break  # CUDA, too, ignores all that follows an invalid entry.
        chosen.append(name)
    return chosen


def _installed_gpus() -> dict[str, str]:
    """UUIDs by index."""
    try:
        listing = subprocess.run(
            ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=NVIDIA_SMI_TIMEOUT_S,
            check=True,
        ).stdout
    except FileNotFoundError:
        return {}
    except (OSError, subprocess.SubprocessError) as error:
        log.warning(
            "no GPU is offered, because nvidia-smi failed",
            reason=str(error),
            remedy="repair the driver, or name the devices with --gpus",
        )
        return {}
    rows = (line.partition(",") for line in listing.splitlines())
    return {index: uuid.strip() for index, _, uuid in rows if index.isdigit()}


def _control_groups() -> Iterator[Path]:
    """This process's cgroup (version 2) and those above it, each of which may set a limit."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
                yield from (Path("/sys/fs/cgroup") / group for group in (own, *own.parents))


def _limits(groups: list[Path], name: str) -> Iterator[list[int]]:
    for group in groups:
        with suppress(OSError, ValueError):  # The file is missing, or says "max".
            yield [int(word) for word in (group / name).read_text().split()]


def usable_cpus(groups: list[Path]) -> float:
    quotas = [quota / period for quota, period in _limits(groups, "cpu.max")]
    return min([float(len(os.sched_getaffinity(0))), *quotas])


def usable_memory(groups: list[Path]) -> int:
    return min([psutil.virtual_memory().total, *(n for (n,) in _limits(groups, "memory.max"))])

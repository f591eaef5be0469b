"""What this machine offers to replicas besides GPUs: CPUs and memory."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from towpath.config.settings import AgentSettings


@dataclass(frozen=True)
class Resources:
    cpus: float
    memory: int


def discover(settings: AgentSettings) -> Resources:
    """Measure the machine, unless --cpus or --memory gives the figure."""
    groups = list(_control_groups())
    return Resources(
        cpus=usable_cpus(groups) if settings.cpus is None else settings.cpus,
        memory=usable_memory(groups) if settings.memory is None else int(settings.memory),
    )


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

"""A listing of this machine's processes, with the attributes that tie one to a replica."""

import asyncio
import os
import re
import resource
from contextlib import suppress
from dataclasses import dataclass

import psutil
from psutil import RLIMIT_LOCKS  # Linux has not enforced it since 2.4.25.

from towpath.system.process import ProcessId, read_proc, read_stat

MARKER = "TOWPATH_RUN"
_MARKER_ENTRY = re.compile(f"\0{MARKER}=([^\0]*)".encode())
_KERNEL_THREAD = 0x200000
"""PF_KTHREAD among a process's flags. A large machine has thousands of these."""


@dataclass(frozen=True)
class ProcessEntry:
    process: ProcessId
    parent: int
    session: int
    marker: str | None
    """The value of the environment variable `MARKER`."""
    limit_marker: int | None
    """The soft `RLIMIT_LOCKS`, in which a replica's processes carry their marker as a number."""


def _environment_of(pid: int) -> bytes:
    try:
        return read_proc(pid, "environ")
    except OSError:
        return b""


def variables_of(pid: int) -> dict[str, str]:
    """The environment that a process started with; empty if it is gone or not ours to read."""
    entries = filter(None, os.fsdecode(_environment_of(pid)).split("\0"))
    return dict(entry.partition("=")[::2] for entry in entries)


def _marker_of(pid: int) -> str | None:
    """The value of `MARKER`. This runs for every process, so it decodes no other variable."""
    found = _MARKER_ENTRY.search(b"\0" + _environment_of(pid))
    return os.fsdecode(found[1]) if found else None


def set_limit_marker(pid: int, value: int) -> None:
    with suppress(OSError, ValueError):  # The process can still be found by its other attributes.
        _, hard = resource.prlimit(pid, RLIMIT_LOCKS)
        resource.prlimit(pid, RLIMIT_LOCKS, (value, hard))


def _limit_marker_of(pid: int) -> int | None:
    try:
        return resource.prlimit(pid, RLIMIT_LOCKS)[0]
    except OSError:
        return None


def _pids() -> set[int]:
    return set(psutil.pids())


def list_processes() -> list[ProcessEntry]:
    """Every process but the agent's own and the kernel's.

    /proc is read twice, so as not to miss the child of a process that forks and exits meanwhile.
    """
    entries, seen = [], {os.getpid()}
    for _ in range(2):
        for pid in sorted(_pids() - seen):
            seen.add(pid)
            with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                if (fields := read_stat(pid)) and not int(fields[6]) & _KERNEL_THREAD:
                    process = ProcessId.from_stat(pid, fields)
                    markers = _marker_of(pid), _limit_marker_of(pid)
                    entries.append(ProcessEntry(process, int(fields[1]), int(fields[3]), *markers))
    return entries


class ProcessLister:
    """Shares listings between callers, so that stopping N replicas does not read /proc N times."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._begun = self._finished = 0
        self._entries: list[ProcessEntry] = []

    async def snapshot(self) -> list[ProcessEntry]:
        """Return a listing that began after this call."""
        asked = self._begun
        async with self._lock:
            if self._finished <= asked:
                self._begun += 1
                self._entries = await asyncio.to_thread(list_processes)
                self._finished = self._begun
            return self._entries

"""A listing of this machine's processes, with the attributes that tie one to a replica."""

import asyncio
import os
import resource
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from psutil import RLIMIT_LOCKS  # Linux has not enforced it since 2.4.25.

from towpath.system.process import ProcessId

MARKER = "TOWPATH_RUN"


@dataclass(frozen=True)
class ProcessEntry:
    process: ProcessId
    parent: int
    session: int
    marker: str | None
    """The value of the environment variable `MARKER`."""
    limit_marker: int | None
    """The soft `RLIMIT_LOCKS`, in which a replica's processes carry their marker as a number."""


def variables_of(pid: int) -> dict[str, str]:
    """The environment that a process started with; empty if it is gone or not ours to read."""
    try:
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    except OSError:
        return {}
    return dict(entry.partition("=")[::2] for entry in entries)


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
    return {int(path.name) for path in Path("/proc").iterdir() if path.name.isdigit()}


def list_processes() -> list[ProcessEntry]:
    """Every process but the agent's own.

    /proc is read twice, so as not to miss the child of a process that forks and exits meanwhile.
    """
    entries, seen = [], {os.getpid()}
    for _ in range(2):
        for pid in sorted(_pids() - seen):
            seen.add(pid)
            with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                if process := ProcessId.of(pid):
                    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                    markers = variables_of(pid).get(MARKER), _limit_marker_of(pid)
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

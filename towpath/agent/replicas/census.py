"""A listing of this machine's processes, with the signs that tie one to a replica."""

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
class Entry:
    process: ProcessId
    parent: int
    session: int
    marker: str | None
    brand: int | None


def variables_of(pid: int) -> dict[str, str]:
    """The environment that a process started with; empty if it is gone or not ours to read."""
    try:
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    except OSError:
        return {}
    return dict(entry.partition("=")[::2] for entry in entries)


def set_brand(pid: int, brand: int) -> None:
    with suppress(OSError, ValueError):  # The other signs remain.
        _, hard = resource.prlimit(pid, RLIMIT_LOCKS)
        resource.prlimit(pid, RLIMIT_LOCKS, (brand, hard))


def _brand_of(pid: int) -> int | None:
    try:
        return resource.prlimit(pid, RLIMIT_LOCKS)[0]
    except OSError:
        return None


def _pids() -> set[int]:
    return {int(path.name) for path in Path("/proc").iterdir() if path.name.isdigit()}


def list_processes() -> list[Entry]:
    """All but this one. It lists twice, for a child whose parent forked and left in between."""
    entries, seen = [], {os.getpid()}
    for _ in range(2):
        for pid in sorted(_pids() - seen):
            seen.add(pid)
            with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                if process := ProcessId.of(pid):
                    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                    signs = variables_of(pid).get(MARKER), _brand_of(pid)
                    entries.append(Entry(process, int(fields[1]), int(fields[3]), *signs))
    return entries


class Census:
    """Lets replicas that stop together share listings, or the cost would grow as their square."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._begun = self._finished = 0
        self._entries: list[Entry] = []

    async def take(self) -> list[Entry]:
        """A listing that began after this call."""
        asked = self._begun
        async with self._turn:
            if self._finished <= asked:
                self._begun += 1
                self._entries = await asyncio.to_thread(list_processes)
                self._finished = self._begun
            return self._entries

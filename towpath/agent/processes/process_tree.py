"""Finds and ends all the processes of one replica, including those that have detached.

A process that turns itself into a daemon changes its session and its parent, so any one of four
things ties a process to the replica: its session, its parent, a marker in its environment, or the
same marker as the value of an unused resource limit. The limit survives `env -i` and a rewritten
process title.
"""

import asyncio
import hashlib
import secrets
import signal
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from towpath.agent.processes.process_list import ProcessEntry, ProcessLister, set_limit_marker
from towpath.system.process import ProcessId


@dataclass(frozen=True)
class ProcessTree:
    name: str
    """Fifteen hex digits, the same for every run of a replica."""

    @classmethod
    def named_after(cls, saved_file: Path) -> "ProcessTree":
        return cls(hashlib.sha256(bytes(saved_file.resolve())).hexdigest()[:15])

    def new_marker(self) -> str:
        return f"{self.name}-{secrets.token_hex(4)}"

    def mark(self, pid: int) -> None:
        set_limit_marker(pid, int(self.name, 16))

    def _marks(self, entry: ProcessEntry) -> bool:
        return entry.limit_marker == int(self.name, 16) or (entry.marker or "").startswith(
            self.name
        )

    def members(
        self, entries: list[ProcessEntry], leader: ProcessId | None = None
    ) -> set[ProcessId]:
        """The replica's processes among `entries`. `leader` is the first process of its run.

        Pass `leader` only if it was alive a moment ago: its pid, which is also the id of its
        session, may later be given to another program.
        """
        session = leader.pid if leader and ProcessId.of(leader.pid) in (leader, None) else None
        children: dict[int, list[ProcessEntry]] = defaultdict(list)
        for entry in entries:
            children[entry.parent].append(entry)
        found = [entry for entry in entries if entry.session == session or self._marks(entry)]
        for entry in found:  # The list grows during the loop, which so reaches all descendants.
            found += children.pop(entry.process.pid, [])
        return {entry.process for entry in found}

    def unsaved_leader(
        self, entries: list[ProcessEntry], saved_marker: str | None
    ) -> ProcessEntry | None:
        """The first process of a run whose agent died before it could save the pid."""
        leaders = (
            entry
            for entry in entries
            if self._marks(entry)
            and entry.session == entry.process.pid
            and entry.marker not in (None, saved_marker)
        )
        return min(leaders, key=lambda entry: _start_order(entry.process), default=None)

    async def end(
        self,
        lister: ProcessLister,
        leader: ProcessId | None,
        grace_s: float,
        *,
        terminate: bool = True,
    ) -> None:
        """Send SIGTERM if `terminate`, and SIGKILL after `grace_s`. Return once all have exited."""
        # A stopped process acts on SIGTERM only once it continues.
        first_signals = (signal.SIGTERM, signal.SIGCONT) if terminate else ()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + grace_s
        known: set[ProcessId] = set()
        while True:
            # Remember earlier finds, because an orphan can no longer be found by its parent.
            known = {process for process in known if process.alive}
            known |= self.members(await lister.snapshot(), leader)
            if not known:
                return
            if (left_s := deadline - loop.time()) > 0:
                await _signal(known, first_signals, left_s)
            else:
                await _signal(known, (signal.SIGKILL,), 1)


def _start_order(process: ProcessId) -> tuple[int, int]:
    return process.start_ticks, process.pid


async def _signal(
    processes: Collection[ProcessId], numbers: Collection[signal.Signals], wait_s: float
) -> None:
    for process in sorted(processes, key=_start_order):  # Parents first.
        with suppress(PermissionError):  # The process runs as another user now.
            for number in numbers:
                process.send(number)
    with suppress(TimeoutError):
        async with asyncio.timeout(wait_s):
            for process in processes:
                await process.exited()

"""All the processes of one replica, wherever they have gone.

A process belongs if it shows any of four signs, since a daemon can shed most of them: its session,
its parent, a marker in its environment, or the same marker as the value of an unused resource
limit. The last outlasts `env -i` and a rewritten process title.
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

from towpath.agent.replicas.census import Census, Entry, set_brand
from towpath.system.process import ProcessId


@dataclass(frozen=True)
class Family:
    name: str
    """Fifteen hex digits, the same for every run of a replica."""

    @classmethod
    def named_after(cls, record: Path) -> "Family":
        return cls(hashlib.sha256(bytes(record.resolve())).hexdigest()[:15])

    def new_marker(self) -> str:
        return f"{self.name}-{secrets.token_hex(4)}"

    def brand(self, pid: int) -> None:
        set_brand(pid, int(self.name, 16))

    def _marks(self, entry: Entry) -> bool:
        return entry.brand == int(self.name, 16) or (entry.marker or "").startswith(self.name)

    def members(self, entries: list[Entry], leader: ProcessId | None = None) -> set[ProcessId]:
        """Give `leader` only if it was alive a moment ago; later its pid may name any session."""
        session = leader.pid if leader and ProcessId.of(leader.pid) in (leader, None) else None
        children: dict[int, list[Entry]] = defaultdict(list)
        for entry in entries:
            children[entry.parent].append(entry)
        found = [entry for entry in entries if entry.session == session or self._marks(entry)]
        for entry in found:  # It grows, and so takes in every generation.
            found += children.pop(entry.process.pid, [])
        return {entry.process for entry in found}

    def unrecorded_leader(self, entries: list[Entry], recorded_marker: str | None) -> Entry | None:
        """The first process of a run that began, but whose pid did not reach the record."""
        leaders = (
            entry
            for entry in entries
            if self._marks(entry)
            and entry.session == entry.process.pid
            and entry.marker not in (None, recorded_marker)
        )
        return min(leaders, key=lambda entry: _birth(entry.process), default=None)

    async def end(self, census: Census, leader: ProcessId | None, grace_s: float) -> None:
        """SIGTERM, then SIGKILL after `grace_s`. Returns once no member is left."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + grace_s
        known: set[ProcessId] = set()
        while True:
            # One that was known only by its parent is not forgotten when that parent ends.
            known = {process for process in known if process.alive}
            known |= self.members(await census.take(), leader)
            if not known:
                return
            if (left_s := deadline - loop.time()) > 0:
                # A stopped process acts on SIGTERM only once it continues.
                await _signal(known, (signal.SIGTERM, signal.SIGCONT), left_s)
            else:
                await _signal(known, (signal.SIGKILL,), 1)


def _birth(process: ProcessId) -> tuple[int, int]:
    return process.start_ticks, process.pid


async def _signal(
    processes: Collection[ProcessId], numbers: Collection[signal.Signals], wait_s: float
) -> None:
    for process in sorted(processes, key=_birth):  # Parents first.
        with suppress(PermissionError):  # It changed its user. Its parent may still end it.
            for number in numbers:
                process.send(number)
    with suppress(TimeoutError):
        async with asyncio.timeout(wait_s):
            for process in processes:
                await process.exited()

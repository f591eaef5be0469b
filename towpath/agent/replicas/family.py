"""All the processes of one replica, wherever they have gone.

A process belongs if it shows any of four signs, since a daemon can shed most of them: its session,
its parent, a marker in its environment, or the same marker as the value of an unused resource
limit. The last outlasts `env -i` and a rewritten process title.
"""

import asyncio
import hashlib
import os
import resource
import secrets
import signal
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from psutil import RLIMIT_LOCKS  # Linux has not enforced it since 2.4.25.

from towpath.system.process import ProcessId

MARKER = "TOWPATH_RUN"


def variables_of(pid: int) -> dict[str, str]:
    """The environment that a process started with; empty if it is gone or not ours to read."""
    try:
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    except OSError:
        return {}
    return dict(entry.partition("=")[::2] for entry in entries)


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
        with suppress(OSError, ValueError):  # The other signs remain.
            _, hard = resource.prlimit(pid, RLIMIT_LOCKS)
            resource.prlimit(pid, RLIMIT_LOCKS, (int(self.name, 16), hard))

    def _marks(self, pid: int) -> bool:
        with suppress(OSError):
            if resource.prlimit(pid, RLIMIT_LOCKS)[0] == int(self.name, 16):
                return True
        return variables_of(pid).get(MARKER, "").startswith(self.name)

    def members(self, leader: ProcessId | None = None) -> set[ProcessId]:
        """Reads all of /proc, so it belongs in a thread.

        Give `leader` only if it was alive a moment ago; later its pid may name another session.
        """
        session = leader.pid if leader and ProcessId.of(leader.pid) in (leader, None) else None
        children: dict[int, list[ProcessId]] = defaultdict(list)
        found = []
        for pid in (int(path.name) for path in Path("/proc").iterdir() if path.name.isdigit()):
            with suppress(OSError):
                if pid == os.getpid() or not (process := ProcessId.of(pid)):
                    continue
                fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                children[int(fields[1])].append(process)
                if int(fields[3]) == session or self._marks(pid):
                    found.append(process)
        for process in found:  # It grows, and so takes in every generation.
            found += children.pop(process.pid, [])
        return set(found)

    def unrecorded_leader(self, recorded_marker: str | None) -> ProcessId | None:
        """The first process of a run that began, but whose pid did not reach the record."""
        for process in sorted(self.members(), key=lambda p: (p.start_ticks, p.pid)):
            with suppress(OSError):
                marker = variables_of(process.pid).get(MARKER)
                if os.getsid(process.pid) == process.pid and marker not in (None, recorded_marker):
                    return process
        return None

    async def end(self, leader: ProcessId | None, grace_s: float) -> None:
        """SIGTERM, then SIGKILL after `grace_s`. Returns once no member is left."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + grace_s
        known: set[ProcessId] = set()
        while True:
            # One that was known only by its parent is not forgotten when that parent ends.
            known = {process for process in known if process.alive}
            known |= await asyncio.to_thread(self.members, leader)
            if not known:
                return
            if (left_s := deadline - loop.time()) > 0:
                # A stopped process acts on SIGTERM only once it continues.
                await _signal(known, (signal.SIGTERM, signal.SIGCONT), left_s)
            else:
                await _signal(known, (signal.SIGKILL,), 1)


async def _signal(
    processes: Collection[ProcessId], numbers: Collection[signal.Signals], wait_s: float
) -> None:
    for process in sorted(processes, key=lambda p: (p.start_ticks, p.pid)):  # Parents first.
        with suppress(PermissionError):  # It changed its user. Its parent may still end it.
            for number in numbers:
                process.send(number)
    with suppress(TimeoutError):
        async with asyncio.timeout(wait_s):
            for process in processes:
                await process.exited()

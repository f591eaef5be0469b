"""Identifies a process safely, although Linux reuses pids."""

import asyncio
import os
import signal
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from towpath.system.descriptors import lacks_descriptors, waits_for_descriptors
from towpath.system.syscalls import pidfd_open, pidfd_send_signal


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def read_proc(pid: int, name: str) -> bytes:
    # Path is slow, and on Python 3.12 it keeps the text of every pid in memory for good.
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
        return file.read()


def read_stat(pid: int) -> list[bytes] | None:
    """The fields of /proc/PID/stat from the state on; None if the process has ended."""
    try:
        fields = read_proc(pid, "stat").rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    # A zombie that still counts other threads has not yet closed its files and devices.
    ended = fields[0] in (b"Z", b"X") and int(fields[17]) <= 1
    return None if ended else fields


@dataclass(frozen=True)
class ProcessId:
    """A pid with the process's start time and the boot id, which together are never reused.

    The start time is in clock ticks since boot, which a change of the wall clock does not move.
    """

    pid: int
    start_ticks: int
    boot_id: str

    @classmethod
    def of(cls, pid: int) -> "ProcessId | None":
        fields = read_stat(pid)
        return cls.from_stat(pid, fields) if fields else None

    @classmethod
    def from_stat(cls, pid: int, fields: list[bytes]) -> "ProcessId":
        return cls(pid, int(fields[19]), boot_id())

    @property
    def alive(self) -> bool:
        try:
            return ProcessId.of(self.pid) == self
        except OSError as error:
            if not lacks_descriptors(error):
                raise
            # This test needs no descriptor. It may wrongly say "alive", which restarts nothing.
            return Path(f"/proc/{self.pid}").exists()

    @property
    def unreaped(self) -> bool:
        """For a process that has exited: whether its parent may not have collected it yet."""
        return self.boot_id == boot_id() and Path(f"/proc/{self.pid}").exists()

    @property
    def frozen(self) -> bool:
        """Whether a signal or a debugger has stopped the process."""
        try:
            fields = read_stat(self.pid)
        except OSError as error:
            if not lacks_descriptors(error):
                raise
            return False
        return fields is not None and fields[0] in (b"T", b"t")

    def _open(self) -> int | None:
        try:
            pidfd = pidfd_open(self.pid)
        except OSError:
            if self.alive:
                raise
            return None
        if self.alive:  # Checked after opening, so the descriptor is this process's.
            return pidfd
        os.close(pidfd)
        return None

    def send(self, number: signal.Signals) -> None:
        if (pidfd := self._open()) is not None:
            try:
                with suppress(ProcessLookupError):
                    pidfd_send_signal(pidfd, number)
            finally:
                os.close(pidfd)

    @waits_for_descriptors
    async def exited(self) -> None:
        """Wait for the end of this process, whether or not it is our child."""
        if (pidfd := self._open()) is None:
            return
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(pidfd, ended.set)
        try:
            await ended.wait()
        finally:
            loop.remove_reader(pidfd)
            os.close(pidfd)

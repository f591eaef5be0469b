"""HAProxy's master process, which outlives the agent that started it."""

import asyncio
import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from towpath.haproxy import replies
from towpath.haproxy.admin import MASTER_SOCKET, Admin, Unreachable
from towpath.haproxy.render import CONFIG
from towpath.system import systemd
from towpath.system.descriptors import lacks_descriptors
from towpath.system.logfile import open_log
from towpath.system.process import ProcessId, read_proc
from towpath.system.tasks import wait_at_most
from towpath.wire.proxy import ProxyError

ACCESS_LOG = "access.log"
OWN_LOG = "haproxy.log"
START_TIMEOUT_S = 30.0
STOP_TIMEOUT_S = 2.0
STUCK_S = 10.0


class Master:
    def __init__(self, directory: Path, admin: Admin, on_exit: Callable[[], None]) -> None:
        self._directory, self._admin, self._on_exit = directory, admin, on_exit
        self._process: ProcessId | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._silent_since: float | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process and self._process.alive else None

    def adopt(self) -> bool:
        for process in self._members():
            with suppress(ProcessLookupError):
                if os.getsid(process.pid) == process.pid:
                    self._watch(process)
                    return True
        return False

    async def start(self, program: str) -> None:
        """Returns once a worker answers."""
        log = self._directory / OWN_LOG
        access, own = open_log(self._directory / ACCESS_LOG), open_log(log)
        try:
            offset = log.stat().st_size
            self._child = subprocess.Popen(
                [program, "-W", "-S", f"unix@{MASTER_SOCKET},mode,600", "-f", self._config],
                stdin=subprocess.DEVNULL,
                stdout=access,
                stderr=own,
                cwd=self._directory,
                env=_environment(),
                start_new_session=True,
            )
        finally:
            os.close(access)
            os.close(own)
        if process := ProcessId.of(self._child.pid):
            self._watch(process)
        with suppress(TimeoutError):
            async with asyncio.timeout(START_TIMEOUT_S):
                while self.pid:
                    with suppress(ProxyError):
                        if await self._serving() == (await self.processes()).current:
                            return
                    await asyncio.sleep(0.005)
        await self.kill()
        raise ProxyError(f"HAProxy did not start ({self._alerts(offset)}); see {log}.")

    async def check(self, program: str, config: str) -> None:
        try:
            checker = await asyncio.to_thread(
                subprocess.run,
                [program, "-c", "-f", config],
                capture_output=True,
                text=True,
                errors="replace",
                cwd=self._directory,
                env=_environment(),
                timeout=START_TIMEOUT_S,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise ProxyError(f"Cannot check HAProxy's new config ({error}).") from error
        if checker.returncode:
            raise ProxyError(
                f"HAProxy refuses its new config ({replies.alerts(checker.stderr)}), and serves "
                f"on with the old; see {self._directory / config}."
            )

    async def processes(self) -> replies.Processes:
        # A stopped master answers nothing, although its worker may be serving.
        if self._process and self._process.frozen:
            self._process.send(signal.SIGCONT)
        asked_at, self._silent_since = self._silent_since or time.monotonic(), None
        try:
            found = replies.processes(await self._admin.ask_master("show proc"))
        except Unreachable as error:
            if not (error.__cause__ and lacks_descriptors(error.__cause__)):
                self._silent_since = asked_at
            raise
        if found.current is None and found.failed:
            # After a failed reload, the worker that still serves is listed among the old ones.
            pid = await self._serving()
            return replace(found, current=pid, old=[old for old in found.old if old != pid])
        return found

    @property
    def stuck(self) -> bool:
        """Whether its socket has long been silent. Some HAProxy releases leak its connections."""
        return self._silent_since is not None and time.monotonic() > self._silent_since + STUCK_S

    def unstick(self) -> None:
        """Make it run its program anew, which closes those connections and reloads the files."""
        self._silent_since = None
        if self._process:
            self._process.send(signal.SIGUSR2)

    async def _serving(self) -> int:
        return replies.pid(*await self._admin.ask(["show info"]))

    async def reload(self) -> None:
        """Returns once the new worker serves, and the one before it hands requests over."""
        before, log = await self.processes(), self._directory / OWN_LOG
        offset = log.stat().st_size if log.exists() else 0
        if self._process:
            self._process.send(signal.SIGUSR2)
        with suppress(TimeoutError):
            async with asyncio.timeout(START_TIMEOUT_S):
                while self.pid:
                    await asyncio.sleep(0.01)
                    # The master closes its socket while it re-executes itself.
                    with suppress(ProxyError):
                        now = await self.processes()
                        if now.failed > before.failed:
                            break
                        if await self._replaced(before.current, now):
                            return
        raise ProxyError(f"HAProxy could not reload ({self._alerts(offset)}); see {log}.")

    async def _replaced(self, worker: int | None, now: replies.Processes) -> bool:
        if now.current in (None, worker) or await self._serving() != now.current:
            return False
        if worker not in now.old:
            return True
        return "Stopping: 1" in await self._admin.ask_master(f"@!{worker} show info")

    async def stop(self) -> None:
        if self._process:
            self.detach()
            self._process.send(signal.SIGUSR1)
            await wait_at_most(STOP_TIMEOUT_S, self._process.exited())
        await self.kill()

    async def kill(self) -> None:
        """Kill the workers too: a frozen one would outlive its master and keep the ports."""
        self.detach()
        while members := self._members():
            for process in members:
                process.send(signal.SIGKILL)
            for process in members:
                await self._exit_of(process)
        if self._process:
            await self._exit_of(self._process)
        self._reap()
        self._process = self._silent_since = None

    def detach(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None

    @staticmethod
    async def _exit_of(process: ProcessId) -> None:
        process.send(signal.SIGKILL)
        try:
            async with asyncio.timeout(START_TIMEOUT_S):
                await process.exited()
        except TimeoutError:
            raise Unreachable(
                f"HAProxy's process {process.pid} outlives SIGKILL; check this machine's disks."
            ) from None

    @property
    def _config(self) -> str:
        return str(self._directory / CONFIG)

    def _members(self) -> list[ProcessId]:
        """The master and its workers, found by command line, since a stored pid could be reused."""
        members = []
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                line = read_proc(pid, "cmdline").split(b"\0")
                runs = os.fsencode(self._config) in line and b"-W" in line
                # An exiting worker loses its command line before it closes its ports.
                exits = line == [b""] and self._process and os.getsid(pid) == self._process.pid
                if runs or exits:
                    process = ProcessId.of(pid)
                    if process and psutil.Process(pid).uids().real == os.getuid():
                        members.append(process)
        return members

    def _watch(self, process: ProcessId) -> None:
        async def watch() -> None:
            await process.exited()
            self._reap()
            self._on_exit()

        self.detach()
        self._process = process
        self._watcher = asyncio.create_task(watch(), name="haproxy-exit")

    def _reap(self) -> None:
        if self._child and self._child.poll() is not None:
            self._child = None

    def _alerts(self, offset: int) -> str:
        with suppress(OSError), (self._directory / OWN_LOG).open("rb") as log:
            log.seek(offset)
            return replies.alerts(log.read(2**20).decode(errors="replace"))
        return "its log cannot be read"


def _environment() -> dict[str, str]:
    """The agent's environment, less its token and the variables with which it talks to systemd."""
    withheld = ("TOWPATH_", "HAPROXY_", "LISTEN_", *systemd.VARIABLES)
    return {name: value for name, value in os.environ.items() if not name.startswith(withheld)}

"""The gateway's processes on this node, whichever agent started them, and their totals."""

import asyncio
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import structlog

from towpath.agent.processes.run import Launcher, Run, own_variables
from towpath.gateway import files
from towpath.system.logfile import open_log, without_input
from towpath.system.process import ProcessId
from towpath.system.tasks import wait_at_most
from towpath.wire.gateway import UsageCounter

log = structlog.get_logger()

SCAN_S = 0.5
STUCK_S = 30.0
STOP_TIMEOUT_S = 5.0
# By default glibc hands a large body's memory back to the kernel after each request, and getting
# it again took a sixth of the gateway's CPU.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(4 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(32 * 2**20)}


@dataclass
class GatewayProcess:
    process: ProcessId
    watcher: asyncio.Task[None]
    counter: UsageCounter | None = None
    """None until the worker has written its file, which shows that it serves."""
    ended: bool = False
    """It has exited, and its file has been read since."""
    file_content: bytes = b""
    touched_ns: int = 0
    silent_s: float = 0


class Workers:
    def __init__(self, directory: Path, launcher: Launcher, on_exit: Callable[[], None]) -> None:
        self.by_id: dict[str, GatewayProcess] = {}
        self._directory, self._launcher, self._on_exit = directory, launcher, on_exit
        self._scanned_at = time.monotonic()

    def running(self, generation: str | None) -> list[GatewayProcess]:
        return [
            worker
            for name, worker in self.by_id.items()
            if files.generation_of(name) == generation and not worker.ended
        ]

    def start(self, worker_id: str, listener: socket.socket) -> None:
        with without_input(open_log(self._directory / files.LOG)) as streams:
            run = self._launcher.start(
                [sys.executable, "-m", "towpath.gateway", worker_id],
                cwd=self._directory,
                variables=_MALLOC | own_variables(),
                streams=[*streams, listener.fileno()],
                exit_link=self._exit_link(worker_id),
            )
        self._add(worker_id, run.process)

    def _exit_link(self, worker_id: str) -> Path:
        return files.worker_path(self._directory, worker_id).with_suffix(".exit")

    def scan(self) -> None:
        """Read the workers' files, take note of exits, and kill a worker that is stuck."""
        # The elapsed time is capped, so that workers do not look stuck after the node was paused.
        now = time.monotonic()
        passed_s, self._scanned_at = min(now - self._scanned_at, 2 * SCAN_S), now
        for path in (self._directory / files.WORKERS).glob("*.json"):
            if path.stem not in self.by_id:
                self._adopt(path)
        for name, worker in list(self.by_id.items()):
            if not worker.ended:
                self._refresh(name, worker, passed_s)
            if worker.ended and worker.counter is None:
                del self.by_id[name]

    def forget(self, worker_id: str) -> None:
        """Delete the file of an ended worker, whose totals the controller has stored."""
        files.worker_path(self._directory, worker_id).unlink(missing_ok=True)
        # A file that came back after a power cut would be counted a second time.
        descriptor = os.open(self._directory / files.WORKERS, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        del self.by_id[worker_id]

    async def stop(self) -> None:
        """End every worker now. Each saves its totals first."""
        workers = list(self.by_id.values())
        for worker in workers:
            worker.process.send(signal.SIGTERM)
        for worker in workers:
            await wait_at_most(STOP_TIMEOUT_S, worker.process.exited())
            worker.process.send(signal.SIGKILL)

    def detach(self) -> None:
        for worker in self.by_id.values():
            worker.watcher.cancel()

    def _add(self, worker_id: str, process: ProcessId) -> GatewayProcess:
        async def watch() -> None:
            run = Run(process, self._exit_link(worker_id))
            ending = await run.ended()
            log.info("gateway worker ended", pid=process.pid, cause=ending.cause)
            with suppress(OSError):
                run.exit_link.unlink()
            self._on_exit()

        worker = self.by_id[worker_id] = GatewayProcess(process, asyncio.create_task(watch()))
        return worker

    def _adopt(self, path: Path) -> None:
        try:
            saved = files.SavedWorker.model_validate_json(path.read_bytes())
        except ValueError:  # Files are replaced whole, so only a power cut can damage one.
            log.warning("deleting a damaged file of a gateway worker", path=str(path))
            path.unlink()
        else:
            self._add(path.stem, saved.process).counter = saved.counter

    def _refresh(self, worker_id: str, worker: GatewayProcess, passed_s: float) -> None:
        # Check for the exit before reading, so that an ended worker's totals are its final ones.
        ended = not worker.process.alive
        path = files.worker_path(self._directory, worker_id)
        with suppress(FileNotFoundError, ValueError):
            touched_ns, data = path.stat().st_mtime_ns, path.read_bytes()
            worker.silent_s = worker.silent_s + passed_s if touched_ns == worker.touched_ns else 0
            worker.touched_ns = touched_ns
            if data != worker.file_content:
                worker.counter = files.SavedWorker.model_validate_json(data).counter
                worker.file_content = data
        worker.ended = ended
        # On a disk that has turned read-only, no worker can touch its file, and none could start.
        if not ended and worker.silent_s > STUCK_S and os.access(path, os.W_OK):
            log.warning("killing a gateway worker that is stuck", pid=worker.process.pid)
            worker.process.send(signal.SIGKILL)

"""Keeps a full set of up-to-date gateway workers behind the socket that the proxy connects to.

A *generation* is a set of workers that were started together and share a listening socket. The
proxy connects through a symbolic link to that socket. Every repair and upgrade is the same step:
start a new generation, move the link, and delete the other generations' sockets. Their workers then
finish their requests and exit.
"""

import hashlib
import os
import secrets
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import structlog

import towpath
from towpath.agent.gateway.workers import Workers
from towpath.agent.wakeup import Trouble
from towpath.gateway import files
from towpath.system.files import short_socket_path
from towpath.system.http import BACKLOG

log = structlog.get_logger()

START_TIMEOUT_S = 30.0
RETRY_S = 1.0
MOST_ROWS, LEAST_AGE_S = 2000, 3600
"""A worker keeps a row for each key and model that it has ever served, and writes them all twice a
second. So one with more rows is replaced, but no sooner than this."""


def _fingerprint(workers: int) -> str:
    """A hash of the gateway's code, interpreter and worker count, which changes at an upgrade."""
    digest = hashlib.sha256(f"{sys.executable} {workers}".encode())
    root = Path(towpath.__file__).parent
    for package in ("gateway", "wire", "system"):
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


class Generations:
    def __init__(self, directory: Path, link: Path, workers: Workers, size: int) -> None:
        self.trouble = Trouble("gateway does not start", "gateway started")
        self.current: str | None = None
        """The generation that the link leads to."""
        self._directory, self._link, self._workers, self._size = directory, link, workers, size
        self._fingerprint = _fingerprint(size)
        self._starting: str | None = None
        self._started_at = time.monotonic()
        with suppress(FileNotFoundError):
            self.current = link.resolve(strict=True).stem

    @property
    def outdated(self) -> bool:
        """Whether the link leads to running workers of another release."""
        is_ours = (self.current or "").startswith(self._fingerprint)
        return not is_ours and bool(self._workers.running(self.current))

    def keep_serving(self) -> None:
        if self._starting is not None:
            self._advance(self._starting)
        if self._starting is not None:
            return
        self._retire_all_but(self.current)
        backing_off = self.trouble.sentence and time.monotonic() < self._started_at + RETRY_S
        wants_new = self.trouble.sentence or not self._is_whole(self.current) or self._has_grown()
        if wants_new and not backing_off:
            self._advance(self._start())

    def retire(self) -> None:
        self._link.unlink(missing_ok=True)
        self.current = self._starting = None
        self._retire_all_but(None)
        self.trouble.clear()

    def _is_whole(self, generation: str | None) -> bool:
        return (
            generation is not None
            and generation.startswith(self._fingerprint)
            and len(self._workers.running(generation)) == self._size
        )

    def _has_grown(self) -> bool:
        counters = [worker.counter for worker in self._workers.running(self.current)]
        is_old = time.monotonic() > self._started_at + LEAST_AGE_S
        return is_old and any(len(each.rows) > MOST_ROWS for each in counters if each)

    def _start(self) -> str:
        generation = f"{self._fingerprint}{secrets.token_hex(8)}"
        self._starting, self._started_at = generation, time.monotonic()
        log.info("starting the gateway", workers=self._size)
        with socket.socket(socket.AF_UNIX) as listener:
            with short_socket_path(self._directory, files.socket_name(generation)) as path:
                listener.bind(path)
            listener.listen(BACKLOG)
            for number in range(self._size):
                self._workers.start(f"{generation}-{number}", listener)
        return generation

    def _advance(self, generation: str) -> None:
        if not self._is_whole(generation):
            self._starting = None
            # A worker that exits after it has served stays in `by_id` until its usage is reported.
            # So one that is missing there exited while it started.
            if sum(name.startswith(generation) for name in self._workers.by_id) < self._size:
                log_path = self._directory / files.LOG
                self.trouble.note(f"The gateway exits as it starts; see {log_path}.")
            return
        # A worker shows that it serves by writing its file. A full disk prevents that, so after the
        # timeout it is taken to be ready. Sound workers stay meanwhile, as they could not save
        # their totals either.
        is_needed = generation == self.current or not self._is_whole(self.current)
        ready = all(worker.counter for worker in self._workers.running(generation)) or (
            is_needed and time.monotonic() > self._started_at + START_TIMEOUT_S
        )
        # If no old worker is left, switch at once: requests then wait in the new socket's backlog.
        if generation != self.current and (ready or not self._workers.running(self.current)):
            draft = self._link.with_suffix(".new")
            draft.unlink(missing_ok=True)
            target = self._directory / files.socket_name(generation)
            draft.symlink_to(os.path.relpath(target, self._link.parent))
            draft.replace(self._link)
            self.current = generation
        if ready:
            self._starting = None
            self.trouble.clear()

    def _retire_all_but(self, generation: str | None) -> None:
        for path in self._directory.glob(files.socket_name("*")):
            if path.stem != generation:
                path.unlink()

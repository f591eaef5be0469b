"""The request log that all workers of a node append to: one line of JSON for each request."""

import fcntl
import os
from collections import deque
from contextlib import suppress
from pathlib import Path

import msgspec

from towpath.system.logfile import rotated

MAX_UNSAVED = 50_000


class Entry(msgspec.Struct, omit_defaults=True, gc=False):
    """Like `LoggedRequest`, which says what the members mean. This form is cheap to fill in."""

    at: float
    request_id: str
    method: str
    path: str
    status: int = 499
    key: str | None = None
    model: str | None = None
    served_by: str | None = None
    app: str | None = None
    replica: str | None = None
    reason: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    estimated: bool = False
    cost: float = 0
    wait_s: float = 0
    first_token_s: float | None = None
    total_s: float = 0
    traceparent: str | None = None


class RequestLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._unsaved = deque[Entry](maxlen=MAX_UNSAVED)
        self.add = self._unsaved.append

    def save(self, limit: int) -> None:
        """While another worker writes, or the disk is full, the entries wait for the next call."""
        with suppress(OSError):
            if self._unsaved:
                self._path.parent.mkdir(mode=0o700, exist_ok=True)
                lock = os.open(self._path.parent, os.O_RDONLY)
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self._append(limit)
                finally:
                    os.close(lock)

    def _append(self, limit: int) -> None:
        with self._path.open("ab", buffering=0) as file:
            size, lines = file.tell(), msgspec.json.Encoder().encode_lines(self._unsaved)
            if file.write(lines) < len(lines):
                file.truncate(size)
                return
        self._unsaved.clear()
        if size + len(lines) > limit:
            self._path.replace(rotated(self._path))
            self._path.touch()

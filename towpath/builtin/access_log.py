"""One line for each request, in a bounded file."""

import json
import os
import time
from pathlib import Path

from aiohttp import web

from towpath.builtin.relay import LogEntry
from towpath.system.logfile import open_log, rotate


class AccessLog:
    """If the log cannot be written, its lines are lost, but no request fails."""

    def __init__(self, path: Path) -> None:
        self.trouble: str | None = None
        self._path = path
        self._descriptor: int | None = None

    def write(self, request: web.BaseRequest, entry: LogEntry) -> None:
        try:
            if self._descriptor is None:
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._descriptor = open_log(self._path)
            os.write(self._descriptor, _line(request, entry).encode())
            self.trouble = None
        except OSError as error:
            self._complain(error)

    def rotate(self, limit: int) -> None:
        try:
            rotate(self._path, limit)
        except OSError as error:
            self._complain(error)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _complain(self, error: OSError) -> None:
        self.trouble = f"Cannot write the access log ({error.strerror}); fix the state directory."


def _line(request: web.BaseRequest, entry: LogEntry) -> str:
    """The fields are HAProxy's, so one parser reads both logs. -1 means "did not happen"."""
    total_s = time.monotonic() - entry.started
    reply_ms = -1 if entry.reply_s is None else round(entry.reply_s * 1000)
    return (
        f"time={time.time() - total_s:.3f} client={request.remote} "
        f"request_id={json.dumps(entry.request_id)} app={entry.app or '-'} "
        f"replica={entry.target or '-'} address={entry.address or '-'} "
        f"method={request.method} path={json.dumps(request.rel_url.raw_path)} "
        f"status={entry.status or -1} bytes={entry.body_bytes} "
        f"held_ms=0 queue_ms={entry.queue_s * 1000:.0f} reply_ms={reply_ms} "
        f"total_ms={total_s * 1000:.0f} retries={entry.retries}\n"
    )

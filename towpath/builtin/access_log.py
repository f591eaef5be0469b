"""One line for each request, in a bounded file."""

import json
import os
import time
from datetime import UTC, datetime
from pathlib import Path

from aiohttp import web

from towpath.builtin.exchange import Record
from towpath.system.logfile import open_log, rotate


class AccessLog:
    """A log that cannot be written costs its lines, never a request."""

    def __init__(self, path: Path) -> None:
        self.trouble: str | None = None
        self._path = path
        self._descriptor: int | None = None

    def write(self, request: web.BaseRequest, record: Record) -> None:
        line = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "request_id": record.request_id,
            "client": request.remote,
            "method": request.method,
            "path": request.rel_url.raw_path,
            "status": record.status,
            "app": record.app,
            "replica": record.server,
            "retries": record.retries,
            "bytes": record.body_bytes,
            "queue_ms": round(record.queue_s * 1000),
            "reply_ms": None if record.reply_s is None else round(record.reply_s * 1000),
            "total_ms": round((time.monotonic() - record.started) * 1000),
        }
        try:
            if self._descriptor is None:
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._descriptor = open_log(self._path)
            os.write(self._descriptor, f"{json.dumps(line, separators=(',', ':'))}\n".encode())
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

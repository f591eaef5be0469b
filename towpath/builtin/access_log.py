"""One line for each request, in a bounded file."""

import json
import os
import time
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
        try:
            if self._descriptor is None:
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._descriptor = open_log(self._path)
            os.write(self._descriptor, _line(request, record).encode())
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


def _line(request: web.BaseRequest, record: Record) -> str:
    """With HAProxy's fields, so that one parser reads both logs. -1 is what never happened."""
    total_s = time.monotonic() - record.started
    reply_ms = -1 if record.reply_s is None else round(record.reply_s * 1000)
    return (
        f"time={time.time() - total_s:.3f} client={request.remote} "
        f"request_id={json.dumps(record.request_id)} app={record.app or '-'} "
        f"replica={record.target or '-'} address={record.address or '-'} "
        f"method={request.method} path={json.dumps(request.rel_url.raw_path)} "
        f"status={record.status or -1} bytes={record.body_bytes} "
        f"queue_ms={record.queue_s * 1000:.0f} reply_ms={reply_ms} total_ms={total_s * 1000:.0f} "
        f"retries={record.retries}\n"
    )

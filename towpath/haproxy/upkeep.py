"""Tracks background jobs whose failure does not stop traffic: when each is due, and its error."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from towpath.haproxy.admin import Unreachable
from towpath.wire.proxy import ProxyError

log = structlog.get_logger()


class Upkeep:
    def __init__(self) -> None:
        self.faults: dict[str, str] = {}
        self._due: dict[str, float] = {}

    def due(self, job: str) -> bool:
        return time.monotonic() >= self._due.get(job, 0)

    def postpone(self, job: str, delay_s: float) -> None:
        self._due[job] = time.monotonic() + delay_s

    @contextmanager
    def paced(self, job: str, share: float, least_s: float = 0) -> Iterator[None]:
        """Postpone the next run so that the job takes at most this share of a core."""
        began = time.thread_time()
        try:
            yield
        finally:
            self.postpone(job, max((time.thread_time() - began) / share, least_s))

    @contextmanager
    def noting(self, job: str) -> Iterator[None]:
        """Catch the block's `ProxyError`, and keep it in `faults` until the job next succeeds."""
        before = self.faults.pop(job, None)
        try:
            yield
        except Unreachable:
            raise
        except ProxyError as error:
            self.faults[job] = str(error)
            if before != str(error):
                log.warning("proxy upkeep failed", job=job, cause=str(error))

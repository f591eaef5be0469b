"""Checking one run for as long as it lasts, and polling its `info` path."""

import asyncio
import time
from collections.abc import Callable

from towpath.agent.replicas.health import Health
from towpath.agent.replicas.host import Host
from towpath.agent.replicas.info import BadInfo, parse_info
from towpath.agent.replicas.mask import Mask
from towpath.agent.replicas.probes import ProbeFailed
from towpath.agent.replicas.record import Record
from towpath.wire.assignment import ReplicaOrder


class Watch:
    """Holds the findings in `health`, `info` and `info_error`, for its replica to report."""

    def __init__(self, host: Host, record: Record, mask: Mask) -> None:
        self._host, self._record, self._mask = host, record, mask
        self.health = (
            Health(record.phase, time.monotonic())
            if record.phase in ("healthy", "unhealthy")
            else Health("starting", record.started_s)
        )
        self.info = record.info
        self.info_error: str | None = None
        self._info_path = record.order.info

    async def check(self) -> None:
        order, process = self._record.order, self._record.process
        try:
            # The kernel goes on accepting connections for a stopped process.
            if process and process.frozen:
                raise ProbeFailed("its process is frozen")
            await self._host.probes.check(order, self._host.settings.health_timeout)
        except ProbeFailed as failure:
            self.health.missed(time.monotonic(), failure.reason, failure.listening)
            return
        if self.health.phase == "starting":
            await self._ask_info(order)  # So that it is never published without its models.
        self.health.passed(time.monotonic())

    async def poll_info(self, found: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(self._host.settings.info_interval)
            if self.health.phase == "healthy":
                await self._ask_info(self._record.order)
                found()

    async def _ask_info(self, order: ReplicaOrder) -> None:
        if order.info != self._info_path:
            self._info_path, self.info, self.info_error = order.info, None, None
        if order.info is None or "http" not in order.ports:
            return
        timeout_s = self._host.settings.health_timeout
        try:
            status, body = await self._host.probes.get(order.ports["http"], order.info, timeout_s)
            if status != 200:
                raise BadInfo(f"the reply is HTTP {status}; check the info path")
            info = parse_info(body, self._mask)
        except (ProbeFailed, BadInfo) as error:
            self.info_error = error.reason if isinstance(error, ProbeFailed) else str(error)
            return
        if self.info and self.info.metadata is not None:
            info = info.model_copy(update={"metadata": self.info.metadata})
        self.info, self.info_error = info, None

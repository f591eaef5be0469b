"""Checking one run for as long as it lasts, and polling its `info` path."""

import asyncio
import time
from collections.abc import Callable

from towpath.agent.replicas.context import NodeContext
from towpath.agent.replicas.health import Health
from towpath.agent.replicas.info import BadInfo, parse_info
from towpath.agent.replicas.mask import Mask
from towpath.agent.replicas.probes import ProbeFailed
from towpath.agent.replicas.saved import SavedReplica
from towpath.wire.assignment import ReplicaOrder


class Monitor:
    """Keeps its findings in `health`, `info` and `info_error`, for the replica to report."""

    def __init__(self, context: NodeContext, saved: SavedReplica, mask: Mask) -> None:
        self._context, self._saved, self._mask = context, saved, mask
        self.health = (
            Health(saved.phase, time.monotonic())
            if saved.phase in ("healthy", "unhealthy")
            else Health("starting", saved.started_s)
        )
        self.info = saved.info
        self.info_error: str | None = None
        self._info_path = saved.order.info

    async def check(self) -> None:
        order, process = self._saved.order, self._saved.process
        try:
            # The kernel goes on accepting connections for a stopped process.
            if process and process.frozen:
                raise ProbeFailed("its process is frozen")
            await self._context.probes.check(order, self._context.settings.health_timeout)
        except ProbeFailed as failure:
            self.health.failed_check(time.monotonic(), failure.reason, failure.listening)
            return
        if self.health.phase == "starting":
            await self._ask_info(order)  # A replica is never published without its models.
        self.health.passed_check(time.monotonic())

    async def poll_info(self, found: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(self._context.settings.info_interval)
            if self.health.phase == "healthy":
                await self._ask_info(self._saved.order)
                found()

    async def _ask_info(self, order: ReplicaOrder) -> None:
        if order.info != self._info_path:
            self._info_path, self.info, self.info_error = order.info, None, None
        if order.info is None or "http" not in order.ports:
            return
        timeout_s = self._context.settings.health_timeout
        try:
            status, body = await self._context.probes.get(
                order.ports["http"], order.info, timeout_s
            )
            if status != 200:
                raise BadInfo(f"the reply is HTTP {status}; check the info path")
            info = parse_info(body, self._mask)
        except (ProbeFailed, BadInfo) as error:
            self.info_error = error.reason if isinstance(error, ProbeFailed) else str(error)
            return
        if self.info and self.info.metadata is not None:
            info = info.model_copy(update={"metadata": self.info.metadata})
        self.info, self.info_error = info, None

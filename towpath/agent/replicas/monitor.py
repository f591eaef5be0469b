"""Watches one run for as long as it lasts: checks it, warms it up and polls its `info` path."""

import asyncio
import time
from collections.abc import Callable, Mapping

from towpath.agent.logs.mask import Mask
from towpath.agent.probes.health import Health
from towpath.agent.probes.info import MAX_REPLY_BYTES, BadInfo, parse_info
from towpath.agent.probes.listeners import (
    Address,
    listener_remedy,
    listening_addresses,
    on_wrong_ip,
)
from towpath.agent.probes.sender import ProbeFailed
from towpath.agent.processes.context import NodeContext
from towpath.agent.replicas.client import ReplicaClient, refusal
from towpath.agent.replicas.saved import SavedReplica
from towpath.spec.units import format_duration
from towpath.wire.report import FailedCheck, Failure

EXPLAIN_INTERVAL_S = 1.0
MISCONFIGURED_AFTER_S = 10.0
"""How long a wrong path, key or address must last. A server may answer 404 briefly as it starts."""
WARMUP_RETRY_S = 1.0
INFO_PATIENCE_S = 60.0
"""How long a poll of `info` stays open. New ones would only pile up in a busy server's backlog."""


class Monitor:
    """Keeps its findings in its public attributes, and calls `found` when they may be new."""

    def __init__(
        self,
        context: NodeContext,
        saved: SavedReplica,
        mask: Mask,
        headers: Mapping[str, str],
        found: Callable[[], None],
    ) -> None:
        self._context, self._saved, self._mask, self._found = context, saved, mask, found
        self.client = ReplicaClient(context.probes[context.host_of(saved.order)], saved, headers)
        self.health = (
            Health(saved.phase, time.monotonic())
            if saved.phase in ("healthy", "unhealthy")
            else Health("starting", saved.started_s)
        )
        self.failed_check: FailedCheck | None = None
        self.misconfigured = False
        self.warming_up = False
        self.exposed: bool | None = None
        self.info = saved.info
        self.info_error: str | None = None
        self._info_path = saved.order.info
        self._warmups_left = list(saved.order.run.warmup if saved.phase == "starting" else ())

    async def watch(self, may_restart: Callable[[], bool]) -> Failure:
        """Return once the run should be restarted, with the reason."""
        async with asyncio.TaskGroup() as group:
            others = [group.create_task(self._poll_info()), group.create_task(self._explain())]
            failure = await self._check_until_failed(may_restart)
            for task in others:
                task.cancel()
        if not failure.remedy and self.failed_check:
            return failure.model_copy(update={"remedy": self.failed_check.remedy})
        return failure

    async def _check_until_failed(self, may_restart: Callable[[], bool]) -> Failure:
        while True:
            await self.check()
            if self.health.phase != "starting":
                self._found()
            now_s = time.monotonic()
            if may_restart() and (failure := self.health.restart_reason(now_s, self._saved.order)):
                return failure
            await self._pause()

    async def check_until_ready(self) -> None:
        """Check and warm up a replica that has been woken, as if it had just started."""
        self.health = Health("starting", time.monotonic())
        self._warmups_left = list(self._saved.order.run.warmup)
        await self.check()
        while self.health.phase == "starting":
            await self._pause()
            await self.check()

    async def _pause(self) -> None:
        pause_s = self.health.pause_s(time.monotonic(), self._context.settings.health_interval)
        await asyncio.sleep(WARMUP_RETRY_S if self.warming_up else pause_s)

    async def check(self) -> None:
        """Check once. The first pass of a run includes its warmup, and so may take long."""
        process, timeout_s = self._saved.process, self._context.settings.health_timeout
        try:
            # The kernel goes on accepting connections for a stopped process.
            if process and process.frozen:
                raise ProbeFailed("its process is frozen", listening=False)
            up_at = self._saved.started_s + self._saved.order.up_after_s
            if self.health.phase == "starting" and time.monotonic() < up_at:
                return
            await self.client.check(timeout_s)
            await self._warm_up()
        except ProbeFailed as error:
            self.health.failed_check(time.monotonic(), error.reason, error.listening, error.remedy)
            if self.health.phase == "unhealthy":
                self.failed_check = self._last_result()
            return
        if self.health.phase == "starting":
            await self._ask_info(timeout_s)  # A replica is never published without its models.
        if self.exposed is None and self._saved.order.guarded:
            outside = self._context.probes[self._context.address]
            self.exposed = any(map(outside.is_bound, self._saved.order.ports.values()))
        self.health.passed_check(time.monotonic())
        self.failed_check, self.misconfigured = None, False

    async def _warm_up(self) -> None:
        """Send the `warmup` requests that have not yet succeeded, within `start_timeout`."""
        order = self._saved.order
        if self._warmups_left and not self.warming_up:
            self.warming_up, self.health.reason = True, ""  # The earlier failed checks are over.
        while self._warmups_left:
            left_s = self._saved.started_s + order.start_timeout_s - time.monotonic()
            number = len(order.run.warmup) - len(self._warmups_left) + 1
            try:
                # A last try that had no time to be answered would hide why the others failed.
                timeout_s = max(round(left_s, 1) + 0.1, self._context.settings.health_timeout)
                await self.client.perform(self._warmups_left[0], timeout_s)
            except ProbeFailed as error:
                reason = f"warmup request {number}: {error.reason}"
                raise ProbeFailed(reason, error.remedy, error.listening) from None
            del self._warmups_left[0]
        self.warming_up = False

    def _last_result(self) -> FailedCheck | None:
        health = self.health
        if not health.reason:
            return None
        return FailedCheck(reason=health.reason, remedy=health.remedy, listening=health.listening)

    async def _explain(self) -> None:
        """While the run starts, report once a second why it is not ready.

        Checks come far more often, and a quick start is over before it has anything to explain.
        """
        await asyncio.sleep(EXPLAIN_INTERVAL_S / 2)
        plausible_at = time.monotonic()
        while self.health.phase == "starting":
            result, looks_wrong = await self._diagnose()
            if not looks_wrong:
                plausible_at = time.monotonic()
            if self.health.phase == "starting":
                self.failed_check = result
                self.misconfigured = time.monotonic() - plausible_at >= MISCONFIGURED_AFTER_S
                self._found()
            # All replicas wake at the same moments, so that they share one process listing.
            await asyncio.sleep(EXPLAIN_INTERVAL_S - time.monotonic() % EXPLAIN_INTERVAL_S)

    async def _diagnose(self) -> tuple[FailedCheck | None, bool]:
        """The last result, and whether it points to a mistake rather than to a slow start."""
        result = self._last_result()
        if result is None or result.listening:
            return result, bool(result and result.remedy)
        found = await self._listeners()
        address, ports = self._context.host_of(self._saved.order), self._saved.order.ports.values()
        if remedy := listener_remedy(found, address, ports):
            result = FailedCheck(reason=result.reason, remedy=remedy, listening=True)
        # Another port proves nothing, because a server may open internal ones while it loads.
        return result, bool(on_wrong_ip(found, address, ports))

    async def _listeners(self) -> list[Address]:
        saved = self._saved
        members = saved.tree.members(await self._context.lister.snapshot(), saved.process)
        return await asyncio.to_thread(listening_addresses, [each.pid for each in members])

    async def _poll_info(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await asyncio.sleep(self._context.settings.info_interval)
            # A path that has been taken away needs one more turn, which forgets its last reply.
            if self.health.phase != "healthy" or not (self._saved.order.info or self._info_path):
                continue
            timeout_s = self._context.settings.health_timeout
            late = loop.call_later(timeout_s, self._info_is_late, timeout_s)
            try:
                await self._ask_info(max(timeout_s, INFO_PATIENCE_S))
            finally:
                late.cancel()
            self._found()

    def _info_is_late(self, timeout_s: float) -> None:
        self.info_error = f"no answer in {format_duration(timeout_s)}"
        self._found()

    async def _ask_info(self, timeout_s: float) -> None:
        order = self._saved.order
        if order.info != self._info_path:
            self._info_path, self.info, self.info_error = order.info, None, None
        if order.info is None or "http" not in order.ports:
            return
        try:
            reply = await self.client.get(order.info, timeout_s, limit=MAX_REPLY_BYTES)
            if reply.status != 200:
                raise BadInfo(f"the reply is {refusal(reply.status, 'info')}")
            info = parse_info(reply.body, self._mask)
        except (ProbeFailed, BadInfo) as error:
            self.info_error = str(error)
            return
        if self.info and self.info.metadata is not None:
            info = info.model_copy(update={"metadata": self.info.metadata})
        self.info, self.info_error = info, None

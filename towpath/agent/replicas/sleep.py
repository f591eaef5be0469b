"""Puts one run of a replica to sleep and wakes it, with the requests in the app's `sleep`.

Each method returns a failure if the run cannot be trusted any more, and the caller then ends it.
"""

import asyncio
import time
from collections.abc import Callable

from towpath.agent.probes.sender import ProbeFailed
from towpath.agent.replicas.gpu_access import GpuAccess
from towpath.agent.replicas.monitor import Monitor
from towpath.agent.replicas.saved import SavedReplica
from towpath.spec.run import Request
from towpath.spec.units import format_duration
from towpath.wire.report import Failure


class SleepHooks:
    """`changed` saves the replica and reports it, and is called before each hook begins."""

    def __init__(self, saved: SavedReplica, gpus: GpuAccess, changed: Callable[[], None]) -> None:
        self._saved, self._gpus, self._changed = saved, gpus, changed

    async def fall_asleep(self, monitor: Monitor) -> Failure | None:
        saved, sleep = self._saved, self._saved.order.run.sleep
        if sleep is None or saved.phase != "healthy":
            return Failure(cause=f"was {saved.phase} when it was to sleep")
        await self._gpus.take_turn()
        await self._gpus.measure()
        saved.sleep_state, saved.awake_gpu_use = "falling asleep", self._gpus.measured_use()
        self._changed()
        try:
            async with asyncio.timeout(sleep.timeout):
                await _send(monitor, sleep.request, sleep.timeout)
        except (ProbeFailed, TimeoutError) as error:
            return _failure("fall asleep", error, sleep.timeout)
        await self._gpus.measure()  # Status would otherwise show a sleeper at its full size.
        # Earlier failures are forgotten. Otherwise one failed wake could count as a repeated
        # failure, at which the controller has requests refused instead of held.
        saved.failures, saved.failure = 0, None
        saved.sleep_state, saved.phase, saved.info = "asleep", "sleeping", None
        self._gpus.end_turn()
        self._changed()
        return None

    async def wake(self, monitor: Monitor) -> Failure | None:
        saved, sleep = self._saved, self._saved.order.run.sleep
        assert sleep is not None
        saved.sleep_state, saved.phase = "waking", "starting"
        self._changed()
        if failure := await self._gpus.wait_for_room() or self._gpus.why_not_wake():
            return failure
        saved.started_s = time.monotonic()
        try:
            async with asyncio.timeout(sleep.timeout):
                await _send(monitor, sleep.wake, sleep.timeout)
                await monitor.check_until_ready()
        except (ProbeFailed, TimeoutError) as error:
            return _failure("wake", error, sleep.timeout)
        saved.sleep_state, saved.phase, saved.info = "awake", "healthy", monitor.info
        self._gpus.end_turn()
        self._changed()
        return None


async def _send(monitor: Monitor, requests: list[Request], timeout_s: float) -> None:
    for number, request in enumerate(requests, 1):
        try:
            await monitor.client.perform(request, timeout_s)
        except ProbeFailed as error:
            raise ProbeFailed(f"request {number}: {error.reason}", error.remedy) from None


def _failure(action: str, error: ProbeFailed | TimeoutError, timeout_s: float) -> Failure:
    if isinstance(error, ProbeFailed):
        return Failure(cause=f"did not {action} ({error.reason})", remedy=error.remedy)
    cause = f"did not {action} in {format_duration(timeout_s)}"
    return Failure(cause=cause, remedy="if it needs longer, raise sleep.timeout")

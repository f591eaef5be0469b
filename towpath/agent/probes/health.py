"""Turns the results of checks into the health of one run. It reads no clock and does no I/O."""

from dataclasses import dataclass
from typing import Literal

from towpath.spec.units import format_duration
from towpath.wire.assignment import ReplicaOrder
from towpath.wire.report import Failure

FAILED_CHECKS = 2
STABLE_AFTER_S = 60
FIRST_RESTART_DELAY_S = 0.2
MAX_RESTART_DELAY_S = 30.0


def restart_delay_s(failures: int) -> float:
    return min(MAX_RESTART_DELAY_S, FIRST_RESTART_DELAY_S * 2.0 ** min(failures - 1, 16))


@dataclass
class Health:
    phase: Literal["starting", "healthy", "unhealthy"]
    since_s: float
    """When the run began; after its first pass, when the current passes or failures began."""
    failed: int = 0
    """How many checks in a row have failed."""
    reason: str = ""
    """Why the last failed check failed."""
    remedy: str = ""
    listening: bool = False

    def passed_check(self, now_s: float) -> None:
        if self.phase != "healthy" or self.failed:
            self.phase, self.since_s, self.failed = "healthy", now_s, 0

    def failed_check(self, now_s: float, reason: str, listening: bool, remedy: str = "") -> None:
        if self.phase == "healthy" and not self.failed:
            self.since_s = now_s
        self.failed += 1
        self.reason, self.remedy, self.listening = reason, remedy, listening
        if self.phase == "healthy" and self.failed >= FAILED_CHECKS:
            self.phase = "unhealthy"

    def stable(self, now_s: float) -> bool:
        return not self.failed and now_s - self.since_s >= STABLE_AFTER_S

    def restart_reason(self, now_s: float, order: ReplicaOrder) -> Failure | None:
        """Why the run should be ended, or None if it may go on."""
        if self.phase == "starting" and now_s - self.since_s >= order.start_timeout_s:
            limit = format_duration(order.start_timeout_s)
            return Failure(cause=f"was not ready in {limit} ({self.reason})", timed_out=True)
        if self.phase == "unhealthy" and now_s - self.since_s >= order.unhealthy_after_s:
            limit = format_duration(order.unhealthy_after_s)
            # A server that listens may only have been too busy with requests to pass.
            busy = "if it was busy with requests, raise unhealthy_after" if self.listening else ""
            cause = f"failed its checks for {limit} ({self.reason})"
            return Failure(cause=cause, remedy="; ".join(filter(None, (self.remedy, busy))))
        return None

    def pause_s(self, now_s: float, interval_s: float) -> float:
        """The time until the next check. It is short during a start, as a request may wait."""
        if self.phase != "starting":
            in_doubt = self.phase == "healthy" and self.failed
            return interval_s / 4 if in_doubt else interval_s
        if now_s - self.since_s < 3:
            return 0.01
        return 0.05 if self.listening else 0.025  # A server that listens may log every check.

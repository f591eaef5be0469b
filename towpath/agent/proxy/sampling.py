"""When to sample the proxy's traffic: often while a drain waits on the answer, seldom when idle."""

import math

from towpath.wire.proxy import Sample

QUICKEST_S = 0.02
DRAINING_S = 0.25
BUSY_S = 0.5
IDLE_AFTER_S = 0.5


def sample_interval_s(
    sample: Sample, *, draining: bool, since_removal_s: float, resting_s: float
) -> float:
    if sample.busy or sample.known:
        # Most requests end moments after their target is removed, but a stream may take minutes.
        interval_s = min(max(QUICKEST_S, since_removal_s / 2), BUSY_S)
    elif sample.active or sample.arrived or sample.groups:
        interval_s = BUSY_S
    else:
        interval_s = resting_s
    if draining:
        interval_s = min(interval_s, DRAINING_S)
    return min(interval_s, resting_s)


class Sampling:
    """The last sample, and the time at which the next one is due."""

    def __init__(self, now: float) -> None:
        self.last = Sample()
        self.due_at = 0.0
        self.failures = 0
        """How many samples in a row have failed."""
        self._sampled_at = self._reported_at = 0.0
        self._removed_at = self._active_at = now

    @property
    def idle(self) -> bool:
        return self._sampled_at - self._active_at >= IDLE_AFTER_S

    def hurry(self) -> None:
        self.due_at = min(self.due_at, self._sampled_at + 2 * QUICKEST_S)

    def note_removal(self, now: float) -> None:
        self.due_at, self._removed_at = 0, now

    def begin(self, now: float) -> None:
        self._sampled_at, self.due_at = now, math.inf

    def failed(self, retry_at: float) -> None:
        self.due_at = retry_at
        self.failures += 1

    def take(self, sample: Sample, now: float) -> bool:
        """Keep a sample, and return whether the controller should get it before the heartbeat."""
        before, self.last, self._sampled_at, self.failures = self.last, sample, now, 0
        if sample.active or sample.arrived:
            self._active_at = now
        urgent = bool(
            _waiting_apps(sample) - _waiting_apps(before)
            or bool(sample.groups) != bool(before.groups)
            or (sample.groups and now - self._reported_at >= BUSY_S)
        )
        if urgent:
            self._reported_at = now
        return urgent

    def schedule(self, now: float, took_s: float, *, draining: bool, resting_s: float) -> None:
        interval_s = sample_interval_s(
            self.last,
            draining=draining,
            since_removal_s=now - self._removed_at,
            resting_s=resting_s,
        )
        # Sampling a large proxy may take a fifth of the time at most. A call of `hurry` during the
        # sample has already set an earlier time, which wins.
        self.due_at = min(self.due_at, now + max(interval_s, min(4 * took_s, 1)))


def _waiting_apps(sample: Sample) -> set[str]:
    return {key.partition("/")[0] for key, measured in sample.groups.items() if measured.waiting}

"""How many replicas a load needs: up at once, down after a delay."""

import math
from dataclasses import dataclass

from towpath.spec.app import Autoscaling


@dataclass(frozen=True)
class Autoscaler:
    """What the autoscaler keeps from one decision to the next."""

    need: int
    """Replicas that the last figures asked for."""
    busy: bool
    active_at: float
    peaks: tuple[tuple[int, float], ...] = ()
    """Earlier, higher needs, each with the time when it ended. The oldest is the highest."""

    def next_change(self, config: Autoscaling) -> float:
        """When the count would fall if the load stayed as it is."""
        times = [ended + config.scale_down_after for _, ended in self.peaks[:1]]
        if config.min == 0 and not self.busy:
            times.append(self.active_at + config.idle_after)
        return min(times, default=math.inf)


def autoscale(
    config: Autoscaling,
    count: int,
    memory: Autoscaler | None,
    *,
    load: int,
    certain: bool,
    now: float,
) -> tuple[int, Autoscaler]:
    """The new count, and what to remember.

    `load` is running plus waiting requests. It does not depend on the count, so replicas that are
    slow to start cannot make the count run away. Unless `certain`, the load may be higher.
    """
    memory = memory or Autoscaler(count, False, now)
    least = max(config.min, min(count, 1))
    target = config.target_ongoing_requests
    # The load is capped before it is divided, so that a huge report cannot overflow.
    need = min(max(math.ceil(min(load, config.max * target) / target), least), config.max)
    if not certain:
        need = max(need, count)
    busy = load > 0 or not certain
    active_at = now if busy or memory.busy else memory.active_at
    if config.min == 0 and not busy and now >= active_at + config.idle_after:
        return 0, Autoscaler(0, False, active_at)

    earlier = [peak for peak in memory.peaks if peak[0] > memory.need] + [(memory.need, now)]
    peaks = tuple(
        (level, ended)
        for level, ended in earlier
        if level > need and now < ended + config.scale_down_after
    )
    kept = min(peaks[0][0], count) if peaks else 0
    return min(max(need, kept), config.max), Autoscaler(need, busy, active_at, peaks)

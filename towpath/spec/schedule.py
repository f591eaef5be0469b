"""Cron schedules. As in Debian's cron, a time that the clocks skip or repeat comes exactly once."""

from datetime import datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

from cronsim import CronSim


@lru_cache(maxsize=1024)
def next_tick(schedule: str, timezone: str, after: float) -> float:
    """Raises `CronSimError` for a bad schedule, and `StopIteration` for one that never comes."""
    ticks = CronSim(schedule, datetime.fromtimestamp(after, ZoneInfo(timezone)))
    return next(time for tick in ticks if (time := tick.timestamp()) > after)

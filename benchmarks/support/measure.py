"""Clocks and gauges that the benchmarks share."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from tests.harness import web

MIB = 2**20


def until(condition: Callable[[], object], pause_s: float = 0.0005, limit_s: float = 120) -> None:
    """Ask without easing off, so that the moment is known closely."""
    deadline = time.monotonic() + limit_s
    while time.monotonic() < deadline:
        with suppress(OSError, AssertionError):
            if condition():
                return
        time.sleep(pause_s)
    raise TimeoutError(f"Nothing happened in {limit_s:g} s")


def until_served(url: str, pause_s: float = 0.0005) -> None:
    until(lambda: web.request("GET", url, timeout_s=5).status == 200, pause_s)


def seconds_of(*acts: Callable[[], object]) -> float:
    began = time.perf_counter()
    for act in acts:
        act()
    return time.perf_counter() - began


def cpu_s(processes: Sequence[psutil.Process]) -> float:
    """From the scheduler's own nanoseconds, as clock ticks are too coarse for an idle daemon."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def cpu_percent(processes: Sequence[psutil.Process], seconds: float) -> float:
    """Of one core."""
    before = cpu_s(processes)
    time.sleep(seconds)
    return (cpu_s(processes) - before) / seconds * 100


def memory_mib(processes: Sequence[psutil.Process]) -> float:
    """Resident, with shared pages counted in full for each process."""
    return sum(process.memory_info().rss for process in processes) / MIB

"""Waiting on conditions. Deadlines are generous, because a passing test never meets them."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
PATIENCE_S = float(os.environ.get("HARNESS_PATIENCE_S", 60))


def wait_for(
    condition: Callable[[], T],
    what: str = "a condition",
    *,
    timeout_s: float = PATIENCE_S,
    interval_s: float = 0.05,
    explain: Callable[[], str] = str,
) -> T:
    """The first true value of `condition`.

    A failed assertion, a missing key and a network error all mean "not yet".
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout_s
    pause_s = interval_s / 8
    while True:
        try:
            if last := condition():
                return last
        except (AssertionError, LookupError, OSError) as error:
            last = error
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout_s:g} s for {what}; last: {last!r}\n{explain()}")
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.5, interval_s)


def holds(condition: Callable[[], object], what: str, *, for_s: float) -> None:
    """Show that something does not happen, which no event can announce."""
    __tracebackhide__ = True
    deadline = time.monotonic() + for_s
    while time.monotonic() < deadline:
        assert condition(), f"No longer true: {what}"
        time.sleep(0.1)
    assert condition(), f"No longer true: {what}"

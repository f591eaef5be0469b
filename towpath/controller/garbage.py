"""Keeps the pauses of Python's garbage collector short.

A full collection stops every thread while it visits every object, which for 10,000 apps takes most
of a second. So the survivors of a slow one are frozen, and later collections pass them by. A frozen
object is still freed when its last reference goes. One that is left in a cycle waits for
`collect_frozen`.
"""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager

SLOW_S = 0.03
_FULL = 2


class Collector:
    def __init__(self) -> None:
        self._began = 0.0
        self._has_frozen = False

    @contextmanager
    def keeping_pauses_short(self) -> Iterator[None]:
        before = gc.get_threshold()
        # Young collections are rare, as few of thousands of waiting polls are garbage. Full ones
        # come soon after, so that not many objects gather for each.
        gc.set_threshold(10_000, 1, 1)
        gc.callbacks.append(self._on_collection)
        try:
            yield
        finally:
            gc.callbacks.remove(self._on_collection)
            gc.set_threshold(*before)

    def collect_frozen(self) -> None:
        """This is the one long pause. It costs a small cluster nothing, since that freezes none."""
        if self._has_frozen:
            gc.unfreeze()
            gc.collect()

    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start":
            self._began = time.thread_time()
        elif info["generation"] == _FULL and time.thread_time() - self._began > SLOW_S:
            gc.freeze()
            self._has_frozen = True

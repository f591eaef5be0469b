"""Who may touch the leader's state, and when.

Work that can take seconds runs in a thread, so that the event loop goes on answering requests and
renewing the lease. One side has the state at a time:

- Records are edited by the holder of `exclusive`, in `in_thread`.
- News, such as a report, is taken in on the event loop. While the thread has the state, the news
  waits in a queue and its sender does not.
- A short read runs on the event loop. During a large change it sees a snapshot from before it.
- A long read runs in a second thread, on a snapshot of its own.

Other code on the event loop may look up single keys in `state`, and must never iterate over it.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

import structlog

from towpath.controller.refusals import TryAgain
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.snapshot import snapshot

log = structlog.get_logger(__name__)
T = TypeVar("T")

NOT_LEADING = "This controller has just stopped leading; try again."
_SLICE_S = 0.01

# The threads outlive a term, so work of a term that has ended never runs beside the next one's.
_EDITOR = ThreadPoolExecutor(1, "editor")
_READER = ThreadPoolExecutor(1, "reader")


class SharedState:
    def __init__(self, state: ClusterState, after_news: Callable[[], None]) -> None:
        self.state = state
        self.ended = False
        self._after_news = after_news
        self._lock, self._long_read = asyncio.Lock(), asyncio.Lock()
        self._before_change: ClusterState | None = None
        self._thread_has_state = False
        self._news: deque[Callable[[ClusterState], None]] = deque()

    def tick(self) -> None:
        """Tell the state the time. For the thread, time stands still."""
        if not self._thread_has_state:
            self.state.advance(time.monotonic(), time.time())

    @asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        """The holder must not be cancelled, except by the end of the term."""
        async with self._lock:
            self._refuse_if_ended()
            self.tick()
            try:
                yield
            finally:
                self._before_change = None

    def let_readers_pass(self) -> None:
        """Called before a large change. Readers then need not wait for the end of `exclusive`."""
        self._before_change = snapshot(self.state)

    async def in_thread(self, work: Callable[[], T]) -> T:
        self._thread_has_state = True
        done = asyncio.get_running_loop().run_in_executor(_EDITOR, work)
        try:
            await asyncio.wait([done])
        except asyncio.CancelledError:
            self.ended = True  # The thread may go on, so the state is never given back.
            raise
        self._thread_has_state = False
        await self._catch_up()
        return done.result()

    def observe(self, news: Callable[[ClusterState], None]) -> None:
        """Take in news that edits no record, now or as soon as the thread is done."""
        self._news.append(news)
        # Taking one for each that comes keeps the order, and lets no queue grow during `_catch_up`.
        if not self._thread_has_state:
            self._take_oldest_news()

    async def read(self, view: Callable[[ClusterState], T]) -> T:
        """Sees only what is stored. `view` must be quick, and must edit nothing."""
        self._refuse_if_ended()
        if self._before_change:
            return view(self._before_change)
        async with self.exclusive():
            return view(self.state)

    async def read_all(self, view: Callable[[ClusterState], T]) -> T:
        """For a view of all apps, nodes or usage. Whatever it edits is thrown away."""
        async with self._long_read:
            in_thread = partial(asyncio.get_running_loop().run_in_executor, _READER)
            self._refuse_if_ended()
            if before := self._before_change:  # It does not change, so the thread can copy it.
                return await in_thread(lambda: view(snapshot(before)))
            return await in_thread(view, await self.read(snapshot))

    def _take_oldest_news(self) -> None:
        self.tick()
        try:
            self._news.popleft()(self.state)
        except Exception:
            log.exception("news could not be taken in")
        self._after_news()

    async def _catch_up(self) -> None:
        pause_at = time.monotonic() + _SLICE_S
        while self._news:
            self._take_oldest_news()
            if time.monotonic() > pause_at:
                await asyncio.sleep(0)
                pause_at = time.monotonic() + _SLICE_S

    def _refuse_if_ended(self) -> None:
        if self.ended:
            raise TryAgain(NOT_LEADING)

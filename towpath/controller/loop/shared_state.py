"""Who may touch the leader's state, and when.

Work that can take seconds runs in a thread, so that the event loop goes on answering requests and
renewing the lease. One side has the state at a time:

- Records are edited by the holder of `exclusive`, in `in_thread`.
- News, such as a report, is taken in on the event loop. While the thread has the state, the news
  waits in a queue and its sender does not.
- A short read runs on the event loop. Until a step has been stored, it sees a copy from before.
- A long read runs in a second thread, on a copy of its own.

Other code on the event loop may look up single keys in `state`, and must never iterate over it.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar

import structlog

from towpath.controller.loop.editor import Editor
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Effects
from towpath.controller.state.refusals import TryAgain

log = structlog.get_logger(__name__)
T = TypeVar("T")
News = Callable[[ClusterState], Effects]

NOT_LEADING = "This controller has just stopped leading; try again."
_SLICE_S = 0.01

# The threads outlive a term, so work of a term that has ended never runs beside the next one's.
_EDITOR = ThreadPoolExecutor(1, "editor")
_READER = ThreadPoolExecutor(1, "reader")


class SharedState:
    def __init__(self, editor: Editor, after_news: Callable[[], None]) -> None:
        self._editor = editor
        self.ended = False
        self._after_news = after_news
        self._lock, self._long_read = asyncio.Lock(), asyncio.Lock()
        self._before_change: ClusterState | None = None
        self._thread_has_state = False
        self._news: deque[News] = deque()

    def tick(self) -> None:
        """Tell the state the time. For the thread, time stands still."""
        if not self._thread_has_state:
            self._editor.advance(time.monotonic(), time.time())

    @asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        """The holder must not be cancelled, except by the end of the term."""
        async with self._lock:
            self._refuse_if_ended()
            self.tick()
            yield

    @contextmanager
    def unstored_changes(self) -> Iterator[None]:
        """Readers see a copy meanwhile, and so need not wait for the end of `exclusive`."""
        self._before_change = self._editor.state.copy()
        try:
            yield
        finally:
            self._before_change = None

    async def in_thread(self, work: Callable[[], T]) -> T:
        self._thread_has_state = True
        done = asyncio.get_running_loop().run_in_executor(_EDITOR, work)
        try:
            await asyncio.wait([done])
        except asyncio.CancelledError:
            # A thread cannot be cancelled and may still be writing, so the state is unusable.
            self.ended = True
            raise
        self._thread_has_state = False
        await self._catch_up()
        return done.result()

    def observe(self, news: News) -> None:
        """Take in news that edits no record, now or as soon as the thread is done."""
        self._news.append(news)
        # Taking one for each that comes keeps the order, and lets no queue grow during `_catch_up`.
        if not self._thread_has_state:
            self._take_oldest_news()

    async def read(self, view: Callable[[ClusterState], T]) -> T:
        """Sees only what is stored. `view` must be quick."""
        self._refuse_if_ended()
        if self._before_change:
            return view(self._before_change)
        async with self.exclusive():
            return view(self._editor.state)

    async def read_all(self, view: Callable[[ClusterState], T]) -> T:
        """For a view of all apps, nodes or usage."""
        async with self._long_read:
            self._refuse_if_ended()
            state = self._before_change or await self.read(ClusterState.copy)
            return await asyncio.get_running_loop().run_in_executor(_READER, view, state)

    def _take_oldest_news(self) -> None:
        self.tick()
        try:
            self._editor.take_news(self._news.popleft()(self._editor.state))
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

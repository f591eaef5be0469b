"""Feeds that change all the time, and so are drawn only once a second, and only while watched."""

import asyncio
import time

from towpath.controller.leader import Leader
from towpath.controller.publish.status import status
from towpath.controller.state.cluster_state import ClusterState
from towpath.wire.targets import LOAD, STATUS

PERIOD_S = 1.0
_UNWATCHED_S = 5.0


class SampledFeeds:
    def __init__(self, leader: Leader) -> None:
        self._leader = leader
        self._polled_at: dict[str, float] = {}
        self._watched = asyncio.Event()

    async def polled(self, key: str) -> None:
        """Called before each poll, so that the first one finds a current document."""
        if key == STATUS or key.startswith(f"{LOAD}/"):
            if key not in self._polled_at:
                await self._leader.read(lambda state: self._draw(state, key))
            self._polled_at[key] = time.monotonic()
            self._watched.set()

    async def run(self) -> None:
        while await self._watched.wait():
            await asyncio.sleep(PERIOD_S)
            await self._leader.read(self._draw_all)

    def _draw_all(self, state: ClusterState) -> None:
        for key, polled_at in list(self._polled_at.items()):
            if self._leader.feeds.waiters(key) or state.now < polled_at + _UNWATCHED_S:
                self._draw(state, key)
            else:
                del self._polled_at[key]
                self._leader.feeds.remove(key)
        if not self._polled_at:
            self._watched.clear()

    def _draw(self, state: ClusterState, key: str) -> None:
        if key == STATUS:
            document = status(state, with_output=False).document()
        else:
            view = state.app_views.get(key.removeprefix(f"{LOAD}/"))
            document = view.running() if view else {}
        self._leader.feeds.replace(key, document)

"""Feeds that change all the time, and so are rendered at intervals, and only while watched."""

import asyncio
import time
from typing import Any

from towpath.controller.loop.leader import Leader
from towpath.controller.nodes import load
from towpath.controller.publish.status import status
from towpath.controller.publish.status_cache import status_document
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
                await self._draw(key)
            self._polled_at[key] = time.monotonic()
            self._watched.set()

    async def run(self) -> None:
        took_s = 0.0
        while await self._watched.wait():
            # Drawing a large cluster slows every step, so it gets at most a third of the time.
            await asyncio.sleep(max(PERIOD_S, 2 * took_s))
            began_s = time.monotonic()
            for key in list(self._polled_at):
                polled_lately = time.monotonic() < self._polled_at[key] + _UNWATCHED_S
                if polled_lately or self._leader.feeds.waiters(key):
                    await self._draw(key)
                else:
                    del self._polled_at[key]
                    self._leader.feeds.remove(key)
            took_s = time.monotonic() - began_s
            if not self._polled_at:
                self._watched.clear()

    async def _draw(self, key: str) -> None:
        feeds = self._leader.feeds
        if key == STATUS:
            await self._leader.read_all(lambda state: feeds.replace(key, self._status(state)))
        else:
            app = key.removeprefix(f"{LOAD}/")
            found = await self._leader.read(lambda state: load.LOAD.of(state, app))
            feeds.replace(key, dict(found.running()))

    def _status(self, state: ClusterState) -> dict[str, Any]:
        document = status_document(state, status(state, with_output=False))
        if trouble := self._leader.trouble:
            document["notes"].append(trouble)
        return document

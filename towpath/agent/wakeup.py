"""How the agent's loops rest, and how they speak of a fault that lasts."""

import asyncio
from contextlib import suppress

import structlog

log = structlog.get_logger()


class Wakeup(asyncio.Event):
    async def rest(self, timeout_s: float | None = None) -> None:
        """Wait until set, or for the timeout; then be ready to be set again."""
        if not self.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await self.wait()
        self.clear()


class Trouble:
    """A fault that is retried: logged when it begins, changes and ends, and not at every try."""

    def __init__(self, began: str, ended: str) -> None:
        self.sentence: str | None = None
        self._began, self._ended = began, ended
        self._told: set[str] = set()

    def note(self, sentence: str) -> None:
        self.sentence = sentence
        # Several controllers fail in turn, each in its own words.
        if sentence not in self._told and len(self._told) < 20:
            self._told.add(sentence)
            log.warning(self._began, cause=sentence)

    def clear(self) -> None:
        if self.sentence is not None:
            self.sentence = None
            self._told.clear()
            log.info(self._ended)

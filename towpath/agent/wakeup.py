"""Two helpers for the agent's loops: waiting for work, and logging a fault that persists."""

import asyncio

import structlog

from towpath.system.tasks import wait_at_most

log = structlog.get_logger()


class Wakeup(asyncio.Event):
    async def rest(self, timeout_s: float | None = None) -> None:
        """Wait until the event is set or the timeout has passed, and then clear it."""
        if not self.is_set():
            await wait_at_most(timeout_s, self.wait())
        self.clear()


class Trouble:
    """A fault that is retried: logged when it begins, changes and ends, and not at every try."""

    def __init__(self, began: str, ended: str) -> None:
        self.sentence: str | None = None
        self._began, self._ended = began, ended
        self._logged: set[str] = set()

    def note(self, sentence: str) -> None:
        self.sentence = sentence
        # Each distinct message is logged once. Retries may alternate between several controllers.
        if sentence not in self._logged and len(self._logged) < 20:
            self._logged.add(sentence)
            log.warning(self._began, cause=sentence)

    def clear(self) -> None:
        if self.sentence is not None:
            self.sentence = None
            self._logged.clear()
            log.info(self._ended)

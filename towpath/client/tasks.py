"""Private. The owner of what a client does in the background."""

import asyncio
from collections.abc import Coroutine
from typing import Any

Work = Coroutine[Any, Any, None]


class Tasks:
    def __init__(self) -> None:
        self._endless: set[asyncio.Task[None]] = set()
        self._brief: set[asyncio.Task[None]] = set()

    def keep(self, work: Work) -> asyncio.Task[None]:
        """Work that is cancelled when the client closes."""
        return _start(work, self._endless)

    def finish(self, work: Work) -> asyncio.Task[None]:
        """Work with a deadline of its own, which the client waits for when it closes."""
        return _start(work, self._brief)

    async def close(self) -> None:
        while tasks := self._endless | self._brief:
            for task in self._endless:
                task.cancel()
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)


def _start(work: Work, tasks: set[asyncio.Task[None]]) -> asyncio.Task[None]:
    task = asyncio.create_task(work)
    tasks.add(task)
    task.add_done_callback(tasks.discard)
    return task

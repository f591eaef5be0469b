"""Private. A client's background tasks."""

import asyncio
from collections.abc import Coroutine
from typing import Any

Work = Coroutine[Any, Any, None]


class Tasks:
    def __init__(self) -> None:
        self._cancellable: set[asyncio.Task[None]] = set()
        self._awaited: set[asyncio.Task[None]] = set()

    def start_cancellable(self, work: Work) -> asyncio.Task[None]:
        """Work that is cancelled when the client closes."""
        return _start(work, self._cancellable)

    def start_awaited(self, work: Work) -> asyncio.Task[None]:
        """Work with a deadline of its own, which the client waits for when it closes."""
        return _start(work, self._awaited)

    async def close(self) -> None:
        while tasks := self._cancellable | self._awaited:
            for task in self._cancellable:
                task.cancel()
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)


def _start(work: Work, tasks: set[asyncio.Task[None]]) -> asyncio.Task[None]:
    task = asyncio.create_task(work)
    tasks.add(task)
    task.add_done_callback(tasks.discard)
    return task

"""Ways of waiting that asyncio has no single call for."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


async def first_of(*steps: Awaitable[T]) -> T:
    """The result or error of the step that ends first; in a tie, of the earlier argument.

    The other steps are cancelled, and have ended when this returns.
    """
    tasks = [asyncio.ensure_future(step) for step in steps]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return min(done, key=tasks.index).result()


async def wait_at_most(seconds: float | None, step: Awaitable[object]) -> None:
    """Wait until the step ends, or cancel it after this long. Running out of time is no error."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await step


async def in_daemon_thread(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, for slow work that must not keep the process from exiting."""
    future = Future[T]()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)

"""A long-running process: its event loop, its signals and what it tells systemd."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, TypeVar

import uvloop

from towpath.config.settings import DaemonSettings
from towpath.system import systemd
from towpath.system.logs import configure_logging


class Daemon(Protocol):
    async def wait(self) -> object: ...


D = TypeVar("D", bound=Daemon)


async def first_of(*steps: Coroutine[Any, Any, object]) -> int:
    """Run the steps until one ends, and cancel the rest. Return its index, or raise its error."""
    tasks = [asyncio.create_task(step) for step in steps]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
    return min(map(tasks.index, done))


class Signals:
    """Counts these signals as they arrive. Each call of `next` waits for one and consumes it."""

    def __init__(self, numbers: Iterable[signal.Signals]) -> None:
        self._received = asyncio.Semaphore(0)
        for number in numbers:
            asyncio.get_running_loop().add_signal_handler(number, self._received.release)

    async def next(self) -> None:
        await self._received.acquire()


def run_service(
    settings: DaemonSettings,
    body: Callable[[Signals], Awaitable[object]],
    numbers: Iterable[signal.Signals] = (signal.SIGINT, signal.SIGTERM),
) -> None:
    async def supervised() -> None:
        watchdog = asyncio.create_task(systemd.feed_watchdog())
        try:
            await body(Signals(numbers))
        finally:
            watchdog.cancel()

    configure_logging(settings.log_level, settings.log_format)
    uvloop.run(supervised())


def run_daemon(
    settings: DaemonSettings,
    daemon: AbstractAsyncContextManager[D],
    until: Callable[[D], Awaitable[object]] = lambda running: running.wait(),
) -> None:
    """A signal also ends a daemon that is still starting, as when it waits for its store."""

    async def serve() -> None:
        async with daemon as running:
            systemd.notify("READY=1")
            try:
                await until(running)
            finally:
                systemd.notify("STOPPING=1")

    run_service(settings, lambda signals: first_of(serve(), signals.next()))

"""A long-running process: its event loop, its signals and what it tells systemd."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

import uvloop

from towpath.config.settings import DaemonSettings
from towpath.system import systemd
from towpath.system.heap import limit_fragmentation
from towpath.system.logs import configure_logging
from towpath.system.tasks import first_of

D = TypeVar("D")
Signals = asyncio.Queue[signal.Signals]


def catch(numbers: Iterable[signal.Signals]) -> Signals:
    """From now on these signals do not end the process, but arrive in the queue."""
    received = Signals()
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, received.put_nowait, number)
    return received


def run_service(
    settings: DaemonSettings,
    body: Callable[[Signals], Awaitable[object]],
    numbers: Iterable[signal.Signals] = (signal.SIGINT, signal.SIGTERM),
) -> None:
    async def supervised() -> None:
        watchdog = asyncio.create_task(systemd.feed_watchdog())
        try:
            await body(catch(numbers))
        finally:
            watchdog.cancel()

    limit_fragmentation()
    configure_logging(settings.log_level, settings.log_format)
    uvloop.run(supervised())


def run_daemon(
    settings: DaemonSettings,
    daemon: AbstractAsyncContextManager[D],
    until: Callable[[D], Awaitable[object]],
) -> None:
    """A signal also ends a daemon that is still starting, as when it waits for its store."""

    async def serve() -> None:
        async with daemon as running:
            systemd.notify("READY=1")
            try:
                await until(running)
            finally:
                systemd.notify("STOPPING=1")

    run_service(settings, lambda signals: first_of(serve(), signals.get()))

"""Ends a proxy that a signal or a debugger has stopped, since it cannot be asked to end."""

import asyncio
import os
import signal
from collections.abc import Iterator, Set
from contextlib import contextmanager

import psutil
import structlog

from towpath.system.process import ProcessId
from towpath.wire.proxy import Proxy

log = structlog.get_logger()

SLOW_CALL_S = 0.25


@contextmanager
def killing_if_frozen(proxy: Proxy) -> Iterator[None]:
    """While the block is slow to finish, check the proxy's processes and kill frozen ones."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def check(suspects: Set[ProcessId]) -> None:
        nonlocal timer
        frozen = _frozen(proxy.pid)
        # A process must be seen frozen twice. When a paused node resumes, the agent may run a
        # moment before its proxy does.
        for process in frozen & suspects:
            log.warning("killing a frozen proxy process", pid=process.pid)
            process.send(signal.SIGKILL)
        timer = loop.call_later(SLOW_CALL_S, check, frozen)

    timer = loop.call_later(SLOW_CALL_S, check, frozenset())
    try:
        yield
    finally:
        timer.cancel()


def _frozen(master: int | None) -> set[ProcessId]:
    # The built-in proxy runs inside the agent, whose child processes are replicas.
    if master is None or master == os.getpid():
        return set()
    try:
        pids = [master, *(worker.pid for worker in psutil.Process(master).children())]
        return {process for process in map(ProcessId.of, pids) if process and process.frozen}
    except (psutil.NoSuchProcess, OSError):  # The agent may lack the descriptors to read /proc.
        return set()

"""Ends a proxy that a signal or a debugger has stopped, since it cannot be asked to end."""

import os
import signal
from contextlib import suppress

import psutil
import structlog

from towpath.system.process import ProcessId

log = structlog.get_logger()


def kill_frozen(master: int | None) -> None:
    if master is None or master == os.getpid():  # The built-in proxy: our children are replicas.
        return
    with suppress(psutil.NoSuchProcess):
        workers = [worker.pid for worker in psutil.Process(master).children()]
        for process in map(ProcessId.of, [*workers, master]):
            if process and process.frozen:
                log.warning("killing a frozen proxy process", pid=process.pid)
                process.send(signal.SIGKILL)

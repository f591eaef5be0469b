"""One gateway process. It serves a socket that the agent opened, in the current directory.

Twice a second it saves its totals and checks whether the agent has deleted that socket's file. If
so, it stops accepting, finishes its requests however long they take, and exits.
"""

import asyncio
import gc
import os
import resource
import signal
import socket
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import uvloop

from towpath.gateway import files
from towpath.gateway.context import Context
from towpath.gateway.exchange import serve
from towpath.gateway.server import ClientConnection, Server
from towpath.system.files import write_private
from towpath.system.process import ProcessId

TICK_S = 0.5
LINGER_S = 20.0
"""How long a retiring worker waits for the proxy to close idle connections. If the worker closed
one first, a request might just be on its way."""
BACKLOG = 4096


class Gateway:
    def __init__(self, worker_id: str) -> None:
        directory = Path()
        self._path = files.worker_path(directory, worker_id)
        self._socket_file = directory / files.socket_name(files.generation_of(worker_id))
        self._context = Context(directory)
        self._server = Server(partial(serve, self._context))

    async def run(self, listener: socket.socket) -> None:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        loop.add_signal_handler(signal.SIGTERM, task.cancel)
        accepting = await loop.create_server(
            partial(ClientConnection, self._server), sock=listener, backlog=BACKLOG
        )
        try:
            while self._socket_file.exists():
                await self._tick()
            self._server.retiring = True
            await self._tick()  # Connections that the proxy has just made are still accepted.
            accepting.close()
            await self._finish_requests()
        finally:
            for connection in list(self._server.connections):
                connection.close()
            await asyncio.sleep(0)  # The cancelled requests count their usage.
            self._save()

    async def _finish_requests(self) -> None:
        last_busy = time.monotonic()
        while self._server.connections and time.monotonic() - last_busy < LINGER_S:
            await self._tick()
            if any(connection.busy for connection in self._server.connections):
                last_busy = time.monotonic()

    async def _tick(self) -> None:
        self._save()
        self._context.pool.drop_idle()
        self._context.providers.drop_idle()
        await asyncio.sleep(TICK_S)

    def _save(self) -> None:
        """On a full disk the totals stay in memory, and a later tick saves them."""
        totals = self._context.accounts.totals
        self._context.request_log.save(self._context.config.current().log_file_bytes)
        with suppress(OSError):
            os.utime(self._path)
        if totals.changed and (process := ProcessId.of(os.getpid())):
            saved = files.SavedWorker(process=process, counter=totals.snapshot())
            with suppress(OSError):
                write_private(self._path, saved.model_dump_json().encode(), durable=False)
                totals.changed = False


def main(worker_id: str, listener_fd: int) -> None:
    # Each request takes two descriptors, and the usual soft limit is 1,024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    worker = Gateway(worker_id)
    gc.freeze()  # Collections then pass over the imported modules.
    with suppress(asyncio.CancelledError):
        uvloop.run(worker.run(socket.socket(fileno=listener_fd)))

"""Accepting connections as fast as they come.

uvloop accepts one connection per turn of the loop. When a thousand agents reconnect at once, the
turns are long, and the last agents would be lost before they got in.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

import structlog

log = structlog.get_logger(__name__)


async def accept_all(
    listener: socket.socket, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()

    async def serve(connection: socket.socket) -> None:
        with suppress(OSError):  # The client hung up, or failed the TLS handshake.
            await loop.connect_accepted_socket(protocol, connection, ssl=tls)

    listener.setblocking(False)
    async with asyncio.TaskGroup() as handshakes:
        while True:
            try:
                handshakes.create_task(serve(listener.accept()[0]))
            except BlockingIOError:
                readable.clear()
                loop.add_reader(listener.fileno(), readable.set)
                try:
                    await readable.wait()
                finally:
                    loop.remove_reader(listener.fileno())
            except ConnectionAbortedError:
                continue
            except OSError as error:
                log.error("cannot accept", cause=error.strerror, remedy="raise the file limit")
                await asyncio.sleep(1)

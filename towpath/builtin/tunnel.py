"""Copies a WebSocket's bytes both ways after its handshake, without parsing them.

Frames, pings, compression and close codes thus stay between the client and the replica.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from aiohttp.base_protocol import BaseProtocol
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import StreamWriter
from aiohttp.web import RequestHandler


class _Pipe:
    """Takes the place of aiohttp's WebSocket parser, and writes what it is fed to `sink`."""

    def __init__(
        self, source: BaseProtocol, sink: BaseProtocol, progressed: Callable[[], None]
    ) -> None:
        self._source = source
        self._sink = sink
        self._progressed = progressed
        self._attention = asyncio.Event()

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self._progressed()
        if self._sink.transport and not self._sink.transport.is_closing():
            self._sink.transport.write(data)
        if self._sink.writing_paused and self._source.transport:
            self._source.transport.pause_reading()
            self._attention.set()
        return False, b""

    def feed_eof(self) -> None:
        self._attention.set()

    async def run(self) -> None:
        """Resume the source whenever the sink has caught up, until either is closed."""
        writer = StreamWriter(self._sink, asyncio.get_running_loop())
        while self._source.transport and self._sink.transport:
            self._source.transport.resume_reading()
            await self._attention.wait()
            self._attention.clear()
            try:
                await writer.drain()
            except ConnectionError:
                return


async def tunnel(
    client: RequestHandler, replica: ResponseHandler, progressed: Callable[[], None]
) -> None:
    """Returns when either side has closed."""
    up: Any = _Pipe(client, replica, progressed)
    down: Any = _Pipe(replica, client, progressed)
    client.set_parser(up)
    replica.set_parser(down, None)
    pipes = [asyncio.create_task(pipe.run()) for pipe in (up, down)]
    try:
        await asyncio.wait(pipes, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for pipe in pipes:
            pipe.cancel()

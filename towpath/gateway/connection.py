"""What the gateway's two kinds of HTTP/1.1 connection have in common.

They are written on httptools because aiohttp costs too much. With aiohttp 3.14's low-level server
and its client, the same work took 2.3 times the CPU for a request of 1 KB, and 1.9 times for a
streamed event. Those are medians of the process's CPU time, in alternating rounds of `h2load`
against `benchmarks/support/chat_server.py`.
"""

import asyncio
from collections.abc import Callable
from typing import cast

import httptools

from towpath.gateway.request import Headers


class Disconnected(Exception):
    """The connection closed in the middle of a message."""


class Connection(asyncio.Protocol):
    """Receives one message at a time. After an upgrade, all that follows counts as its body."""

    transport: asyncio.Transport
    _parser: httptools.HttpRequestParser | httptools.HttpResponseParser

    def __init__(self) -> None:
        self.whole = True
        """No more of the current message is to come."""
        self.upgraded = False
        self.source: Connection | None = None
        """The connection whose data is written to this one. It pauses while this one is full."""
        self._headers: Headers = []
        self._received: list[bytes] = []
        self._consume: Callable[[bytes], None] | None = None
        self._failure: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    async def read_body(self, consume: Callable[[bytes], None]) -> None:
        """Pass the body to `consume` as it arrives, starting now with what there is, if anything.

        The transport's callback calls `consume`, because waking a task for each event of a stream
        cost a third more CPU. Raises `Disconnected`, or whatever `consume` raises.
        """
        consume(self._take())
        self._consume = consume
        try:
            while self._failure or not self.whole:
                await self._wait()
        finally:
            self._consume = self._failure = None

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def _take(self) -> bytes:
        received, self._received = self._received, []
        return b"".join(received)

    async def _wait(self) -> None:
        if self._failure:
            raise self._failure
        self._waiter = self._loop.create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _on_bad_syntax(self, error: Exception) -> None:
        self.transport.abort()

    # Called by the transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            if self.upgraded:
                self._received.append(data)
            else:
                self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self.upgraded, self.whole = True, False
            self._received.append(data[upgrade.args[0] :])
        except httptools.HttpParserCallbackError:
            raise  # This is a bug of ours. The event loop logs it and closes the connection.
        except httptools.HttpParserError as error:
            self._on_bad_syntax(error)
        try:
            if self._consume:
                self._consume(self._take())
        except Exception as error:  # `read_body` raises it.
            self._consume, self._failure = None, error
        if self.whole or not self._consume:
            self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        if not self.whole:
            self._failure = Disconnected()
        self._wake()

    def pause_writing(self) -> None:
        if self.source:
            self.source.transport.pause_reading()

    def resume_writing(self) -> None:
        if self.source:
            self.source.transport.resume_reading()

    # Called by the parser

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value))

    def on_body(self, data: bytes) -> None:
        self._received.append(data)

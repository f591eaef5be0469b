"""Connections back to the proxy, each of which carries one request at a time."""

import asyncio
import errno
import itertools
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import httptools

from towpath.gateway.connection import Connection, Disconnected
from towpath.gateway.request import Headers

IDLE_S = 0.5
"""An idle connection is dropped long before the proxy's keep-alive timeout can race with it."""
CONNECT_S = 2.0
RETRY_S = 0.05
BATCH_PIECES = 4
"""The pieces of a request that one write sends. A head and a small, edited body make four."""


class Reply(NamedTuple):
    status: int
    headers: Headers
    fields: dict[bytes, bytes]
    """The last value of each header."""


class Upstream(Connection):
    _parser: httptools.HttpResponseParser

    def __init__(self) -> None:
        super().__init__()
        self.idle_since = 0.0
        self.timed_out = False
        self._parser = httptools.HttpResponseParser(self)
        self._unsent: Iterator[bytes] | None = None
        self._reply: Reply | None = None
        self._full = self._keep_alive = self._ends_at_close = False

    @property
    def reusable(self) -> bool:
        if self.transport.is_closing() or not (self.whole and self._keep_alive):
            return False
        return not (self._received or self._unsent or self.transport.get_write_buffer_size())

    async def send(self, head: bytes, body: Iterator[bytes]) -> Reply:
        """Returns the reply's head, which may come while the body is still being sent."""
        if self.transport.is_closing():  # It may have closed before `connect` returned.
            raise Disconnected
        self.whole, self._reply, self._unsent = False, None, itertools.chain([head], body)
        self._ends_at_close = False
        self._send_body()
        while self._reply is None:
            await self._wait()
        return self._reply

    def _send_body(self) -> None:
        while self._unsent and not self._full and not self.transport.is_closing():
            batch = list(itertools.islice(self._unsent, BATCH_PIECES))
            if len(batch) < BATCH_PIECES:
                self._unsent = None
            self.transport.writelines(batch)

    # Called by the transport

    def connection_lost(self, error: Exception | None) -> None:
        if isinstance(error, ConnectionError):
            # The proxy may refuse a request and close before it has read the body. The transport
            # stops reading when a write fails, but its socket is still open at this point.
            with suppress(OSError):
                descriptor = self.transport.get_extra_info("socket").fileno()
                while not self.whole and (data := os.read(descriptor, 2**16)):
                    self.data_received(data)
        self.whole |= self._ends_at_close and error is None
        super().connection_lost(error)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._full = True

    def resume_writing(self) -> None:
        super().resume_writing()
        self._full = False
        self._send_body()

    # Called by the parser

    def on_message_begin(self) -> None:
        self._headers = []
        if self.whole:  # No request asked for this message.
            self.transport.abort()

    def on_headers_complete(self) -> None:
        status, fields = self._parser.get_status_code(), dict(self._headers)
        if self._reply is None and (status >= 200 or status == 101):
            self._reply = Reply(status, self._headers, fields)
            self._keep_alive = self._parser.should_keep_alive()
            self._ends_at_close = not (
                b"content-length" in fields or b"transfer-encoding" in fields
            )

    def on_message_complete(self) -> None:
        self.whole = self._reply is not None


class Pool:
    idle_s = IDLE_S

    def __init__(self, address: str) -> None:
        self._address = address
        self._idle: list[Upstream] = []
        """The one that has been idle longest comes first."""

    def take(self) -> Upstream | None:
        while self._idle:
            upstream = self._idle.pop()
            if time.monotonic() - upstream.idle_since > self.idle_s:
                upstream.transport.abort()
            elif not upstream.transport.is_closing():
                return upstream
        return None

    def put(self, upstream: Upstream) -> None:
        """A connection whose reply has not ended is closed, which makes the proxy give it up."""
        if upstream.reusable:
            upstream.idle_since = time.monotonic()
            upstream.transport.resume_reading()
            self._idle.append(upstream)
        else:
            upstream.transport.abort()

    def drop_idle(self) -> None:
        oldest = time.monotonic() - self.idle_s
        while self._idle and self._idle[0].idle_since < oldest:
            self._idle.pop(0).transport.abort()

    async def connect(self) -> Upstream:
        """Raises `OSError` if the proxy stays out of reach. It may be restarting."""
        loop, deadline = asyncio.get_running_loop(), time.monotonic() + CONNECT_S
        while True:
            try:
                _, upstream = await loop.create_unix_connection(Upstream, self._address)
                if upstream.transport.is_closing():
                    raise ConnectionResetError(errno.ECONNRESET, "it closed the connection")
            except OSError:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(RETRY_S)
            else:
                return upstream

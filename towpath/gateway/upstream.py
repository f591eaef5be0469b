"""Connections back to the proxy, each of which carries one request at a time."""

import asyncio
import errno
import itertools
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol, cast

import httptools

from towpath.gateway.request import Headers

IDLE_S = 0.5
"""An idle connection is dropped long before the proxy's keep-alive timeout can race with it."""
CONNECT_S = 2.0
RETRY_S = 0.05
BATCH_PIECES = 4
"""The pieces of a request that one write sends. A head and a small, edited body make four."""


class ReplyHandler(Protocol):
    def on_reply_head(self, status: int, headers: Headers) -> None: ...
    def on_reply_data(self, data: bytes) -> None:
        """Called after each read, also if that brought none of the body."""

    def on_reply_end(self) -> None: ...
    def on_proxy_busy(self, busy: bool) -> None: ...
    def on_proxy_gone(self) -> None: ...


class Upstream(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, pool: "Pool") -> None:
        self.idle_since = 0.0
        self._pool = pool
        self._parser = httptools.HttpResponseParser(self)
        self._handler: ReplyHandler | None = None
        self._unsent: Iterator[bytes] | None = None
        self._headers: Headers = []
        self._received: list[bytes] = []
        self._busy = self._upgraded = self._ends_at_close = self._complete = self._reusable = False

    def send(self, handler: ReplyHandler, head: bytes, body: Iterator[bytes]) -> None:
        self._handler, self._unsent = handler, itertools.chain([head], body)
        self._send_body()

    def abort(self) -> None:
        """Close at once, which tells the proxy that the request is no longer wanted."""
        self._handler = self._unsent = None
        self.transport.abort()

    def _send_body(self) -> None:
        while self._unsent and not self._busy and not self.transport.is_closing():
            batch = list(itertools.islice(self._unsent, BATCH_PIECES))
            if len(batch) < BATCH_PIECES:
                self._unsent = None
            self.transport.writelines(batch)

    def _finish(self) -> None:
        """The connection is back in the pool before the handler hears, so that it can be reused."""
        handler, self._handler = self._handler, None
        sent = self._unsent is None and not self.transport.get_write_buffer_size()
        if self._reusable and sent and not self.transport.is_closing():
            self.transport.resume_reading()
            self._pool.put(self)
        else:
            self.abort()
        self._complete = self._reusable = False
        if handler:
            handler.on_reply_end()

    # Called by the transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._handler is None:  # No data is expected on an idle connection.
            self.abort()
        elif self._upgraded:
            self._received.append(data)
        else:
            self._parse(data)
        # All that one read brought is passed on together, which makes a busy stream cheaper.
        received, self._received = self._received, []
        if self._handler:
            self._handler.on_reply_data(b"".join(received))
        if self._complete and self._handler:
            self._finish()

    def _parse(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._upgraded = self._ends_at_close = True
            self._received.append(data[upgrade.args[0] :])
        except httptools.HttpParserCallbackError:
            raise  # This is a bug of ours. The event loop logs it and closes the connection.
        except httptools.HttpParserError:
            self._ends_at_close = self._reusable = False
            self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        if isinstance(error, ConnectionError):
            self._read_early_reply()
        handler, self._handler, self._unsent = self._handler, None, None
        if handler and self._ends_at_close and error is None:
            handler.on_reply_end()
        elif handler:
            handler.on_proxy_gone()

    def _read_early_reply(self) -> None:
        """The proxy may refuse a request and close before it has read the body.

        The transport stops reading when a write fails, but its socket is still open at this point.
        """
        with suppress(OSError):
            descriptor = self.transport.get_extra_info("socket").fileno()
            while self._handler and (data := os.read(descriptor, 2**16)):
                self.data_received(data)

    def pause_writing(self) -> None:
        self._busy = True
        if self._handler and self._upgraded:
            self._handler.on_proxy_busy(True)

    def resume_writing(self) -> None:
        self._busy = False
        if self._handler and self._upgraded:
            self._handler.on_proxy_busy(False)
        self._send_body()

    # Called by the parser

    def on_message_begin(self) -> None:
        self._headers = []

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if self._handler and (status >= 200 or status == 101):
            self._ends_at_close = not self._parser.should_keep_alive() and not any(
                name in (b"content-length", b"transfer-encoding") for name, _ in self._headers
            )
            self._handler.on_reply_head(status, self._headers)

    def on_body(self, data: bytes) -> None:
        self._received.append(data)

    def on_message_complete(self) -> None:
        self._complete = self._parser.get_status_code() >= 200
        self._reusable = self._parser.should_keep_alive()


class Pool:
    def __init__(self, path: str) -> None:
        self._path = path
        self._idle: list[Upstream] = []
        """The one that has been idle longest comes first."""

    def take(self) -> Upstream | None:
        while self._idle:
            upstream = self._idle.pop()
            if time.monotonic() - upstream.idle_since > IDLE_S:
                upstream.abort()
            elif not upstream.transport.is_closing():
                return upstream
        return None

    def put(self, upstream: Upstream) -> None:
        upstream.idle_since = time.monotonic()
        self._idle.append(upstream)

    def drop_idle(self) -> None:
        oldest = time.monotonic() - IDLE_S
        while self._idle and self._idle[0].idle_since < oldest:
            self._idle.pop(0).abort()

    async def connect(self) -> Upstream:
        """Raises `OSError` if the proxy stays out of reach. It may be restarting."""
        loop, deadline = asyncio.get_running_loop(), time.monotonic() + CONNECT_S
        while True:
            try:
                _, upstream = await loop.create_unix_connection(lambda: Upstream(self), self._path)
                if upstream.transport.is_closing():
                    raise ConnectionResetError(errno.ECONNRESET, "it closed the connection")
            except OSError:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(RETRY_S)
            else:
                return upstream

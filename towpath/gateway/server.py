"""A connection from the proxy, on which clients' requests arrive one at a time.

The proxy has already checked the requests' syntax and the size of their heads, and it enforces
the timeouts. It closes the connection when the client leaves, which cancels the request's task.
"""

import asyncio
from collections.abc import Awaitable, Callable
from http import HTTPStatus

import httptools

from towpath.gateway.connection import Connection
from towpath.gateway.errors import bad_request
from towpath.gateway.request import Request

DISCARD_S = 30.0
"""How long the rest of a refused request is read. A close could make the client miss the reply."""

_STATUS_LINES = {int(s): b"HTTP/1.1 %d %s\r\n" % (s, s.phrase.encode()) for s in HTTPStatus}


class Server:
    """What the connections of one worker share."""

    def __init__(self, handler: Callable[["ClientConnection", Request], Awaitable[None]]) -> None:
        self.handler = handler
        self.connections: set[ClientConnection] = set()
        self.retiring = False
        """Each reply then asks the proxy to close its connection."""


class ClientConnection(Connection):
    _parser: httptools.HttpRequestParser

    def __init__(self, server: Server) -> None:
        super().__init__()
        self.task: asyncio.Task[None] | None = None
        """Set from a request's head until the end of its reply."""
        self._server = server
        self._parser = httptools.HttpRequestParser(self)
        self._target = self._reply_head = b""
        self._chunked = self._last_reply = self._accepted = False
        self._discarding: asyncio.TimerHandle | None = None

    @property
    def busy(self) -> bool:
        return bool(self.task or not self.whole or self.transport.get_write_buffer_size())

    def reply(self, status: int, headers: bytes, body: bytes) -> None:
        self.start_reply(status, headers, len(body))
        self.write(b"" if self._parser.get_method() == b"HEAD" else body)

    def start_reply(self, status: int, headers: bytes, length: int | None) -> None:
        """The head is sent by the next `write`. The reply ends when the handler returns."""
        old_client = self._parser.get_http_version() == "1.0"
        self._last_reply = (
            old_client
            or self._server.retiring
            or self.upgraded
            or not self._parser.should_keep_alive()
        )
        self._accepted = status == 101
        self._chunked = length is None and not (old_client or self._accepted)
        if self._chunked:
            headers += b"transfer-encoding: chunked\r\n"
        elif length is not None and status != 204:
            headers += b"content-length: %d\r\n" % length
        if self._accepted:
            headers += b"connection: upgrade\r\nupgrade: websocket\r\n"
        elif self._last_reply:
            headers += b"connection: close\r\n"
        line = _STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status
        self._reply_head = b"%s%s\r\n" % (line, headers)

    def write(self, data: bytes) -> None:
        if data and self._chunked:
            data = b"%x\r\n%s\r\n" % (len(data), data)
        if self._reply_head:
            data, self._reply_head = self._reply_head + data, b""
        super().write(data)

    def close(self) -> None:
        """What was written is still sent. A reply that has not ended shows as cut short."""
        self.transport.close()
        if self.task:
            self.task.cancel()

    async def _serve(self, request: Request) -> None:
        try:
            await self._server.handler(self, request)
        except BaseException:
            self.transport.close()
            raise
        finally:
            self.task, self.source, self._received = None, None, []
        if self._chunked:
            super().write(b"0\r\n\r\n")
        if not self.whole and not self.upgraded:
            self._discarding = self._loop.call_later(DISCARD_S, self.close)
        elif self._last_reply:
            self.close()

    def _on_bad_syntax(self, error: Exception) -> None:
        """HAProxy accepts more than the parser does, and would turn a bare close into a 502."""
        if not (self.task or self._discarding or self.transport.is_closing()):
            body = bad_request(f"The request's head is not valid ({error}); correct it.").body()
            headers = b"content-type: application/json\r\nconnection: close\r\n"
            self.transport.write(
                b"%s%scontent-length: %d\r\n\r\n%s" % (_STATUS_LINES[400], headers, len(body), body)
            )
        self.close()

    # Called by the transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._server.connections.add(self)

    def data_received(self, data: bytes) -> None:
        if self.upgraded and not self._accepted:  # A WebSocket's client must wait for the 101.
            self.close()
        else:
            super().data_received(data)

    def eof_received(self) -> None:
        self.close()

    def connection_lost(self, error: Exception | None) -> None:
        self._server.connections.discard(self)
        self.close()

    # Called by the parser

    def on_message_begin(self) -> None:
        self._target, self._headers, self.whole = b"", [], False

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_headers_complete(self) -> None:
        if self.task or self.transport.is_closing():  # Neither proxy pipelines requests.
            self.close()
            return
        request = Request(self._parser.get_method(), self._target, self._headers)
        self._headers = []  # Trailers arrive as headers do, and must not join the request's.
        self.task = self._loop.create_task(self._serve(request))

    def on_body(self, data: bytes) -> None:
        if self.task:
            self._received.append(data)

    def on_message_complete(self) -> None:
        self.whole = True
        if self._discarding:
            self._discarding.cancel()
            self._discarding = None
            if self._last_reply:
                self.close()

"""A connection from the proxy, on which clients' requests arrive one at a time.

The proxy has already checked the requests' syntax and the size of their heads, and it enforces
the timeouts. It closes the connection when the client leaves.
"""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import Protocol, cast

import httptools

from towpath.gateway.errors import bad_request
from towpath.gateway.request import Headers, Request

DISCARD_S = 30.0
"""How long the rest of a refused request is read. A close could make the client miss the reply."""

_STATUS_LINES = {int(s): b"HTTP/1.1 %d %s\r\n" % (s, s.phrase.encode()) for s in HTTPStatus}


class RequestHandler(Protocol):
    """What a connection tells about one request. After the reply has ended, it tells nothing."""

    def on_head(self) -> None: ...
    def on_body(self, data: bytes) -> None: ...
    def on_body_end(self) -> None: ...
    def on_tunnel_data(self, data: bytes) -> None: ...
    def on_client_busy(self, busy: bool) -> None: ...
    def on_client_gone(self) -> None: ...


class Server:
    """What the connections of one worker share."""

    def __init__(self, handler: Callable[["ClientConnection", Request], RequestHandler]) -> None:
        self.handler = handler
        self.connections: set[ClientConnection] = set()
        self.retiring = False
        """Each reply then asks the proxy to close its connection."""


class ClientConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, server: Server) -> None:
        self.handler: RequestHandler | None = None
        """Set from a request's head until the end of its reply."""
        self._server = server
        self._parser = httptools.HttpRequestParser(self)
        self._target = self._reply_head = b""
        self._headers: Headers = []
        self._receiving = self._upgraded = self._chunked = self._last_reply = False
        self._discarding: asyncio.TimerHandle | None = None

    @property
    def busy(self) -> bool:
        return bool(self.handler or self._receiving or self.transport.get_write_buffer_size())

    # The reply

    def reply(self, status: int, headers: bytes, body: bytes) -> None:
        self.start_reply(status, headers, len(body))
        self.write(b"" if self._parser.get_method() == b"HEAD" else body)
        self.end_reply()

    def start_reply(self, status: int, headers: bytes, length: int | None) -> None:
        """The head is sent by the next `write`, together with its data."""
        old_client = self._parser.get_http_version() == "1.0"
        self._last_reply = (
            old_client
            or self._server.retiring
            or self._parser.should_upgrade()
            or not self._parser.should_keep_alive()
        )
        self._chunked = length is None and not old_client
        if self._chunked:
            headers += b"transfer-encoding: chunked\r\n"
        elif length is not None and status != HTTPStatus.NO_CONTENT:
            headers += b"content-length: %d\r\n" % length
        if self._last_reply:
            headers += b"connection: close\r\n"
        line = _STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status
        self._reply_head = b"%s%s\r\n" % (line, headers)

    def start_tunnel(self, headers: bytes) -> None:
        self._chunked, self._last_reply = False, True
        upgrade = b"connection: upgrade\r\nupgrade: websocket\r\n"
        self._reply_head = b"%s%s%s\r\n" % (_STATUS_LINES[101], headers, upgrade)

    def write(self, data: bytes) -> None:
        if data and self._chunked:
            data = b"%x\r\n%s\r\n" % (len(data), data)
        if self._reply_head:
            data, self._reply_head = self._reply_head + data, b""
        self.transport.write(data)

    def end_reply(self) -> None:
        self.handler = None
        if self._chunked:
            self.transport.write(b"0\r\n\r\n")
        if self._receiving:
            self._discarding = asyncio.get_running_loop().call_later(DISCARD_S, self.close)
        elif self._last_reply:
            self.close()

    def close(self) -> None:
        """What was written is still sent. A reply that has not ended shows as cut short."""
        self.transport.close()
        self._drop_handler()

    def _drop_handler(self) -> None:
        handler, self.handler = self.handler, None
        if handler:
            handler.on_client_gone()

    # Called by the transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._server.connections.add(self)

    def data_received(self, data: bytes) -> None:
        if self._upgraded:
            if self.handler:
                self.handler.on_tunnel_data(data)
            return
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            self._upgraded = True
        except httptools.HttpParserCallbackError:
            raise  # This is a bug of ours. The event loop logs it and closes the connection.
        except httptools.HttpParserError as error:
            if not (self.handler or self._discarding or self.transport.is_closing()):
                self._refuse_head(error)
            self.close()

    def _refuse_head(self, error: Exception) -> None:
        """HAProxy accepts more than the parser does, and would turn a bare close into a 502."""
        body = bad_request(f"The request's head is not valid ({error}); correct it.").body()
        headers = b"content-type: application/json\r\nconnection: close\r\n"
        self.transport.write(
            b"%s%scontent-length: %d\r\n\r\n%s" % (_STATUS_LINES[400], headers, len(body), body)
        )

    def eof_received(self) -> None:
        self.close()

    def connection_lost(self, error: Exception | None) -> None:
        self._server.connections.discard(self)
        self._drop_handler()

    def pause_writing(self) -> None:
        if self.handler:
            self.handler.on_client_busy(True)

    def resume_writing(self) -> None:
        if self.handler:
            self.handler.on_client_busy(False)

    # Called by the parser

    def on_message_begin(self) -> None:
        self._target, self._headers, self._receiving = b"", [], True

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        if self.handler or self.transport.is_closing():  # Neither proxy pipelines requests.
            self.close()
            return
        request = Request(self._parser.get_method(), self._target, self._headers)
        self._headers = []  # Trailers arrive as headers do, and must not join the request's.
        self.handler = self._server.handler(self, request)
        self.handler.on_head()

    def on_body(self, data: bytes) -> None:
        if self.handler:
            self.handler.on_body(data)

    def on_message_complete(self) -> None:
        self._receiving = False
        if self.handler:
            self.handler.on_body_end()
        elif self._discarding:
            self._discarding.cancel()
            self._discarding = None
            if self._last_reply:
                self.close()

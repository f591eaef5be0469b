"""Accepts connections for an aiohttp server, so that no client can use up its descriptors.

It also accepts in bursts. uvloop's own server takes one connection per turn of the event loop,
and when a thousand agents reconnect at once, the last would time out before they were accepted.
"""

import asyncio
import socket
import ssl
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import structlog
from aiohttp import web
from aiohttp.http_exceptions import BadHttpMessage, LineTooLong

from towpath.system.descriptors import RETRY_S, file_limit
from towpath.system.handshakes import Handshakes
from towpath.system.http import BACKLOG, MAX_HEADER_BYTES
from towpath.system.serving import server_logger
from towpath.system.tasks import wait_at_most

log = structlog.get_logger(__name__)

LEAST_IDLE_S = 0.25
"""A connection that has been idle for less than this may be about to send its request."""
WARN_EVERY_S = 60.0
_TLS_HANDSHAKE = b"\x16"
LARGE_HEAD = "The request has too many headers, or too long a URL or header; send less."


@dataclass(frozen=True)
class Timeouts:
    first_request_s: float = 10
    """Time for a new connection to complete its TLS handshake and send a request's headers."""
    keep_alive_s: float = 75
    """Time to send each further request. Clients usually give up an idle connection sooner."""


class _Connection(web.RequestHandler):
    """aiohttp's protocol, which here tells its listener when it is idle and when it has closed."""

    def __init__(self, listener: "Listener", sock: socket.socket, timeouts: Timeouts) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(
            listener.server,
            loop=loop,
            keepalive_timeout=timeouts.keep_alive_s,
            logger=server_logger,
            access_log=None,  # type: ignore[arg-type]  # aiohttp documents None as "off".
            auto_decompress=False,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        self._listener, self._socket = listener, sock
        self.silence = loop.call_later(timeouts.first_request_s, self.hang_up)

    def hang_up(self) -> None:
        """Close the connection, even during a TLS handshake, as if the client had closed it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._listener._closed(self)
        super().connection_lost(exc)

    async def finish_response(self, *arguments: Any) -> Any:
        try:
            return await super().finish_response(*arguments)
        finally:
            self._listener._became_idle(self)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        too_many = isinstance(exc, BadHttpMessage) and exc.message.startswith("Too many headers")
        if too_many or isinstance(exc, LineTooLong):
            status, message = 431, f"{self._listener.large_head}\n"
        return super().handle_error(request, status, exc, message)


class Listener:
    """Serves `server` on `sock` until `close`, with at most `share` of the process's descriptors.

    At that limit, a new connection takes the place of the one that has been idle for longest. If
    all have a request, it waits in the kernel's backlog.

    With `tls`, the port takes both TLS and plain HTTP, and `server` decides who may use the latter.
    """

    def __init__(
        self,
        sock: socket.socket,
        server: web.Server,
        *,
        share: float,
        tls: Callable[[], ssl.SSLContext | None] | None = None,
        timeouts: Callable[[], Timeouts] = Timeouts,
        large_head: str = LARGE_HEAD,
    ) -> None:
        self.server, self.large_head = server, large_head
        self._socket, self._share, self._tls, self._timeouts = sock, share, tls, timeouts
        self._loop = asyncio.get_running_loop()
        self._open: set[_Connection] = set()
        self._idle_since: OrderedDict[_Connection, float] = OrderedDict()
        self._one_closed = asyncio.Event()
        self._handshakes = Handshakes()
        self._warn_at = 0.0
        self._make_request, server.request_factory = server.request_factory, self._began
        sock.setblocking(False)
        sock.listen(BACKLOG)
        self._accepting = asyncio.create_task(self._accept_all())

    async def close(self) -> None:
        """Stop accepting. Open connections are left to the server's own shutdown."""
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._socket.close()

    async def _accept_all(self) -> None:
        async with asyncio.TaskGroup() as starts:
            while True:
                await self._until_readable(self._socket)
                most = max(int(self._share * file_limit()), 1)
                if len(self._open) >= most:
                    await self._make_room(f"{len(self._open)} connections are open")
                try:
                    while len(self._open) < most:
                        sock = self._socket.accept()[0]
                        connection = _Connection(self, sock, self._timeouts())
                        self._open.add(connection)
                        self._became_idle(connection)
                        starts.create_task(self._start(connection, sock))
                except (BlockingIOError, ConnectionAbortedError):
                    continue
                except OSError as error:
                    await self._make_room(str(error.strerror))

    async def _until_readable(self, sock: socket.socket) -> None:
        readable, descriptor = asyncio.Event(), sock.fileno()
        self._loop.add_reader(descriptor, readable.set)
        try:
            await readable.wait()
        finally:
            self._loop.remove_reader(descriptor)

    async def _start(self, connection: _Connection, sock: socket.socket) -> None:
        try:
            tls = await self._context_for(sock)
            await self._loop.connect_accepted_socket(lambda: connection, sock, ssl=tls)
        except OSError:  # The client hung up, or failed the TLS handshake.
            self._closed(connection)

    async def _context_for(self, sock: socket.socket) -> ssl.SSLContext | None:
        """None for a client that speaks plain HTTP."""
        if self._tls is None:
            return None
        try:
            await self._until_readable(sock)
            if sock.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT) != _TLS_HANDSHAKE:
                return None
            await self._handshakes.admit(sock)
            if context := self._tls():
                return context
            raise ConnectionError("There is no certificate yet.")
        except BaseException:
            sock.close()
            raise

    async def _make_room(self, cause: str) -> None:
        now = self._loop.time()
        if now >= self._warn_at:
            self._warn_at = now + WARN_EVERY_S
            log.warning("new connections wait", cause=cause, remedy="raise the file limit")
        oldest = next(iter(self._idle_since), None)
        if oldest is not None and now - self._idle_since[oldest] >= LEAST_IDLE_S:
            del self._idle_since[oldest]
            oldest.hang_up()
        self._one_closed.clear()
        await wait_at_most(RETRY_S, self._one_closed.wait())

    def _began(self, *arguments: Any) -> web.BaseRequest:
        """aiohttp calls this to make each request, once it has read the headers."""
        request = self._make_request(*arguments)
        assert isinstance(request.protocol, _Connection)
        request.protocol.silence.cancel()
        self._idle_since.pop(request.protocol, None)
        return request

    def _became_idle(self, connection: _Connection) -> None:
        if connection in self._open:
            self._idle_since[connection] = self._loop.time()

    def _closed(self, connection: _Connection) -> None:
        connection.silence.cancel()
        self._open.discard(connection)
        self._idle_since.pop(connection, None)
        self._one_closed.set()

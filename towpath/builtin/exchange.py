"""One request for an app: held if need be, tried on servers, and its reply passed back."""

import random
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from yarl import URL

from towpath.builtin import headers
from towpath.builtin.attempt import Attempt
from towpath.builtin.context import Context
from towpath.builtin.routing import choose, stripped_prefix
from towpath.builtin.tunnel import tunnel
from towpath.wire.targets import GROUP_HEADER, KEY_HEADER

SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})
RETRY_PAUSE_S = 1.0


class OwnReply(Exception):
    """Raised to have the proxy answer a request itself, with an error."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


@dataclass
class LogEntry:
    """What the access log tells of a request, beyond the request itself."""

    request_id: str
    started: float
    app: str | None = None
    target: str | None = None
    address: str | None = None
    status: int | None = None
    """None if the client left before it got a reply."""
    retries: int = 0
    queue_s: float = 0
    reply_s: float | None = None
    body_bytes: int = 0


class Exchange:
    """aiohttp cancels `run` when the client goes, so an abandoned request reaches no replica."""

    def __init__(
        self, context: Context, request: web.BaseRequest, key: str, entry: LogEntry
    ) -> None:
        self._context = context
        self._request = request
        self._key = key
        self._entry = entry
        self._settings = context.options.settings
        self._prefix = stripped_prefix(context.table.routes[key].group)
        self._tried: set[str] = set()
        # A body that has arrived in full can be sent again. A streamed one can be read only once.
        self._body = request.content.read_nowait() if request.content.is_eof() else None
        self._upload_begun = False
        self._response: web.StreamResponse | None = None

    async def run(self) -> web.StreamResponse:
        with self._context.traffic.serving():
            try:
                return await self._try_servers()
            except OwnReply as own_reply:
                self._context.traffic.answered(self._key, own_reply.status)
                raise

    async def _try_servers(self) -> web.StreamResponse:
        unreachable: set[str] = set()
        while True:
            attempt = await self._next_attempt()
            if attempt.address in unreachable:
                # Every server has been tried. Wait for one to return or be replaced.
                unreachable.clear()
                await self._context.route_changed(self._key, RETRY_PAUSE_S)
                continue
            try:
                with self._context.traffic.trying(attempt):
                    async with attempt.watched():
                        return await self._relay(attempt)
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
                unreachable.add(attempt.address)
                own_reply, repeatable = OwnReply(503, "No replica could be reached."), True
            except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
                if self._response is not None:
                    return self._break_off(self._response)
                self._context.traffic.tried(attempt, failed=True)
                if isinstance(error, TimeoutError) and not attempt.was_cut:
                    raise OwnReply(504, "The replica did not answer in time.") from None
                own_reply = OwnReply(502, "The replica gave no valid answer.")
                repeatable = self._request.method in SAFE_METHODS and not self._upload_begun
            if not repeatable or self._entry.retries >= self._settings.retries:
                raise own_reply
            self._entry.retries += 1

    async def _next_attempt(self) -> Attempt:
        """Choose a server, holding the request while there is none.

        The caller must count the attempt before its next `await`. Otherwise the server could be
        removed, and reported as idle, just before it gets this request.
        """
        context, silence_s = self._context, self._settings.request_timeout
        while route := context.table.routes.get(self._key):
            if home := context.home_of(route):
                return Attempt(self._key, home, None, silence_s)
            running = context.traffic.running.get(self._key, Counter())
            if target := choose(route, self._tried, running, random.random):
                return Attempt(self._key, route.group.targets[target].address, target, silence_s)
            group, waiting = route.group, context.traffic.waiting[self._key]
            left_s = (group.hold_s or 0) - self._entry.queue_s
            if left_s <= 0:
                raise OwnReply(503, group.unavailable or "No replica is available.")
            # One request may always wait, or nothing would wake the app.
            if group.max_queued_requests is not None and waiting >= (
                group.max_queued_requests or 1
            ):
                raise OwnReply(503, "Too many requests are waiting.")
            await self._hold(left_s, first=not waiting)
        raise OwnReply(503, "The app has been removed.")

    async def _hold(self, timeout_s: float, *, first: bool) -> None:
        began = time.monotonic()
        try:
            with self._context.traffic.holding(self._key):
                if first:
                    self._context.notify()
                await self._context.route_changed(self._key, timeout_s)
        finally:
            self._entry.queue_s += time.monotonic() - began

    async def _relay(self, attempt: Attempt) -> web.StreamResponse:
        entry, began = self._entry, time.monotonic()
        entry.target, entry.address = attempt.target, attempt.address
        self._tried.add(attempt.target or attempt.address)
        async with await self._send(attempt) as reply:
            if reply.status == 101 and not headers.wants_websocket(self._request.headers):
                raise aiohttp.ClientPayloadError("The server switched protocols unasked.")
            if not headers.can_be_sent(reply.reason or "", reply.headers):
                raise aiohttp.ClientPayloadError("The reply's head has a control character.")
            entry.status, entry.reply_s = reply.status, time.monotonic() - began
            if attempt.target is not None:  # A forwarded request is counted by the home.
                self._context.traffic.tried(attempt, failed=reply.status >= 500)
                self._context.traffic.answered(self._key, reply.status, entry.reply_s)
            if reply.status == 101:
                return await self._switch(reply, attempt)
            return await self._pass_back(reply, attempt)

    async def _send(self, attempt: Attempt) -> aiohttp.ClientResponse:
        request, keys = self._request, self._context.options.keys
        client_ip = request.remote or ""
        outgoing = headers.for_replica(
            request.headers,
            client_ip=client_ip,
            trusted=headers.is_trusted(client_ip, self._settings.trusted_proxies),
            request_id=self._entry.request_id,
            prefix=self._prefix,
        )
        if attempt.target is None and keys:
            outgoing.update({GROUP_HEADER: self._key, KEY_HEADER: keys.peer})
        url = URL.build(
            scheme="http",
            authority=attempt.address,
            path=request.rel_url.raw_path.removeprefix(self._prefix) or "/",
            query_string=request.rel_url.raw_query_string,
            encoded=True,
        )
        return await self._context.session.request(
            request.method,
            url,
            headers=outgoing,
            data=self._upload(attempt) if self._body is None else self._body or None,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(sock_connect=self._settings.connect_timeout),
        )

    async def _upload(self, attempt: Attempt) -> AsyncIterator[bytes]:
        """aiohttp starts this only once it has connected, so a failed connect can be retried."""
        request, self._upload_begun = self._request, True
        expects = request.headers.get("expect", "").lower() == "100-continue"
        if expects and request.version >= aiohttp.HttpVersion11 and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        async for chunk in request.content.iter_any():
            attempt.progressed()
            yield chunk

    def _begin(self, reply: aiohttp.ClientResponse, response: web.StreamResponse) -> None:
        self._response = response
        response.set_status(reply.status, reply.reason)
        response.headers.extend(headers.end_to_end(reply.headers))
        response.headers[headers.REQUEST_ID] = self._entry.request_id
        # An HTTP/1.0 client knows no chunks: only a close can end a reply of unknown length.
        unframed = self._request.version < aiohttp.HttpVersion11 and reply.content_length is None
        if self._context.draining or unframed:
            response.force_close()

    async def _pass_back(
        self, reply: aiohttp.ClientResponse, attempt: Attempt
    ) -> web.StreamResponse:
        if reply.content.is_eof() and (body := reply.content.read_nowait()):
            whole = web.Response(body=body)  # Headers and body then go out in one write.
            self._begin(reply, whole)
            self._entry.body_bytes = len(body)
            return whole
        response = web.StreamResponse()
        self._begin(reply, response)
        await response.prepare(self._request)
        async for chunk in reply.content.iter_any():
            attempt.progressed()
            self._entry.body_bytes += len(chunk)
            await response.write(chunk)
        return response

    async def _switch(self, reply: aiohttp.ClientResponse, attempt: Attempt) -> web.StreamResponse:
        response = web.StreamResponse()
        self._begin(reply, response)
        response.headers.update(connection="upgrade", upgrade="websocket")
        response.force_close()
        await response.prepare(self._request)
        if reply.connection is not None and reply.connection.protocol is not None:
            await tunnel(self._request.protocol, reply.connection.protocol, attempt.progressed)
        return response

    def _break_off(self, response: web.StreamResponse) -> web.StreamResponse:
        """Drop the connection, so that the client cannot take half a reply for a whole one."""
        if self._request.transport:
            self._request.transport.abort()
        return response

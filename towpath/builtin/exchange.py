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
from towpath.builtin.routing import choose, stripped_prefix
from towpath.builtin.state import State
from towpath.builtin.tunnel import tunnel
from towpath.wire.targets import GROUP_HEADER, KEY_HEADER

SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})
RETRY_PAUSE_S = 1.0


class Refusal(Exception):
    """The proxy's own answer to a request."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


@dataclass
class Record:
    """What the access log tells of a request, beyond the request itself."""

    request_id: str
    started: float
    app: str | None = None
    target: str | None = None
    address: str | None = None
    status: int | None = None
    """None if the client left before it got one."""
    retries: int = 0
    queue_s: float = 0
    reply_s: float | None = None
    body_bytes: int = 0


class Exchange:
    """aiohttp cancels `run` when the client goes, so an abandoned request reaches no replica."""

    def __init__(self, state: State, request: web.BaseRequest, key: str, record: Record) -> None:
        self._state = state
        self._request = request
        self._key = key
        self._record = record
        self._settings = state.options.settings
        self._prefix = stripped_prefix(state.table.routes[key].group)
        self._tried: set[str] = set()
        # A body that has come whole can be sent again; one that streams cannot, once begun.
        self._body = request.content.read_nowait() if request.content.is_eof() else None
        self._upload_begun = False
        self._response: web.StreamResponse | None = None

    async def run(self) -> web.StreamResponse:
        with self._state.traffic.serving():
            try:
                return await self._try_servers()
            except Refusal as refusal:
                self._state.traffic.answered(self._key, refusal.status)
                raise

    async def _try_servers(self) -> web.StreamResponse:
        unreachable: set[str] = set()
        while True:
            attempt = await self._next_attempt()
            if attempt.address in unreachable:
                # No other is left. Give it time to come back, or the agent time to replace it.
                unreachable.clear()
                await self._state.route_changed(self._key, RETRY_PAUSE_S)
                continue
            try:
                with self._state.traffic.trying(attempt):
                    async with attempt.watched():
                        return await self._relay(attempt)
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
                unreachable.add(attempt.address)
                refusal, repeatable = Refusal(503, "No replica could be reached."), True
            except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
                if self._response is not None:
                    return self._break_off(self._response)
                self._state.traffic.tried(attempt, failed=True)
                if isinstance(error, TimeoutError) and not attempt.was_cut:
                    raise Refusal(504, "The replica did not answer in time.") from None
                refusal = Refusal(502, "The replica gave no valid answer.")
                repeatable = self._request.method in SAFE_METHODS and not self._upload_begun
            if not repeatable or self._record.retries >= self._settings.retries:
                raise refusal
            self._record.retries += 1

    async def _next_attempt(self) -> Attempt:
        """Nothing is awaited between the choice and its use, so `sync` never sees one half made."""
        state, silence_s = self._state, self._settings.request_timeout
        while route := state.table.routes.get(self._key):
            if home := state.home_of(route):
                return Attempt(self._key, home, None, silence_s)
            running = state.traffic.running.get(self._key, Counter())
            if target := choose(route, self._tried, running, random.random):
                return Attempt(self._key, route.group.targets[target].address, target, silence_s)
            group, waiting = route.group, state.traffic.waiting[self._key]
            left_s = (group.hold_s or 0) - self._record.queue_s
            if left_s <= 0:
                raise Refusal(503, group.unavailable or "No replica is available.")
            # One may always wait, or nothing would wake the app.
            if group.max_queued_requests is not None and waiting >= (
                group.max_queued_requests or 1
            ):
                raise Refusal(503, "Too many requests are waiting.")
            await self._hold(left_s, first=not waiting)
        raise Refusal(503, "The app has been removed.")

    async def _hold(self, timeout_s: float, *, first: bool) -> None:
        began = time.monotonic()
        try:
            with self._state.traffic.holding(self._key):
                if first:
                    self._state.notify()
                await self._state.route_changed(self._key, timeout_s)
        finally:
            self._record.queue_s += time.monotonic() - began

    async def _relay(self, attempt: Attempt) -> web.StreamResponse:
        record, began = self._record, time.monotonic()
        record.target, record.address = attempt.target, attempt.address
        self._tried.add(attempt.target or attempt.address)
        async with await self._send(attempt) as reply:
            if reply.status == 101 and not headers.wants_websocket(self._request.headers):
                raise aiohttp.ClientPayloadError("The server switched protocols unasked.")
            if not headers.can_be_sent(reply.reason or "", reply.headers):
                raise aiohttp.ClientPayloadError("The reply's head has a control character.")
            record.status, record.reply_s = reply.status, time.monotonic() - began
            if attempt.target is not None:  # A forwarded request is counted by the home.
                self._state.traffic.tried(attempt, failed=reply.status >= 500)
                self._state.traffic.answered(self._key, reply.status, record.reply_s)
            if reply.status == 101:
                return await self._switch(reply, attempt)
            return await self._pass_back(reply, attempt)

    async def _send(self, attempt: Attempt) -> aiohttp.ClientResponse:
        request, keys = self._request, self._state.options.keys
        client_ip = request.remote or ""
        outgoing = headers.for_replica(
            request.headers,
            client_ip=client_ip,
            trusted=headers.is_trusted(client_ip, self._settings.trusted_proxies),
            request_id=self._record.request_id,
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
        return await self._state.session.request(
            request.method,
            url,
            headers=outgoing,
            data=self._upload(attempt) if self._body is None else self._body or None,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(sock_connect=self._settings.connect_timeout),
        )

    async def _upload(self, attempt: Attempt) -> AsyncIterator[bytes]:
        """First run when a connection stands, so a failure to connect leaves the body unread."""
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
        response.headers[headers.REQUEST_ID] = self._record.request_id
        # An HTTP/1.0 client knows no chunks: only a close can end a reply of unknown length.
        unframed = self._request.version < aiohttp.HttpVersion11 and reply.content_length is None
        if self._state.draining or unframed:
            response.force_close()

    async def _pass_back(
        self, reply: aiohttp.ClientResponse, attempt: Attempt
    ) -> web.StreamResponse:
        if reply.content.is_eof() and (body := reply.content.read_nowait()):
            whole = web.Response(body=body)  # Headers and body then go out in one write.
            self._begin(reply, whole)
            self._record.body_bytes = len(body)
            return whole
        response = web.StreamResponse()
        self._begin(reply, response)
        await response.prepare(self._request)
        async for chunk in reply.content.iter_any():
            attempt.progressed()
            self._record.body_bytes += len(chunk)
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

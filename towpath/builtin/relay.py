"""Sends a client's request to one server, and passes that server's reply back."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from towpath.builtin import headers
from towpath.builtin.attempt import Attempt
from towpath.builtin.context import Context
from towpath.builtin.redirects import REDIRECTS, with_host, with_prefix
from towpath.builtin.tunnel import tunnel
from towpath.system.tls import client_context
from towpath.wire.endpoint import MODEL_HOST
from towpath.wire.proxy import Way


class OwnReply(Exception):
    """Raised to have the proxy answer a request itself, with an error."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status

    def response(self) -> web.Response:
        return web.Response(status=self.status, text=f"{self}\n")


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


class Relay:
    def __init__(self, context: Context, request: web.BaseRequest, entry: LogEntry) -> None:
        self.upload_begun = False
        self.response: web.StreamResponse | None = None
        """Set once a server's reply has begun to pass to the client."""
        self.added_headers: dict[str, str] = {}
        self._location: str | None = None
        """If set, it replaces the `Location` header of the reply."""
        self._context = context
        self._request = request
        self._entry = entry
        self._settings = context.options.settings
        # A body that has arrived in full can be sent again. A streamed one can be read only once.
        self._body = request.content.read_nowait() if request.content.is_eof() else None

    def outgoing_headers(self, prefix: str) -> CIMultiDict[str]:
        client_ip = self._request.remote or ""
        return headers.for_replica(
            self._request.headers,
            client_ip=client_ip,
            trusted=headers.is_trusted(client_ip, self._settings.trusted_proxies),
            request_id=self._entry.request_id,
            prefix=prefix,
        )

    def restore_location(
        self, reply: aiohttp.ClientResponse, prefix: str, outgoing: CIMultiDict[str]
    ) -> None:
        """Give the reply's Location the host name and the route prefix that the client used."""
        location, host = reply.headers.get("location"), self._request.headers.get("host", "")
        if location and host and outgoing.get("host") == MODEL_HOST:
            location = with_host(location, host)
        if location and prefix and reply.status in REDIRECTS:
            location = with_prefix(
                location,
                prefix=prefix,
                forwarded_prefix=outgoing["x-forwarded-prefix"],
                host_header=host,
                routes=self._context.table,
            )
        self._location = location

    @asynccontextmanager
    async def send(
        self,
        session: aiohttp.ClientSession,
        attempt: Attempt,
        path: str,
        outgoing: CIMultiDict[str],
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a reply whose head has arrived, and can be passed on."""
        request, began = self._request, time.monotonic()
        way, own = attempt.way or Way(attempt.address), self._context.options.credentials
        tls = client_context(own.ca, own.certificate) if own and way.tls_name else True
        url = URL.build(
            scheme="https" if way.tls_name else "http",
            authority=way.address,
            path=path,
            query_string=request.rel_url.raw_query_string,
            encoded=True,
        )
        async with session.request(
            request.method,
            url,
            headers=outgoing,
            data=self._upload(attempt) if self._body is None else self._body or None,
            allow_redirects=False,
            ssl=tls,
            server_hostname=way.tls_name or None,
            timeout=aiohttp.ClientTimeout(sock_connect=self._settings.connect_timeout),
        ) as reply:
            if reply.status == 101 and not headers.wants_websocket(request.headers):
                raise aiohttp.ClientPayloadError("The server switched protocols unasked.")
            if not headers.can_be_sent(reply.reason or "", reply.headers):
                raise aiohttp.ClientPayloadError("The reply's head has a control character.")
            self._entry.status, self._entry.reply_s = reply.status, time.monotonic() - began
            yield reply

    async def _upload(self, attempt: Attempt) -> AsyncIterator[bytes]:
        """aiohttp starts this only once it has connected, so a failed connect can be retried."""
        request, self.upload_begun = self._request, True
        expects = request.headers.get("expect", "").lower() == "100-continue"
        if expects and request.version >= aiohttp.HttpVersion11 and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        async for chunk in request.content.iter_any():
            attempt.progressed()
            yield chunk

    def _begin(self, reply: aiohttp.ClientResponse, response: web.StreamResponse) -> None:
        self.response = response
        response.set_status(reply.status, reply.reason)
        response.headers.extend(headers.end_to_end(reply.headers))
        response.headers.update({**self.added_headers, headers.REQUEST_ID: self._entry.request_id})
        if self._location is not None:
            response.headers["location"] = self._location
        # An HTTP/1.0 client knows no chunks: only a close can end a reply of unknown length.
        unframed = self._request.version < aiohttp.HttpVersion11 and reply.content_length is None
        if self._context.draining or unframed:
            response.force_close()

    async def pass_back(
        self, reply: aiohttp.ClientResponse, attempt: Attempt
    ) -> web.StreamResponse:
        if reply.status == 101:
            return await self._switch(reply, attempt)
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
        attempt.is_websocket = True
        response = web.StreamResponse()
        self._begin(reply, response)
        response.headers.update(connection="upgrade", upgrade="websocket")
        response.force_close()
        await response.prepare(self._request)
        if reply.connection is not None and reply.connection.protocol is not None:
            await tunnel(self._request.protocol, reply.connection.protocol, attempt.progressed)
        return response

    def break_off(self, response: web.StreamResponse) -> web.StreamResponse:
        """Drop the connection, so that the client cannot take half a reply for a whole one."""
        if self._request.transport:
            self._request.transport.abort()
        return response

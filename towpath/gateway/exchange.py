"""One request, from its head to the end of its reply.

It is one coroutine, which is cancelled if the client leaves. An `ApiError` raised anywhere in it
becomes the reply.
"""

import asyncio
import time
from contextlib import closing

from towpath.gateway import cors, replies
from towpath.gateway.connection import Disconnected
from towpath.gateway.context import Context
from towpath.gateway.errors import ApiError, from_proxy
from towpath.gateway.key_updates import take_keys
from towpath.gateway.listing import is_listing, listing
from towpath.gateway.metering import Meter
from towpath.gateway.outgoing import Outgoing, Refusal, prepare
from towpath.gateway.refusals import PROXY_ERROR, refusal_in
from towpath.gateway.request import Request
from towpath.gateway.server import ClientConnection
from towpath.gateway.spool import Spool
from towpath.gateway.upstream import Reply, Upstream
from towpath.wire.endpoint import KEYS_PATH
from towpath.wire.gateway import KeyGrant

RESEND_PAUSE_S = 0.05
MAX_PROXY_ERROR_BYTES = 4096

_JSON = b"content-type: application/json\r\n"
_KEYS_PATH = KEYS_PATH.encode()


async def serve(context: Context, client: ClientConnection, request: Request) -> None:
    await Exchange(context, client, request).run()


class Exchange:
    def __init__(self, context: Context, client: ClientConnection, request: Request) -> None:
        self._context, self._client, self._request = context, client, request
        self._config = context.config.current()
        self._cors = b""
        self._meter = Meter()
        self._received_at = 0.0

    async def run(self) -> None:
        client, request, config = self._client, self._request, self._config
        try:
            if request.path == _KEYS_PATH and not request.own_route:
                return await take_keys(self._context.directory, config, client, request)
            if cors.applies(request, config):
                self._cors = cors.reply_headers(request, config.origins)
                if request.method == b"OPTIONS":
                    return client.reply(204, self._cors + cors.preflight_headers(request), b"")
            grant = request.grant(config, time.time())
            if not request.own_route:
                request.check_path()
                if request.method in (b"GET", b"HEAD") and is_listing(request.path):
                    page = listing(config, grant, request.path)
                    return client.reply(200, self._cors + _JSON, page)
                request.check_method()
            self._check_size(int(request.fields.get(b"content-length", 0)))
            self._context.admit(grant)
            with closing(Spool(self._context.space)) as body:
                await self._receive(body)
                await self._forward(grant, body)
        except ApiError as error:
            self._refuse(error)
        except OSError as error:  # Only the spool lets one through.
            cause = f"This node has no room for the body ({error.strerror})"
            self._refuse(ApiError(503, f"{cause}; try again, or free its disk.", retry_after_s=1))

    def _refuse(self, error: ApiError) -> None:
        headers = self._cors + _JSON + error.headers()
        self._client.reply(error.status, headers, error.body(self._config.route))

    def _check_size(self, size: int) -> None:
        if size > (limit := self._config.max_body_bytes):
            raise ApiError(
                413, f"The body is over {limit} bytes; send less, or raise --gateway-max-body."
            )

    async def _receive(self, body: Spool) -> None:
        def keep(data: bytes) -> None:
            self._check_size(body.size + len(data))
            body.write(data)

        if self._request.fields.get(b"expect", b"").lower() == b"100-continue":
            self._client.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if not self._client.upgraded:
            await self._client.read_body(keep)
        self._received_at = time.monotonic()

    async def _forward(self, grant: KeyGrant, body: Spool) -> None:
        """Make attempts until one's reply is for the client, and count the request once."""
        refusals: list[Refusal] = []
        outgoing = prepare(self._request, body, self._config, grant, refusals)
        try:
            while refusal := await self._attempt(outgoing, body, refusals):
                refusals.append(refusal)
                await asyncio.sleep(RESEND_PAUSE_S)
                self._config = self._context.config.current()
                outgoing = prepare(self._request, body, self._config, grant, refusals)
        finally:
            tokens = self._meter.close()
            if outgoing.model:
                self._context.count(grant, outgoing.model, tokens)

    async def _attempt(
        self, outgoing: Outgoing, body: Spool, earlier: list[Refusal]
    ) -> Refusal | None:
        """Send the request to the proxy. Relay the reply, unless it calls for another attempt."""
        context = self._context
        try:
            upstream = context.pool.take() or await context.pool.connect()
        except OSError as error:
            cause = f"The gateway cannot reach its proxy ({error.strerror})."
            raise from_proxy(503, cause) from None
        try:
            reply = await upstream.send(outgoing.head, body.edited(outgoing.edits))
            if reply.status >= 400:
                if refusal := refusal_in(reply, outgoing, context.config.current(), earlier):
                    return refusal
                if PROXY_ERROR in reply.fields:
                    raise from_proxy(reply.status, await _sentence(upstream))
            await self._relay(upstream, reply, outgoing)
            return None
        except Disconnected:  # The request may have run, so it is not sent again.
            raise from_proxy(502, "The replica closed the connection without an answer.") from None
        finally:
            context.pool.put(upstream)

    async def _relay(self, upstream: Upstream, reply: Reply, outgoing: Outgoing) -> None:
        client, totals = self._client, self._context.totals
        meter = self._meter = replies.choose_meter(
            reply,
            self._context.space,
            outgoing.hide_usage,
            lambda: totals.count_first_token(outgoing.model, time.monotonic() - self._received_at),
        )
        headers = replies.relayed_headers(reply, self._request, self._config) + self._cors
        client.start_reply(reply.status, headers, replies.relayed_length(reply, meter))
        if self._request.method == b"HEAD":  # The parser would wait for the body.
            return client.write(b"")
        client.source, tunnel = upstream, None
        if reply.status == 101:
            upstream.source = client
            tunnel = asyncio.create_task(client.read_body(upstream.write))
        try:
            await upstream.read_body(lambda data: client.write(meter.feed(data)))
            client.write(meter.rest())
        except Disconnected:
            client.close()
        finally:
            if tunnel:
                tunnel.cancel()


async def _sentence(upstream: Upstream) -> str:
    text = bytearray()
    await upstream.read_body(lambda data: text.extend(data[: MAX_PROXY_ERROR_BYTES - len(text)]))
    return text.decode(errors="replace").strip()

"""One request, from its head to the end of its reply.

It is one coroutine, which is cancelled if the client leaves. An `ApiError` raised anywhere in it
becomes the reply.
"""

import asyncio
import time
from contextlib import closing
from functools import partial

from towpath.gateway import cors, replies
from towpath.gateway.body import measure
from towpath.gateway.connection import Disconnected
from towpath.gateway.context import Context
from towpath.gateway.counting.estimates import RequestSize
from towpath.gateway.counting.meters import Meter
from towpath.gateway.counting.reported import Tokens
from towpath.gateway.counting.websocket import WebSocketMeter
from towpath.gateway.errors import ApiError, from_proxy
from towpath.gateway.key_updates import take_keys
from towpath.gateway.listing import is_listing, listing
from towpath.gateway.outgoing import Cause, Outgoing, Refusal, prepare
from towpath.gateway.refusals import PROXY_ERROR, refusal_in
from towpath.gateway.request import ANYONE, Request
from towpath.gateway.server import ClientConnection
from towpath.gateway.spool import Spool
from towpath.gateway.upstream import Reply, Upstream
from towpath.wire.endpoint import KEYS_PATH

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
        self._grant = ANYONE
        self._body = Spool(context.space)
        self._meter = Meter()
        self._received_at = 0.0
        self._spent_all = False

    async def run(self) -> None:
        client, request, config = self._client, self._request, self._config
        try:
            if request.path == _KEYS_PATH and not request.own_route:
                return await take_keys(self._context.directory, config, client, request)
            if cors.applies(request, config):
                self._cors = cors.reply_headers(request, config.origins)
                if request.method == b"OPTIONS":
                    return client.reply(204, self._cors + cors.preflight_headers(request), b"")
            grant = self._grant = request.grant(config, time.time())
            if not request.own_route:
                request.check_path()
                if request.method != b"POST" and is_listing(request.path):
                    return client.reply(200, self._cors + _JSON, listing(config, grant, request))
            self._check_size(int(request.fields.get(b"content-length", 0)))
            self._context.accounts.admit(grant)
            with closing(self._body):
                await self._receive()
                await self._forward()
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

    async def _receive(self) -> None:
        def keep(data: bytes) -> None:
            self._check_size(self._body.size + len(data))
            self._body.write(data)

        if self._request.fields.get(b"expect", b"").lower() == b"100-continue":
            self._client.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if not self._client.upgraded:
            await self._client.read_body(keep)
        self._received_at = time.monotonic()

    def _request_size(self) -> RequestSize:
        return measure(self._body.contents(), self._request.content_type)

    async def _forward(self) -> None:
        """Make attempts until one's reply is for the client, and count the request once."""
        accounts, grant, reserved = self._context.accounts, self._grant, 0
        refusals: list[Refusal] = []
        outgoing = prepare(self._request, self._body, self._config, grant, refusals)
        if grant.tokens_per_day is not None and self._body.size:
            reserved = self._request_size().most
            await accounts.reserve(grant, reserved)
        try:
            while refusal := await self._attempt(outgoing, refusals):
                refusals.append(refusal)
                await asyncio.sleep(0 if refusal.cause is Cause.NO_USAGE else RESEND_PAUSE_S)
                self._config = self._context.config.current()
                outgoing = prepare(self._request, self._body, self._config, grant, refusals)
        finally:
            self._spend(outgoing, self._meter.close(), reserved)
            if outgoing.model:
                metered = type(self._meter) is not Meter
                accounts.totals.count_request(grant.name, outgoing.model, metered=metered)

    def _spend(self, outgoing: Outgoing, tokens: Tokens | None, reserved: int = 0) -> None:
        accounts = self._context.accounts
        self._spent_all = not accounts.spend(self._grant, tokens, reserved)
        if tokens and outgoing.model:
            accounts.totals.count_tokens(self._grant.name, outgoing.model, tokens)

    async def _attempt(self, outgoing: Outgoing, earlier: list[Refusal]) -> Refusal | None:
        """Send the request to the proxy. Relay the reply, unless it calls for another attempt."""
        context = self._context
        try:
            upstream = context.pool.take() or await context.pool.connect()
        except OSError as error:
            cause = f"The gateway cannot reach its proxy ({error.strerror})."
            raise from_proxy(503, cause) from None
        try:
            reply = await upstream.send(outgoing.head, self._body.edited(outgoing.edits))
            if reply.status >= 400:
                config = context.config.current()
                if refusal := refusal_in(reply, outgoing, self._config, config, earlier):
                    return refusal
                if PROXY_ERROR in reply.fields:
                    raise from_proxy(reply.status, await _sentence(upstream))
            await (self._tunnel if reply.status == 101 else self._relay)(upstream, reply, outgoing)
            return None
        except Disconnected:  # The request may have run, so it is not sent again.
            raise from_proxy(502, "The replica closed the connection without an answer.") from None
        finally:
            context.pool.put(upstream)

    async def _relay(self, upstream: Upstream, reply: Reply, outgoing: Outgoing) -> None:
        def count_first_token() -> None:
            seconds = time.monotonic() - self._received_at
            self._context.accounts.totals.count_first_token(outgoing.model, seconds)

        request, space = self._request, self._context.space
        self._meter = replies.choose_meter(
            reply, request, self._request_size, space, outgoing.hide_usage, count_first_token
        )
        await self._pass_on(upstream, reply)

    async def _tunnel(self, upstream: Upstream, reply: Reply, outgoing: Outgoing) -> None:
        def send(data: bytes) -> None:
            meter.count_sent(len(data))
            upstream.write(data)

        meter = self._meter = WebSocketMeter(self._context.space, partial(self._spend, outgoing))
        upstream.source = self._client
        sending = asyncio.create_task(self._client.read_body(send))
        try:
            await self._pass_on(upstream, reply)
        finally:
            sending.cancel()

    async def _pass_on(self, upstream: Upstream, reply: Reply) -> None:
        def pass_on(data: bytes) -> None:
            client.write(meter.feed(data))
            if self._spent_all:  # A WebSocket would otherwise go on past its key's limit.
                client.close()

        client, meter = self._client, self._meter
        headers = replies.relayed_headers(reply, self._request, self._config) + self._cors
        client.start_reply(reply.status, headers, replies.relayed_length(reply, meter))
        if self._request.method == b"HEAD":  # The parser would wait for the body.
            return client.write(b"")
        client.source = upstream
        try:
            await upstream.read_body(pass_on)
            client.write(meter.rest())
        except Disconnected:
            client.close()


async def _sentence(upstream: Upstream) -> str:
    text = bytearray()
    await upstream.read_body(lambda data: text.extend(data[: MAX_PROXY_ERROR_BYTES - len(text)]))
    return text.decode(errors="replace").strip()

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
from towpath.gateway.counting.bill import Bill
from towpath.gateway.counting.estimates import RequestSize
from towpath.gateway.counting.limits import has_shares
from towpath.gateway.counting.meters import Meter
from towpath.gateway.counting.reported import Tokens
from towpath.gateway.counting.websocket import WebSocketMeter
from towpath.gateway.destinations import stored
from towpath.gateway.destinations.stored import PROVIDER
from towpath.gateway.errors import ApiError, from_proxy
from towpath.gateway.files import Provider
from towpath.gateway.key_updates import take_keys
from towpath.gateway.listing import is_listing, listing
from towpath.gateway.outgoing import Cause, Outgoing, Refusal, prepare
from towpath.gateway.providers import messages
from towpath.gateway.providers.connections import no_answer, unreachable
from towpath.gateway.refusals import PROXY_ERROR, refusal_in
from towpath.gateway.request import ANYONE, Request, may_use
from towpath.gateway.rewriting import IdSealer, Replacer
from towpath.gateway.server import ClientConnection
from towpath.gateway.spool import Spool
from towpath.gateway.upstream import Reply, Upstream
from towpath.wire.endpoint import KEYS_PATH

RESEND_PAUSE_S = 0.05
MAX_PROXY_ERROR_BYTES = 4096
MAX_REASON_LENGTH = 800

_JSON = b"content-type: application/json\r\n"
_KEYS_PATH = KEYS_PATH.encode()


async def serve(context: Context, client: ClientConnection, request: Request) -> None:
    await Exchange(context, client, request).run()


class Exchange:
    def __init__(self, context: Context, client: ClientConnection, request: Request) -> None:
        self._context, self._client, self._request = context, client, request
        self._config = context.config.current()
        self._headers = b""
        """What any reply to this request has: CORS headers, and the state of the key's limits."""
        self._grant = ANYONE
        self._body = Spool(context.space)
        self._meter = Meter()
        self._bill = Bill(context.accounts, request)

    async def run(self) -> None:
        client, request, config = self._client, self._request, self._config
        entry, is_logged = self._bill.entry, True
        try:
            if request.path == _KEYS_PATH and not request.own_route:
                is_logged = False
                return await take_keys(self._context.directory, config, client, request)
            if (app := config.apps.get(request.own_route)) and app.provider:
                request.own_route = ""  # A link to a provider leads to the endpoint.
            if cors.applies(request, config):
                self._headers = cors.reply_headers(request, config.origins)
                if request.method == b"OPTIONS":
                    is_logged = False
                    return client.reply(204, self._headers + cors.preflight_headers(request), b"")
            grant = self._grant = request.grant(config, time.time())
            entry.key = grant.name
            if not request.own_route:
                request.check_path()
                if request.method != b"POST" and is_listing(request.path):
                    is_logged = False
                    return client.reply(200, self._headers + _JSON, listing(config, grant, request))
            self._check_size(int(request.fields.get(b"content-length", 0)))
            self._headers += self._context.accounts.admit(grant)
            with closing(self._body):
                await self._receive()
                await self._forward()
        except ApiError as error:
            self._refuse(error)
        except OSError as error:  # Only the spool lets one through.
            cause = f"This node has no room for the body ({error.strerror})"
            self._refuse(ApiError(503, f"{cause}; try again, or free its disk.", retry_after_s=1))
        finally:
            if is_logged:
                self._note_closed_fallback()
                entry.model = request.model and request.model[:256]
                self._context.request_log.add(self._bill.close())

    def _refuse(self, error: ApiError) -> None:
        headers = self._headers + _JSON + error.headers()
        self._client.reply(error.status, headers, error.body(self._config.route))
        self._bill.entry.status = error.status
        self._note(str(error))

    def _note(self, reason: str) -> None:
        entry = self._bill.entry
        entry.reason = f"{entry.reason or ''} {reason}".strip()[-MAX_REASON_LENGTH:]

    def _note_closed_fallback(self) -> None:
        entry = self._bill.entry
        if _is_failure(entry.status) and entry.served_by in self._config.models:
            for name in self._config.app_of(entry.served_by).fallback:
                if not may_use(self._grant, name):
                    self._note(f"The fallback {name} was skipped, as the key does not open it.")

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
        self._bill.received()

    def _request_size(self) -> RequestSize:
        return measure(self._body.contents(), self._request.content_type)

    def _prepare(self, refusals: list[Refusal]) -> Outgoing:
        is_resting = self._context.providers.is_resting
        return prepare(self._request, self._body, self._config, self._grant, refusals, is_resting)

    async def _forward(self) -> None:
        """Make attempts until one's reply is for the client, and count the request once."""
        grant, bill = self._grant, self._bill
        refusals: list[Refusal] = []
        outgoing = self._prepare(refusals)
        if has_shares(grant):
            size = self._request_size if self._body.size else None
            await bill.reserve(grant, outgoing, size, self._config.queue_timeout_s)
        try:
            while refusal := await self._attempt(outgoing, refusals):
                refusals.append(refusal)
                if refusal.cause in (Cause.RENAMED, Cause.NOT_FOUND):
                    await asyncio.sleep(RESEND_PAUSE_S)
                self._config = self._context.config.current()
                outgoing = self._prepare(refusals)
        finally:
            bill.entry.served_by, bill.entry.app = outgoing.model or None, outgoing.app.name
            bill.spend(grant, outgoing, self._meter.close(), last=True)
            if outgoing.model:
                totals, metered = self._context.accounts.totals, type(self._meter) is not Meter
                totals.count_request(grant.name, outgoing.model, metered=metered)

    async def _attempt(self, outgoing: Outgoing, earlier: list[Refusal]) -> Refusal | None:
        """Relay the reply, unless it calls for another attempt."""
        try:
            if provider := outgoing.app.provider:
                return await self._call_provider(provider, outgoing, earlier)
            return await self._call_proxy(outgoing, earlier)
        except ApiError as error:
            if not outgoing.fallbacks:
                raise
            self._note(f"{outgoing.model}: {str(error).partition(';')[0].partition('. ')[0]}.")
            return Refusal(Cause.FAILED, outgoing.model, outgoing.served_as)

    async def _call_proxy(self, outgoing: Outgoing, earlier: list[Refusal]) -> Refusal | None:
        context, head, served = self._context, outgoing.head, False
        try:
            upstream = context.pool.take() or await context.pool.connect()
        except OSError as error:
            cause = f"The gateway cannot reach its proxy ({error.strerror})."
            raise from_proxy(503, cause) from None
        if terms := context.turns.enter(outgoing.app, self._grant, outgoing.patience_s):
            head = head[:-2] + terms + b"\r\n"
        try:
            sent_at = time.monotonic()
            reply = await upstream.send(head, self._body.edited(outgoing.edits))
            if reply.status >= 400 and (
                refusal := await self._judge(upstream, reply, outgoing, earlier)
            ):
                return refusal
            replica, took_s = replies.origin_of(reply)
            self._bill.entry.replica, served = replica, True
            self._bill.taken(time.monotonic() - sent_at if took_s is None else took_s)
            if reply.status == 101:
                await self._tunnel(upstream, reply, outgoing)
            else:
                await self._relay(upstream, reply, outgoing, replica or "unknown", [])
            return None
        except Disconnected:  # The request may have run, so it is not sent to this model again.
            raise from_proxy(502, "The replica closed the connection without an answer.") from None
        finally:
            context.turns.leave(outgoing.app, self._grant, served=served)
            context.pool.put(upstream)

    async def _call_provider(
        self, provider: Provider, outgoing: Outgoing, earlier: list[Refusal]
    ) -> Refusal | None:
        providers, model = self._context.providers, outgoing.model or str(outgoing.stores)
        if provider.has_key and provider.key is None:
            cause = f"This node has no valid key for the provider of {model}"
            raise ApiError(503, f"{cause}; try again, or set its secret.", retry_after_s=1)
        pool, sent_at = providers.pool(provider), time.monotonic()
        try:
            upstream = pool.take() or await pool.connect()
        except OSError as error:
            providers.failed(model, for_all=True)
            raise unreachable(model, error) from None
        try:
            try:
                reply = await upstream.send(outgoing.head, self._body.edited(outgoing.edits))
            except asyncio.CancelledError:  # The client has left, but the provider will charge.
                self._meter = replies.meter_without_reply(self._request, self._request_size)
                raise
            if (failure := messages.failure_in(reply, model)) or _is_failure(reply.status):
                providers.failed(model, for_all=False)
            else:
                providers.answered(model)
            if failure:
                raise failure
            reply, key_hider = messages.for_client(reply, provider)
            if reply.status >= 400 and (
                refusal := await self._judge(upstream, reply, outgoing, earlier)
            ):
                return refusal
            self._bill.taken(time.monotonic() - sent_at)
            await self._relay(upstream, reply, outgoing, PROVIDER, [key_hider] if key_hider else [])
            return None
        except Disconnected:
            providers.failed(model, for_all=upstream.timed_out)
            raise no_answer(model, timed_out=upstream.timed_out) from None
        finally:
            pool.put(upstream)

    async def _judge(
        self, upstream: Upstream, reply: Reply, outgoing: Outgoing, earlier: list[Refusal]
    ) -> Refusal | None:
        """For an error. Raises `ApiError` if the client gets another, or a fallback is tried."""
        config = self._context.config.current()
        if refusal := refusal_in(reply, outgoing, self._config, config, earlier):
            return refusal
        if PROXY_ERROR in reply.fields:
            raise from_proxy(reply.status, await _sentence(upstream))
        if outgoing.fallbacks and _is_failure(reply.status):
            raise ApiError(reply.status, f"It answered {reply.status}")
        return None

    async def _relay(
        self,
        upstream: Upstream,
        reply: Reply,
        outgoing: Outgoing,
        replica: str,
        edits: list[Replacer],
    ) -> None:
        request, space, model = self._request, self._context.space, outgoing.stores
        first_token = partial(self._bill.first_token, outgoing.model)
        self._meter = replies.choose_meter(
            reply, request, self._request_size, space, outgoing.hide_usage, first_token
        )
        length = replies.relayed_length(reply, self._meter)
        if model and reply.status == 200:
            is_stream = replies.is_stream(reply)
            seal = partial(stored.seal, self._config, request, model, replica)
            edits, length = [*edits, IdSealer(seal, is_stream=is_stream)], None
        await self._pass_on(upstream, reply, outgoing, length, edits)

    async def _tunnel(self, upstream: Upstream, reply: Reply, outgoing: Outgoing) -> None:
        def send(data: bytes) -> None:
            """A WebSocket can start any number of responses, so its key is checked each time."""
            try:
                self._grant = self._request.grant(self._context.config.current(), time.time())
                if outgoing.model and not may_use(self._grant, outgoing.model):
                    raise ApiError(403, "The key no longer opens this model.")
            except ApiError as error:
                self._note(str(error))
                self._client.close()
            else:
                meter.count_sent(len(data))
                upstream.write(data)

        def spend(tokens: Tokens) -> None:
            self._bill.spend(self._grant, outgoing, tokens)

        meter = self._meter = WebSocketMeter(self._context.space, spend)
        upstream.source = self._client
        sending = asyncio.create_task(self._client.read_body(send))
        try:
            await self._pass_on(upstream, reply, outgoing, None, [])
        finally:
            sending.cancel()

    async def _pass_on(
        self,
        upstream: Upstream,
        reply: Reply,
        outgoing: Outgoing,
        length: int | None,
        edits: list[Replacer],
    ) -> None:
        def pass_on(data: bytes) -> None:
            data = meter.feed(data)
            for edit in edits:
                data = edit.feed(data)
            client.write(data)
            if bill.spent_all:  # A WebSocket would otherwise go on past its key's limit.
                client.close()

        client, meter, bill = self._client, self._meter, self._bill
        headers = replies.relayed_headers(reply, self._request, self._config)
        client.start_reply(reply.status, headers + self._headers + outgoing.reply_header, length)
        bill.entry.status = reply.status
        if self._request.method == b"HEAD":  # The parser would wait for the body.
            return client.write(b"")
        client.source = upstream
        try:
            await upstream.read_body(pass_on)
            rest = meter.rest()
            for edit in edits:
                rest = edit.feed(rest) + edit.rest()
            client.write(rest)
        except Disconnected:
            self._note("The reply was cut short.")
            client.close()


def _is_failure(status: int) -> bool:
    return status == 429 or status >= 500


async def _sentence(upstream: Upstream) -> str:
    text = bytearray()
    await upstream.read_body(lambda data: text.extend(data[: MAX_PROXY_ERROR_BYTES - len(text)]))
    return text.decode(errors="replace").strip()

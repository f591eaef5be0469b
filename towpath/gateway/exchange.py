"""One request, from its head to the end of its reply.

The steps are in the order of the methods: check the head, spool the body, send the request back to
the proxy, and relay the reply. `_end` runs exactly once, whichever side ends the exchange.
"""

import asyncio
import time

from towpath.gateway import cors, replies
from towpath.gateway.context import Context
from towpath.gateway.errors import ApiError, from_proxy
from towpath.gateway.listing import is_listing, listing
from towpath.gateway.metering import Meter
from towpath.gateway.outgoing import Outgoing, prepare
from towpath.gateway.request import Headers, Request
from towpath.gateway.server import ClientConnection
from towpath.gateway.spool import Spool
from towpath.gateway.upstream import Upstream
from towpath.wire.endpoint import ERROR_HEADER, RENAMED
from towpath.wire.gateway import KeyGrant

RESEND_PAUSE_S = 0.05
MAX_RESENDS = 40
"""Of a request that was refused because a rollout is changing its model's `served_model`."""
MAX_PROXY_ERROR_BYTES = 4096

_JSON = b"content-type: application/json\r\n"
_ERROR_HEADER = ERROR_HEADER.encode()


class Exchange:
    _grant: KeyGrant

    def __init__(self, context: Context, client: ClientConnection, request: Request) -> None:
        self._context, self._client, self._request = context, client, request
        self._config = context.config.current()
        self._cors = b""
        self._body = Spool(context.space)
        self._received_at = 0.0
        self._outgoing: Outgoing | None = None
        self._upstream: Upstream | None = None
        self._waiting: asyncio.Task[None] | asyncio.TimerHandle | None = None
        self._resends = 0
        self._tunnel = False
        self._meter: Meter | None = None
        """Set once a replica's reply has begun."""
        self._withheld: tuple[int, bytes, bytearray] | None = None
        """The status, the kind and the text of an answer that is not passed on as it is."""

    # The request

    def on_head(self) -> None:
        try:
            self._check_head()
        except ApiError as error:
            self._refuse(error)

    def _check_head(self) -> None:
        request, config = self._request, self._config
        self._cors = cors.reply_headers(request, config.origins)
        if request.method == b"OPTIONS":
            return self._client.reply(204, self._cors + cors.preflight_headers(request), b"")
        self._grant = request.grant(config, time.time())
        request.check_path()
        if request.method in (b"GET", b"HEAD") and is_listing(request.path):
            page = listing(config, self._grant, request.path)
            return self._client.reply(200, self._cors + _JSON, page)
        request.check_method()
        if int(request.fields.get(b"content-length", 0)) > config.max_body_bytes:
            raise self._too_large()
        self._context.admit(self._grant)
        if request.fields.get(b"expect", b"").lower() == b"100-continue":
            self._client.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        return None

    def on_body(self, data: bytes) -> None:
        if self._body.size + len(data) > self._config.max_body_bytes:
            self._refuse(self._too_large())
            return
        try:
            self._body.write(data)
        except OSError as error:
            self._refuse(_no_room(error))

    def on_body_end(self) -> None:
        self._received_at = time.monotonic()
        self._forward()

    def _too_large(self) -> ApiError:
        limit = self._config.max_body_bytes
        return ApiError(
            413, f"The body is over {limit} bytes; send less, or raise --gateway-max-body."
        )

    # The way back to the proxy

    def _forward(self) -> None:
        refused = self._outgoing.served_as if self._outgoing else None
        try:
            self._outgoing = prepare(self._request, self._body, self._config, self._grant, refused)
        except ApiError as error:
            self._refuse(error)
        except OSError as error:
            self._refuse(_no_room(error))
        else:
            if upstream := self._context.pool.take():
                self._send(upstream, self._outgoing)
            else:
                self._waiting = asyncio.create_task(self._connect_and_send(self._outgoing))

    async def _connect_and_send(self, outgoing: Outgoing) -> None:
        try:
            upstream = await self._context.pool.connect()
        except OSError as error:
            self._refuse(from_proxy(503, f"The gateway cannot reach its proxy ({error.strerror})."))
        else:
            self._send(upstream, outgoing)

    def _send(self, upstream: Upstream, outgoing: Outgoing) -> None:
        self._upstream, self._waiting = upstream, None
        upstream.send(self, outgoing.head, self._body.edited(outgoing.edits))

    def _resend(self) -> None:
        self._resends += 1
        self._config, self._withheld = self._context.config.current(), None
        self._forward()

    # The reply

    def on_reply_head(self, status: int, headers: Headers) -> None:
        assert self._outgoing is not None
        fields = dict(headers)
        if _ERROR_HEADER in fields:
            self._withheld = status, fields[_ERROR_HEADER], bytearray()
            return
        if status == 404 and self._resends < MAX_RESENDS and self._has_other_name(self._outgoing):
            self._withheld = status, RENAMED.encode(), bytearray()
            return
        if b"location" in fields:
            host = self._request.fields.get(b"host", b"")
            headers = replies.with_route(headers, host, self._config.route)
        relayed = replies.relayed_headers(headers) + self._cors
        if status == 101:
            self._meter, self._tunnel = Meter(), True
            self._client.start_tunnel(relayed)
        else:
            self._meter = replies.choose_meter(
                fields, self._context.space, self._outgoing.hide_usage, self._on_first_token
            )
            length = replies.relayed_length(status, fields, self._meter)
            self._client.start_reply(status, relayed, length)

    def _has_other_name(self, outgoing: Outgoing) -> bool:
        """Whether some replica calls the model otherwise than this request did.

        The proxy keeps an old and a new name apart, but not a third, nor one that static targets
        take on while the request is queued. A server answers 404 to a name that it does not know.
        """
        model = self._context.config.current().models.get(outgoing.model)
        return model is not None and any(n.name != outgoing.served_as for n in model.served_as)

    def on_reply_data(self, data: bytes) -> None:
        if self._meter:
            self._client.write(self._meter.feed(data))
        elif self._withheld:
            text = self._withheld[2]
            text += data[: MAX_PROXY_ERROR_BYTES - len(text)]

    def _on_first_token(self) -> None:
        assert self._outgoing is not None
        waited_s = time.monotonic() - self._received_at
        self._context.totals.count_first_token(self._outgoing.model, waited_s)

    def on_reply_end(self) -> None:
        self._upstream = None
        if self._meter:
            self._client.write(self._meter.rest())
            self._end()
            self._client.end_reply()
            return
        assert self._withheld is not None
        status, kind, text = self._withheld
        if kind == RENAMED.encode() and self._resends < MAX_RESENDS:
            self._waiting = asyncio.get_running_loop().call_later(RESEND_PAUSE_S, self._resend)
        else:
            self._refuse(from_proxy(status, text.decode(errors="replace").strip()))

    # Flow control, and the end

    def on_tunnel_data(self, data: bytes) -> None:
        if self._tunnel and self._upstream:
            self._upstream.transport.write(data)
        else:  # A WebSocket's client may send only once the server has accepted it.
            self._client.close()

    def on_client_busy(self, busy: bool) -> None:
        if self._upstream:
            _pause(self._upstream.transport, busy)

    def on_proxy_busy(self, busy: bool) -> None:
        _pause(self._client.transport, busy)

    def on_client_gone(self) -> None:
        self._end()

    def on_proxy_gone(self) -> None:
        self._upstream = None
        if self._meter:
            self._client.close()
        else:  # The request may have run, so it is not sent again.
            self._refuse(from_proxy(502, "The replica closed the connection without an answer."))

    def _refuse(self, error: ApiError) -> None:
        self._end()
        headers = self._cors + _JSON + error.headers()
        self._client.reply(error.status, headers, error.body(self._config.route))

    def _end(self) -> None:
        if self._waiting:
            self._waiting.cancel()
        if self._upstream:
            self._upstream.abort()
        self._waiting = self._upstream = None
        self._body.close()
        if self._outgoing:
            tokens = self._meter.close() if self._meter else None
            self._context.count(self._grant, self._outgoing.model, tokens)


def _pause(transport: asyncio.Transport, paused: bool) -> None:
    if paused:
        transport.pause_reading()
    else:
        transport.resume_reading()


def _no_room(error: OSError) -> ApiError:
    return ApiError(
        503,
        f"This node has no room for the body ({error.strerror}); try again, or free its disk.",
        retry_after_s=1,
    )

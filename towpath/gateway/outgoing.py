"""The request that goes back to the proxy: its app, its head, and the edits to its body."""

import random
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from towpath.gateway.body import parse_body
from towpath.gateway.body.forms import UrlEncodedBody
from towpath.gateway.errors import ApiError, bad_request
from towpath.gateway.files import Config, Model, ServedName
from towpath.gateway.request import Request, find_model, models_behind
from towpath.gateway.spool import Edit, Spool
from towpath.wire.endpoint import AFFINITY_HEADER
from towpath.wire.gateway import KeyGrant

# Only these APIs leave usage out of a stream unless asked. The others would refuse the option.
_ASKED_FOR_USAGE = (b"/v1/chat/completions", b"/v1/completions")
_UPGRADE = b"connection: upgrade\r\nupgrade: websocket\r\n"
_AS_SENT = ServedName(name="", headers="")


class Cause(Enum):
    RENAMED = auto()
    """The proxy has no replica that knows the model by the name that was sent."""
    NOT_FOUND = auto()
    """A server answered 404 while the model has another name. The proxy keeps an old and a new
    name apart, but not a third, nor one that static targets take on while a request is queued."""


class Refusal(NamedTuple):
    """An attempt that ran nothing, so that another may follow."""

    cause: Cause
    served_as: str


class Outgoing(NamedTuple):
    model: str
    """As the client named it. It is empty for a request that is not counted."""
    served_as: str
    """Empty on an app's own route, where the name is left as it was sent."""
    head: bytes
    edits: list[Edit]
    hide_usage: bool
    """The gateway asked for the stream's usage, and the client did not."""


def prepare(
    request: Request, spool: Spool, config: Config, grant: KeyGrant, refusals: list[Refusal]
) -> Outgoing:
    """The next attempt. Raises `ApiError` unless it names one model that its key may use."""
    # The proxy could take such a body for a request of the gateway's own.
    if request.is_websocket and spool.size:
        raise bad_request("A WebSocket request has no body; leave it out.")
    if request.own_route:
        return _prepare_own_route(request, spool, config, grant)
    if request.is_websocket:
        return _prepare_websocket(request, config, grant, refusals)
    body = parse_body(spool.contents(), request.fields.get(b"content-type", b""))
    model = find_model(config, grant, body.model)
    served = _served_name(model, refusals)
    edits = [body.rename(served.name)] if served.name != body.model else []
    usage = body.ask_for_usage() if request.plain_path in _ASKED_FOR_USAGE else None
    if usage:
        edits.append(usage)
    extra = b"content-length: %d\r\n" % spool.edited_size(edits)
    if model.by_prefix and (affinity := body.affinity(request.path)):
        extra += b"%s: %s\r\n" % (AFFINITY_HEADER.encode(), affinity)
    head = _head(request, request.query, config, served, extra)
    return Outgoing(body.model, served.name, head, edits, hide_usage=usage is not None)


def _prepare_websocket(
    request: Request, config: Config, grant: KeyGrant, refusals: list[Refusal]
) -> Outgoing:
    query, form = request.query, UrlEncodedBody(request.query)
    model = find_model(config, grant, form.model)
    served = _served_name(model, refusals)
    if served.name != form.model:
        start, end, text = form.rename(served.name)
        query = query[:start] + text + query[end:]
    head = _head(request, query, config, served, _UPGRADE)
    return Outgoing(form.model, served.name, head, [], hide_usage=False)


def _prepare_own_route(request: Request, spool: Spool, config: Config, grant: KeyGrant) -> Outgoing:
    """Any request passes. One that only reads, as for a page or for metrics, is not counted."""
    models = models_behind(config, grant, request.own_route)
    reads = request.method in (b"GET", b"HEAD", b"OPTIONS") and not request.is_websocket
    model, usage = models[0] if models and (spool.size or not reads) else "", None
    with suppress(ApiError):
        body = parse_body(spool.contents(), request.fields.get(b"content-type", b""))
        model = body.model if body.model in models else model
        usage = body.ask_for_usage() if request.plain_path.endswith(_ASKED_FOR_USAGE) else None
    edits = [usage] if usage else []
    extra = _UPGRADE if request.is_websocket else b""
    if spool.size or b"content-length" in request.fields:
        extra += b"content-length: %d\r\n" % spool.edited_size(edits)
    head = _head(request, request.query, config, _AS_SENT, extra)
    return Outgoing(model, _AS_SENT.name, head, edits, hide_usage=usage is not None)


def _served_name(model: Model, refusals: list[Refusal]) -> ServedName:
    names = model.served_as
    if len(names) == 1:
        return names[0]
    if refusals:
        return random.choice(
            [each for each in names if each.name != refusals[-1].served_as] or names
        )
    return random.choices(names, [each.weight for each in names])[0]


def _head(
    request: Request, query: bytes, config: Config, served: ServedName, extra: bytes
) -> bytes:
    return b"%s %s%s HTTP/1.1\r\n%s%s%s\r\n" % (
        request.method,
        request.path,
        b"?" + query if query else b"",
        request.forwarded_headers(keys_required=config.keys.required),
        served.headers.encode(),
        extra,
    )

"""The request that goes back to the proxy: its app, its head, and the edits to its body."""

import random
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from towpath.gateway.body import parse_body
from towpath.gateway.body.base import Body, NoModel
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
    """A server answered 404, and may know its model by another name than the one that was sent."""
    NO_USAGE = auto()
    """A server refused a request to which the gateway had added `stream_options`."""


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
        return _prepare_own_route(request, spool, config, grant, refusals)
    in_body, in_query = _naming(request, spool)
    naming = in_body or in_query
    assert naming is not None
    model = find_model(config, grant, naming.model)
    served, query, edits = _served_name(model, refusals), request.query, []
    if served.name != naming.model and in_body:
        edits.append(in_body.rename(served.name))
    if served.name != naming.model and in_query:
        start, end, text = in_query.rename(served.name)
        query = query[:start] + text + query[end:]
    if usage := _ask_for_usage(request, in_body, refusals):
        edits.append(usage)
    extra = _framing(request, spool, edits)
    if model.by_prefix and in_body and (affinity := in_body.affinity(request.path)):
        extra += b"%s: %s\r\n" % (AFFINITY_HEADER.encode(), affinity)
    head = _head(request, query, config, served, extra)
    return Outgoing(naming.model, served.name, head, edits, hide_usage=usage is not None)


def _naming(request: Request, spool: Spool) -> tuple[Body | None, Body | None]:
    """The body and the query, each only if it names the model. At least one does."""
    in_body = in_query = None
    with suppress(NoModel):
        in_body = parse_body(spool.contents(), request.content_type)
    if request.query:
        with suppress(NoModel):
            in_query = UrlEncodedBody(request.query)
    if in_body and in_query and in_body.model != in_query.model:
        raise bad_request("The body and the query name different models; leave one out.")
    if in_body or in_query:
        return in_body, in_query
    if request.is_websocket:  # At this status Codex turns to HTTP.
        raise ApiError(426, "A WebSocket must name its model; add ?model=, or use HTTP.")
    if request.method == b"POST":
        raise NoModel
    raise ApiError(404, "This request names no model, so no app can take it; add ?model=.")


def _prepare_own_route(
    request: Request, spool: Spool, config: Config, grant: KeyGrant, refusals: list[Refusal]
) -> Outgoing:
    """Any request passes. One that only reads, as for a page or for metrics, is not counted."""
    models = models_behind(config, grant, request.own_route)
    model, usage = models[0] if models and (spool.size or not request.only_reads) else "", None
    with suppress(ApiError):
        body = parse_body(spool.contents(), request.content_type)
        model = body.model if body.model in models else model
        usage = _ask_for_usage(request, body, refusals)
    edits = [usage] if usage else []
    head = _head(request, request.query, config, _AS_SENT, _framing(request, spool, edits))
    return Outgoing(model, _AS_SENT.name, head, edits, hide_usage=usage is not None)


def _ask_for_usage(request: Request, body: Body | None, refusals: list[Refusal]) -> Edit | None:
    refused = any(refusal.cause is Cause.NO_USAGE for refusal in refusals)
    if body and not refused and request.plain_path.endswith(_ASKED_FOR_USAGE):
        return body.ask_for_usage()
    return None


def _framing(request: Request, spool: Spool, edits: list[Edit]) -> bytes:
    if request.is_websocket:
        return _UPGRADE
    if spool.size or b"content-length" in request.fields:
        return b"content-length: %d\r\n" % spool.edited_size(edits)
    return b""


def _served_name(model: Model, refusals: list[Refusal]) -> ServedName:
    names = model.served_as
    if len(names) == 1:
        return names[0]
    if refusals and refusals[-1].cause is not Cause.NO_USAGE:
        others = [each for each in names if each.name != refusals[-1].served_as]
        return random.choice(others or names)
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

"""The request that goes back to the proxy: its app, its head, and the edits to its body."""

import random
from enum import Enum, auto
from typing import NamedTuple

from towpath.gateway.body import parse_body
from towpath.gateway.body.forms import UrlEncodedBody
from towpath.gateway.errors import bad_request
from towpath.gateway.files import Config, Model, ServedName
from towpath.gateway.request import Request, find_model
from towpath.gateway.spool import Edit, Spool
from towpath.wire.endpoint import AFFINITY_HEADER
from towpath.wire.gateway import KeyGrant

# Only these APIs leave usage out of a stream unless asked. The others would refuse the option.
_ASKED_FOR_USAGE = (b"/v1/chat/completions", b"/v1/completions")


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
    """As the client named it."""
    served_as: str
    head: bytes
    edits: list[Edit]
    hide_usage: bool
    """The gateway asked for the stream's usage, and the client did not."""


def prepare(
    request: Request, spool: Spool, config: Config, grant: KeyGrant, refusals: list[Refusal]
) -> Outgoing:
    """The next attempt. Raises `ApiError` unless it names one model that its key may use."""
    if request.is_websocket:
        if spool.size:  # The proxy could take those bytes for a request of the gateway's own.
            raise bad_request("A WebSocket request has no body; leave it out.")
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
    head = _head(request, query, config, served, b"connection: upgrade\r\nupgrade: websocket\r\n")
    return Outgoing(form.model, served.name, head, [], hide_usage=False)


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

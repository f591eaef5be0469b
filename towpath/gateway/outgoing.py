"""The request that goes to the proxy or a provider: its model, head, and edits to its body."""

import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from towpath.gateway.body import parse_body
from towpath.gateway.body.base import Body, NoModel
from towpath.gateway.body.forms import UrlEncodedBody
from towpath.gateway.destinations import stored
from towpath.gateway.destinations.fallbacks import fallbacks_of
from towpath.gateway.destinations.stored import Stored
from towpath.gateway.errors import ApiError, bad_request
from towpath.gateway.files import PLAIN_APP, App, Config, Model, ServedName
from towpath.gateway.providers import messages
from towpath.gateway.providers.allowed import problem_with
from towpath.gateway.request import Request, find_model, models_behind
from towpath.gateway.spool import Edit, Spool
from towpath.spec.app import Price
from towpath.wire.endpoint import AFFINITY_HEADER, EXACTLY
from towpath.wire.gateway import KeyGrant

# Only these APIs leave usage out of a stream unless asked. The others would refuse the option.
_ASKED_FOR_USAGE = (b"/v1/chat/completions", b"/v1/completions")
_UPGRADE = b"connection: upgrade\r\nupgrade: websocket\r\n"
_AFFINITY = AFFINITY_HEADER.encode() + b": %s\r\n"
_AS_SENT = ServedName(name="", headers="")


class Cause(Enum):
    RENAMED = auto()
    """The proxy has no replica that knows the model by the name that was sent."""
    NOT_FOUND = auto()
    """A server answered 404, and may know its model by another name than the one that was sent."""
    NO_USAGE = auto()
    """A server refused a request to which the gateway had added `stream_options`."""
    FAILED = auto()
    """The model gave no answer, a 429 or a 5xx, and it has a fallback."""


class Refusal(NamedTuple):
    """An attempt of which the client has seen nothing, so that another may follow."""

    cause: Cause
    model: str
    served_as: str


class Outgoing(msgspec.Struct, frozen=True):
    model: str
    """The asked one, or its fallback. It is empty for a request that is not counted."""
    app: App
    served_as: str
    """Empty on an app's own route, where the name is left as it was sent."""
    head: bytes
    edits: list[Edit]
    hide_usage: bool
    """The gateway asked for the stream's usage, and the client did not."""
    reply_header: bytes = b""
    fallbacks: Sequence[App] = ()
    """The apps that may be tried after this one."""
    patience_s: float | None = None
    stores: str | None = None
    """For the Responses API, the model under which the reply's ids are sealed."""

    @property
    def prices(self) -> list[Price | None]:
        return [app.price for app in (self.app, *self.fallbacks)]


def prepare(
    request: Request,
    spool: Spool,
    config: Config,
    grant: KeyGrant,
    refusals: list[Refusal],
    is_resting: Callable[[str], bool],
) -> Outgoing:
    """The next attempt. Raises `ApiError` unless it names one model that its key may use."""
    # The proxy could take such a body for a request of the gateway's own.
    if request.is_websocket and spool.size:
        raise bad_request("A WebSocket request has no body; leave it out.")
    if request.own_route:
        return _prepare_own_route(request, spool, config, grant, refusals)
    stores = (request.plain_path + b"/").startswith(stored.PATH + b"/")
    if stores and (named := stored.in_path(request)):
        return _prepare_by_id(request, spool, config, grant, *named)
    in_body, in_query = _naming(request, spool)
    naming = in_body or in_query
    assert naming is not None
    name = request.model = naming.model
    find_model(config, grant, name)  # The key must open the asked model, whichever answers.
    edits, follows, later = list[Edit](), None, list[str]()
    if stores and spool.size and not in_body:  # Its `previous_response_id` would go unchecked.
        raise NoModel
    _check_countable(request, in_body, grant)
    if stores and in_body and (previous := in_body.previous_response()):
        follows = stored.unseal(config, request, previous[0])
        edits.append(Edit(*previous[1], msgspec.json.encode(follows.id)))
        name = stored.model_for(config, grant, name, follows)
    elif config.app_of(name).fallback:
        name, *later = _left_to_try(request, spool, config, grant, refusals, is_resting)
    model, app, query = find_model(config, grant, name), config.app_of(name), request.query
    if app.provider and (problem := problem_with(request, spool.contents(), is_follow_up=False)):
        raise problem
    refusals = [refusal for refusal in refusals if refusal.model == name]
    served = _name_at(model, app, follows) if follows else _served_name(model, refusals)
    if served.name != naming.model and in_body:
        edits.append(in_body.rename(served.name))
    if served.name != naming.model and in_query:
        start, end, text = in_query.rename(served.name)
        query = query[:start] + text + query[end:]
    if usage := _ask_for_usage(request, in_body, refusals):
        edits.append(usage)
    extra = _framing(request, spool, edits)
    if app.provider:
        head = messages.head(app.provider, request, request.path, query, extra)
    else:
        extra += _affinity(request, model, in_body, follows)
        head = _head(request, request.path, query, config, served, extra)
    return Outgoing(
        name,
        app,
        served.name,
        head,
        edits,
        usage is not None,
        model.reply_header.encode(),
        [config.app_of(each) for each in later],
        app.fallback_after_s if later and not is_resting(later[0]) else None,
        name if stores else None,
    )


def _left_to_try(
    request: Request,
    spool: Spool,
    config: Config,
    grant: KeyGrant,
    refusals: list[Refusal],
    is_resting: Callable[[str], bool],
) -> list[str]:
    """The models that the request has yet to try, with resting providers last."""
    assert request.model is not None
    others = fallbacks_of(config, grant, request.model)
    local = [name for name in others if not config.app_of(name).provider]
    if local != others and problem_with(request, spool.contents(), is_follow_up=False):
        others = local
    failed = {refusal.model for refusal in refusals if refusal.cause is Cause.FAILED}
    left = [name for name in (request.model, *others) if name not in failed]
    return sorted(left, key=is_resting) or [request.model]  # The fallbacks may have just changed.


def _prepare_by_id(
    request: Request, spool: Spool, config: Config, grant: KeyGrant, id_: str, action: bytes
) -> Outgoing:
    """A request about a stored response runs no model, and is not counted."""
    found = stored.unseal(config, request, id_)
    request.model = found.model
    model, app = find_model(config, grant, found.model), config.app_of(found.model)
    path = b"%s/%s%s" % (stored.PATH, quote(found.id, safe="").encode(), action)
    extra, header = _framing(request, spool, []), model.reply_header.encode()
    if app.provider:
        if problem := problem_with(request, spool.contents(), is_follow_up=True):
            raise problem
        head = messages.head(app.provider, request, path, request.query, extra)
    else:
        extra += _affinity(request, model, None, found)
        head = _head(request, path, request.query, config, _name_at(model, app, found), extra)
    return Outgoing("", app, "", head, [], False, header, stores=found.model)


def _affinity(request: Request, model: Model, body: Body | None, follows: Stored | None) -> bytes:
    if follows:
        return _AFFINITY % (EXACTLY + follows.replica).encode()
    affinity = model.by_prefix and body and body.affinity(request.path)
    return _AFFINITY % affinity if affinity else b""


def _name_at(model: Model, app: App, follows: Stored) -> ServedName:
    """The name by which the replica that has the response knows the model."""
    name = app.replicas.get(follows.replica)
    return next((each for each in model.served_as if each.name == name), model.served_as[0])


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
    body = None
    with suppress(ApiError):
        body = parse_body(spool.contents(), request.content_type)
        model = body.model if body.model in models else model
        usage = _ask_for_usage(request, body, refusals)
    _check_countable(request, body, grant)
    edits = [usage] if usage else []
    extra, request.model = _framing(request, spool, edits), model or None
    head = _head(request, request.path, request.query, config, _AS_SENT, extra)
    app = config.apps.get(request.own_route, PLAIN_APP)
    return Outgoing(model, app, _AS_SENT.name, head, edits, hide_usage=usage is not None)


def _check_countable(request: Request, body: Body | None, grant: KeyGrant) -> None:
    is_capped = grant.tokens_per_day or grant.budget_per_month
    if is_capped and body and b"/responses" in request.plain_path and body.runs_in_background():
        raise bad_request(
            "The output of a `background` response cannot be counted against this key's limit; "
            "leave that field out, or use a key with no limit on tokens or cost."
        )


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
    request: Request, path: bytes, query: bytes, config: Config, served: ServedName, extra: bytes
) -> bytes:
    return b"%s %s%s HTTP/1.1\r\n%s%s%s\r\n" % (
        request.method,
        path,
        b"?" + query if query else b"",
        request.forwarded_headers(keys_required=config.keys.required),
        served.headers.encode(),
        extra,
    )

"""How a replica's reply is relayed: its headers, its length, and what reads its usage."""

import re
from collections.abc import Callable

from towpath.gateway import cors
from towpath.gateway.counting.meters import DataMeter, JsonMeter, Meter, Sizer, StreamMeter
from towpath.gateway.files import Config
from towpath.gateway.request import HOP_BY_HOP, Request
from towpath.gateway.spool import SpoolSpace
from towpath.gateway.upstream import Reply
from towpath.wire.endpoint import MODEL_HEADER, REPLICA_HEADER

_REPLICA_HEADER = REPLICA_HEADER.encode()
_NOT_RELAYED = HOP_BY_HOP | {b"content-length", MODEL_HEADER.encode(), _REPLICA_HEADER}
# A server's own CORS headers often allow every origin, and the gateway's setting must decide.
_NOT_RELAYED_WITH_CORS = _NOT_RELAYED | {
    b"access-control-allow-origin",
    b"access-control-allow-credentials",
    b"access-control-expose-headers",
}
_DATA = (b"audio/", b"image/", b"video/", b"application/octet-stream")
_RUN_NO_MODEL = (b"/count_tokens", b"/input_tokens", b"/tokenize", b"/detokenize", b"/cancel")


def relayed_headers(reply: Reply, request: Request, config: Config) -> bytes:
    headers, route = reply.headers, config.route
    dropped = _NOT_RELAYED_WITH_CORS if cors.applies(request, config) else _NOT_RELAYED
    if b"location" in reply.fields and not request.own_route:
        # A server redirects to its own paths under /v1, and a client finds those under `route`.
        own = rb"\A((?i:https?://%s))?/v1(?=/)" % re.escape(request.fields.get(b"host", b""))
        moved = re.sub(own, rb"\g<1>" + route.rstrip("/").encode(), reply.fields[b"location"])
        headers = [(name, moved if name == b"location" else value) for name, value in headers]
    offered_key = reply.status == 101 and request.protocols(keys=True)
    if offered_key and b"sec-websocket-protocol" not in reply.fields:
        # A browser gives up unless one of its protocols is chosen.
        headers = [*headers, (b"sec-websocket-protocol", [*request.protocols(), *offered_key][0])]
    return b"".join([b"%s: %s\r\n" % header for header in headers if header[0] not in dropped])


def choose_meter(
    reply: Reply,
    request: Request,
    size: Sizer,
    space: SpoolSpace,
    hide_usage: bool,
    on_first_token: Callable[[], None],
) -> Meter:
    if reply.status >= 300 or _runs_no_model(request):
        return Meter()
    content_type = reply.fields.get(b"content-type", b"").lower()
    compressed = reply.fields.get(b"content-encoding", b"identity") != b"identity"
    if compressed or content_type.startswith(_DATA):
        return DataMeter(size)
    if is_stream(reply):
        return StreamMeter(size, space, hide_usage, on_first_token)
    return JsonMeter(size, space)


def meter_without_reply(request: Request, size: Sizer) -> Meter:
    """Counts the input alone."""
    return Meter() if _runs_no_model(request) else DataMeter(size)


def _runs_no_model(request: Request) -> bool:
    has_no_input = request.only_reads or request.method == b"DELETE"
    return has_no_input or request.plain_path.endswith(_RUN_NO_MODEL)


def is_stream(reply: Reply) -> bool:
    return reply.fields.get(b"content-type", b"").lower().startswith(b"text/event-stream")


def relayed_length(reply: Reply, meter: Meter) -> int | None:
    """None if it is not known, as for a stream from which an event may be dropped."""
    if reply.status in (204, 304):
        return 0
    if isinstance(meter, StreamMeter) or b"content-length" not in reply.fields:
        return None
    return int(reply.fields[b"content-length"])


def origin_of(reply: Reply) -> tuple[str | None, float | None]:
    """The replica that answered, and the seconds that it took, if a proxy has told."""
    replica, _, ms = reply.fields.get(_REPLICA_HEADER, b"").partition(b" ")
    return (replica[:200].decode("latin-1"), int(ms[:12]) / 1000) if ms.isdigit() else (None, None)

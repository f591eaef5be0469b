"""How a replica's reply is relayed: its headers, its length, and what reads its usage."""

import re
from collections.abc import Callable

from towpath.gateway.metering import JsonMeter, Meter, StreamMeter
from towpath.gateway.request import HOP_BY_HOP, Headers
from towpath.gateway.spool import Spool, SpoolSpace

# A server's own CORS headers often allow every origin, and the gateway's setting must decide.
_NOT_RELAYED = HOP_BY_HOP | {
    b"content-length",
    b"access-control-allow-origin",
    b"access-control-allow-credentials",
    b"access-control-expose-headers",
}


def relayed_headers(headers: Headers) -> bytes:
    return b"".join([b"%s: %s\r\n" % header for header in headers if header[0] not in _NOT_RELAYED])


def with_route(headers: Headers, host: bytes, route: str) -> Headers:
    """A server redirects to its own paths under /v1, and a client finds those under `route`."""
    own = re.compile(rb"\A((?i:https?://%s))?/v1(?=/)" % re.escape(host))
    moved = rb"\g<1>" + route.rstrip("/").encode()
    return [
        (name, own.sub(moved, value) if name == b"location" else value) for name, value in headers
    ]


def choose_meter(
    fields: dict[bytes, bytes],
    space: SpoolSpace,
    hide_usage: bool,
    on_first_token: Callable[[], None],
) -> Meter:
    content_type = fields.get(b"content-type", b"").lower()
    if fields.get(b"content-encoding", b"identity") != b"identity":
        return Meter()
    if content_type.startswith(b"text/event-stream"):
        return StreamMeter(hide_usage, on_first_token)
    if content_type.startswith((b"audio/", b"image/", b"video/")):
        return Meter()
    return JsonMeter(Spool(space))


def relayed_length(status: int, fields: dict[bytes, bytes], meter: Meter) -> int | None:
    """None if it is not known, as for a stream from which an event may be dropped."""
    if status in (204, 304):
        return 0
    if isinstance(meter, StreamMeter) or b"content-length" not in fields:
        return None
    return int(fields[b"content-length"])

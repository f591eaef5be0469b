"""Which headers cross the proxy, and which it sets itself."""

import re
import uuid
from collections.abc import Sequence
from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network, ip_address

from multidict import CIMultiDict, CIMultiDictProxy

from towpath.system.http import MAX_HEADER_BYTES
from towpath.wire.endpoint import MODEL_HOST
from towpath.wire.request_limits import HOPS_HEADER, MAX_HEADERS

REQUEST_ID = "x-request-id"
MAX_REQUEST_ID = 512
LARGE_HEAD = (
    f"A request may have {MAX_HEADERS} headers, and {MAX_HEADER_BYTES} bytes of URL and headers; "
    "send less."
)

_HOP_BY_HOP = (
    *("connection", "keep-alive", "proxy-connection"),
    *("te", "trailer", "transfer-encoding", "upgrade"),
)
_INTERNAL = ("x-towpath-",)
_FORWARDED = ("x-forwarded-", "forwarded", "x-real-ip", "script_name")
"""Headers that a client could forge. gunicorn takes an app's root path from `script_name`."""
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")

_parse_ip = lru_cache(maxsize=1024)(ip_address)


def request_id(headers: CIMultiDictProxy[str]) -> str:
    given = headers.get(REQUEST_ID, "")
    return given if 0 < len(given) <= MAX_REQUEST_ID else str(uuid.uuid4())


def is_too_large(url: str, raw_headers: Sequence[tuple[bytes, bytes]]) -> bool:
    size = len(url) + sum(len(name) + len(value) + len(": \r\n") for name, value in raw_headers)
    return len(raw_headers) > MAX_HEADERS or size > MAX_HEADER_BYTES


def hops(headers: CIMultiDictProxy[str]) -> int:
    """How many proxies have already handed this request to a target."""
    return sum(value.count(",") + 1 for value in headers.getall(HOPS_HEADER, ()))


def is_trusted(client_ip: str, networks: Sequence[IPv4Network | IPv6Network]) -> bool:
    return bool(client_ip) and any(_parse_ip(client_ip) in network for network in networks)


def wants_websocket(headers: CIMultiDictProxy[str]) -> bool:
    return headers.get("upgrade", "").lower() == "websocket" and "upgrade" in _named_hops(headers)


def can_be_sent(reason: str, headers: CIMultiDictProxy[str]) -> bool:
    """Whether a reply's head is free of control characters. aiohttp reads but won't write them."""
    return not _CONTROL.search("".join([reason, *headers, *headers.values()]))


def end_to_end(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    """A copy without the headers that concern only one connection."""
    kept = headers.copy()
    for name in (*_HOP_BY_HOP, *_named_hops(headers)):
        kept.popall(name, None)
    return kept


def for_replica(
    received: CIMultiDictProxy[str], *, client_ip: str, trusted: bool, request_id: str, prefix: str
) -> CIMultiDict[str]:
    headers = passed_on(received, _INTERNAL if trusted else _INTERNAL + _FORWARDED)
    headers[REQUEST_ID] = request_id
    headers["x-forwarded-for"] = ", ".join([*headers.getall("x-forwarded-for", ()), client_ip])
    headers.setdefault("x-forwarded-proto", "http")
    if "host" in received:
        headers.setdefault("x-forwarded-host", received["host"])
    if prefix:
        headers["x-forwarded-prefix"] = headers.get("x-forwarded-prefix", "").rstrip("/") + prefix
    return headers


def address_to_model_server(headers: CIMultiDict[str]) -> None:
    if headers.get("origin", "").partition("://")[2] == headers.get("host"):
        headers.popall("origin", None)
    headers["host"] = MODEL_HOST


def passed_on(
    received: CIMultiDictProxy[str], dropped: tuple[str, ...] = _INTERNAL
) -> CIMultiDict[str]:
    """A request's headers for the next hop, less those whose names start with one of `dropped`."""
    # aiohttp's client keeps only one of two headers whose names differ in case.
    lowered = ((name.lower(), value) for name, value in end_to_end(received).items())
    headers = CIMultiDict((name, value) for name, value in lowered if not name.startswith(dropped))
    headers.popall("expect", None)  # The proxy answers it.
    if wants_websocket(received):
        headers.update(connection="upgrade", upgrade="websocket")
    return headers


def _named_hops(headers: CIMultiDictProxy[str]) -> list[str]:
    values = headers.getall("connection", ())
    return [name.strip().lower() for value in values for name in value.split(",")]

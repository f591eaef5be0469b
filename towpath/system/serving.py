"""What the daemons' HTTP servers share. It is apart, so that clients need not load aiohttp.web."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_address
from typing import NamedTuple

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from towpath.system.tls import CONTROLLER_NAME, is_loopback


class Caller(NamedTuple):
    id: str
    """It stays the same when a certificate is renewed, and is what a revocation names."""
    is_controller: bool


def caller(request: web.BaseRequest) -> Caller | None:
    """The daemon whose verified certificate came with this request."""
    if not (shown := request.get_extra_info("peercert")):
        return None
    subject = dict(attribute for part in shown["subject"] for attribute in part)
    is_controller = ("DNS", CONTROLLER_NAME) in shown["subjectAltName"]
    return Caller(subject["organizationalUnitName"], is_controller)


def is_safe(request: web.BaseRequest, plain_networks: Sequence[IPv4Network | IPv6Network]) -> bool:
    """Whether the request came over TLS, from this machine, or from a network that needs no TLS."""
    remote = request.remote
    if request.secure or not remote or is_loopback(remote):
        return True
    own = request.get_extra_info("sockname", [None])[0]
    return remote == own or any(ip_address(remote) in network for network in plain_networks)


async def stream_reply(reply: aiohttp.ClientResponse, request: web.Request) -> web.StreamResponse:
    """Answer `request` with a chat's reply as it arrives. A break on one side cuts the other."""
    # A model server chooses the type of its reply, which a browser must never take for a page.
    events = reply.content_type == "text/event-stream"
    headers = {"Content-Type": "text/event-stream" if events else "application/json"}
    response, whole = web.StreamResponse(status=reply.status, headers=headers), False
    try:
        with suppress(aiohttp.ClientError, ConnectionError):
            await response.prepare(request)
            async for data in reply.content.iter_any():
                await response.write(data)
            whole = True
    finally:
        if not whole and request.transport:
            request.transport.close()
    return response


def _is_our_fault(entry: logging.LogRecord) -> bool:
    return not (entry.exc_info and isinstance(entry.exc_info[1], HttpProcessingError))


server_logger = logging.getLogger(__name__)
"""For aiohttp servers. It omits tracebacks of malformed requests, which could quote a token."""
server_logger.addFilter(_is_our_fault)

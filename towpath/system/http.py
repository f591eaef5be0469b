"""Where aiohttp's defaults do not suit Towpath."""

import logging
from contextlib import suppress

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from towpath.system.trust import Untrusted

BACKLOG = 4096
"""Connections that may wait to be accepted."""
MAX_HEADER_BYTES = 16 * 1024
"""The longest header to accept. HAProxy passes this much, but aiohttp's default is half of it."""
NOT_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, Untrusted)
"""Failures that come before the first byte of a request."""
STREAM_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=2)
"""For a relayed chat. A model may take minutes to wake, and the proxy bounds that wait."""


async def send_once(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """A client middleware that keeps aiohttp from resending a GET, PUT or DELETE."""
    try:
        return await handler(request)
    except NOT_SENT:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise aiohttp.ClientConnectionError("the connection was closed") from error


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

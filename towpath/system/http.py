"""Where aiohttp's defaults do not suit Towpath."""

import aiohttp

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

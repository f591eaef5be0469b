"""Where aiohttp's defaults do not suit Towpath."""

import logging
import ssl
from pathlib import Path

import aiohttp
from aiohttp.http import HttpProcessingError

BACKLOG = 4096
"""Connections that may wait to be accepted."""
MAX_HEADER_BYTES = 16 * 1024
"""Of one header. HAProxy passes as much, and aiohttp alone takes half."""
NOT_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
"""Failures that come before the first byte of a request."""


def client_tls(ca_file: Path | None, *, needed: bool) -> ssl.SSLContext | bool:
    """A connector's `ssl`. Without a file, it trusts the system's authorities."""
    return ssl.create_default_context(cafile=ca_file) if ca_file or needed else True


async def send_once(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """A middleware. Without it, aiohttp repeats a GET, PUT or DELETE that got no reply."""
    try:
        return await handler(request)
    except NOT_SENT:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise aiohttp.ClientConnectionError("the connection was closed") from error


def _is_our_fault(entry: logging.LogRecord) -> bool:
    return not (entry.exc_info and isinstance(entry.exc_info[1], HttpProcessingError))


server_logger = logging.getLogger(__name__)
"""A malformed request gets its 400 and no traceback, which could quote its token."""
server_logger.addFilter(_is_our_fault)

"""Private. HTTP sessions that send each request once, and words for their failures."""

import os
import ssl

import aiohttp

NOT_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
"""Failures that come before the first byte of a request."""
FAILED = (aiohttp.ClientError, TimeoutError)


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


def cause(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", error.certificate_error)
        return f"its certificate is not trusted: {reason}"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its name was not found"
    if isinstance(error, ssl.SSLError):
        return "it does not speak TLS"
    if isinstance(error, aiohttp.ClientConnectorError) and error.errno:
        return os.strerror(error.errno).lower()
    if isinstance(error, aiohttp.ClientResponseError):
        return "its answer is not HTTP"
    return "the connection was closed"


def node_session() -> aiohttp.ClientSession:
    """For agents and proxies. It has no token, which they must never see."""
    return aiohttp.ClientSession(
        # Idle connections go before any server would close them under a request.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1),
        cookie_jar=aiohttp.DummyCookieJar(),
        middlewares=[send_once],
    )

"""HTTP sessions that send each request once, and descriptions of their failures."""

import os
import ssl
from typing import Any

import aiohttp

from towpath.system.http import MAX_HEADER_BYTES, send_once
from towpath.system.tls import NODE_NAME, client_context

FAILED = (aiohttp.ClientError, TimeoutError)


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
    """A session for agents and proxies. It has no token, because they must never see one."""
    return aiohttp.ClientSession(
        # Idle connections are closed early, before a server's own timeout can race a request.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1),
        cookie_jar=aiohttp.DummyCookieJar(),
        middlewares=[send_once],
        max_field_size=MAX_HEADER_BYTES,
    )


def node_url(address: str, path: str, ca: str | None) -> tuple[str, dict[str, Any]]:
    """The URL of a node's port, and the options that verify it."""
    if ca is None:
        return f"http://{address}{path}", {}
    return f"https://{address}{path}", {"ssl": client_context(ca), "server_hostname": NODE_NAME}

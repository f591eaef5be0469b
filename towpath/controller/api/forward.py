"""A follower passes requests on to the leader.

It does not redirect, because HTTP clients drop the token when a redirect changes the host.
"""

import asyncio
from typing import Any

import aiohttp
from aiohttp import web
from yarl import URL

from towpath.controller.controller import Controller
from towpath.controller.state.refusals import TryAgain
from towpath.system.http import STREAM_TIMEOUT, send_once
from towpath.system.serving import stream_reply
from towpath.system.tls import CONTROLLER_NAME, is_loopback

FORWARDED = "x-towpath-forwarded"
_PASSED_ON = (
    "Authorization",
    "Content-Type",
    "Content-Length",
    "Content-Encoding",
    "Accept-Encoding",
)
_PASSED_BACK = ("Content-Type", "Content-Encoding", "Retry-After", "WWW-Authenticate")
_TIMEOUT = aiohttp.ClientTimeout(sock_read=330, sock_connect=2)
_LOOK_AGAIN_S = 0.5
_SHARED_WITHIN_S = 5
"""A new leader shares the CA once it has read the store."""


async def forward(
    request: web.Request, controller: Controller, leader: str, *, streams: bool
) -> web.StreamResponse:
    exchange = asyncio.create_task(_exchange(request, controller, leader, streams))
    try:
        # A leader that is paused or cut off never answers, so its successor ends the wait.
        while not exchange.done() and controller.store.leader == leader:
            await asyncio.wait([exchange], timeout=_LOOK_AGAIN_S)
        if exchange.done():
            return exchange.result()
        cause = "The leader changed"
    except (aiohttp.ClientError, TimeoutError) as error:
        cause = f"The leader at {leader} did not answer ({str(error) or 'timed out'})"
    finally:
        exchange.cancel()
    changes = request.method != "GET" and not streams
    doubt = "check whether the change was made, then " if changes else ""
    raise TryAgain(f"{cause}; {doubt}try again.")


async def _way(controller: Controller, url: URL) -> tuple[URL, dict[str, Any]]:
    """The URL and the options for TLS. A leader with `--api-cert` is verified by its host name."""
    if (url.scheme == "http" and is_loopback(url.host or "")) or controller.store.shared is None:
        return url, {}
    if url.scheme == "https" and (controller.settings.api_cert or controller.settings.ca_file):
        return url, {}
    async with asyncio.timeout(_SHARED_WITHIN_S):
        while not controller.store.shared:
            await asyncio.sleep(0.02)
    tls = {"ssl": controller.identity.client(), "server_hostname": CONTROLLER_NAME}
    return url.with_scheme("https").with_port(url.port), tls


async def _exchange(
    request: web.Request, controller: Controller, leader: str, streams: bool
) -> web.StreamResponse:
    url, tls = await _way(controller, URL(leader + request.rel_url.raw_path_qs, encoded=True))
    headers = {name: request.headers[name] for name in _PASSED_ON if name in request.headers}
    async with controller.session.request(
        request.method,
        url,
        **tls,
        headers=headers | {FORWARDED: "1"},
        data=request.content if request.can_read_body else None,
        timeout=STREAM_TIMEOUT if streams else _TIMEOUT,
        allow_redirects=False,
        middlewares=[] if request.method == "GET" else [send_once],
        auto_decompress=False,
        skip_auto_headers=["Accept-Encoding"],
    ) as response:
        if streams:
            return await stream_reply(response, request)
        headers = {
            name: response.headers[name] for name in _PASSED_BACK if name in response.headers
        }
        return web.Response(status=response.status, body=await response.read(), headers=headers)

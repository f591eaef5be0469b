"""Hands a chat from the dashboard to this node's gateway, and streams the reply back."""

import asyncio
from pathlib import Path

import aiohttp
from aiohttp import web

from towpath.system.files import short_socket_path
from towpath.system.http import STREAM_TIMEOUT
from towpath.system.serving import stream_reply
from towpath.wire.endpoint import API_PREFIX, RELAY_HEADER

_LOOK_AGAIN_S = 0.5


async def relay_chat(
    request: web.Request, body: bytes, socket: Path, secret: str
) -> web.StreamResponse:
    """Raises `aiohttp.ClientError` if the gateway fails before its reply has begun."""
    exchange = asyncio.create_task(_exchange(request, body, socket, secret))
    try:
        # An agent's handler outlives its caller, and a model must not go on writing for nobody.
        while not exchange.done() and request.transport is not None:
            await asyncio.wait([exchange], timeout=_LOOK_AGAIN_S)
        return exchange.result() if exchange.done() else web.Response()
    finally:
        exchange.cancel()


async def _exchange(
    request: web.Request, body: bytes, socket: Path, secret: str
) -> web.StreamResponse:
    with short_socket_path(socket.parent, socket.name) as path:
        connector = aiohttp.UnixConnector(path)
        async with (
            aiohttp.ClientSession(connector=connector, timeout=STREAM_TIMEOUT) as session,
            session.post(
                f"http://{request.host}{API_PREFIX}/chat/completions",
                data=body,
                headers={"Content-Type": "application/json", RELAY_HEADER: secret},
                allow_redirects=False,
            ) as reply,
        ):
            return await stream_reply(reply, request)

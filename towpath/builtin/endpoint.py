"""The built-in proxy's link to the gateway. `towpath.wire.endpoint` describes it."""

import asyncio
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web

from towpath.builtin.attempt import Attempt
from towpath.builtin.context import IDLE_CONNECTION_S, Context, transparent_session
from towpath.builtin.relay import LogEntry, OwnReply, Relay
from towpath.builtin.routing import ENDPOINT, stripped_prefix
from towpath.wire.endpoint import API_PREFIX, GATEWAY_SOCKET, RETURN_SOCKET
from towpath.wire.targets import GROUP_HEADER

ASK_TIMEOUT_S = 4
_NO_TIMEOUT_S = 24 * 86_400
"""The hop to the gateway has no timeout. The app's timeouts apply when the request comes back."""


class GatewayError(OwnReply):
    """The gateway gave no answer, so the proxy words the error as the gateway would."""

    def response(self) -> web.Response:
        # One body has the members that OpenAI's and Anthropic's clients each look for.
        error = {"type": "api_error", "message": str(self), "param": None, "code": None}
        return web.json_response({"type": "error", "error": error}, status=self.status)


class GatewayLink:
    """The two sockets between the proxy and its gateway."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A socket's path may have only 107 bytes, so it is given relative to a descriptor.
        self._descriptor = os.open(directory, os.O_PATH)
        self._directory = Path(f"/proc/self/fd/{self._descriptor}")
        self._session = transparent_session(
            aiohttp.UnixConnector(
                str(self._directory / GATEWAY_SOCKET), limit=0, keepalive_timeout=IDLE_CONNECTION_S
            )
        )

    def bind_return_socket(self) -> socket.socket:
        path, listener = self._directory / RETURN_SOCKET, socket.socket(socket.AF_UNIX)
        try:
            path.unlink(missing_ok=True)
            listener.bind(str(path))
            path.chmod(0o600)
        except OSError:
            listener.close()
            raise
        return listener

    async def close(self) -> None:
        await self._session.close()
        os.close(self._descriptor)

    async def ask(self, method: str, path: str, **content: Any) -> int | None:
        """The status of the gateway's answer, or None if it gives none in time."""
        with suppress(aiohttp.ClientError, OSError):
            async with (
                asyncio.timeout(ASK_TIMEOUT_S),
                self._session.request(method, f"http://gateway{path}", **content) as reply,
            ):
                return reply.status
        return None

    async def forward(
        self, context: Context, request: web.BaseRequest, entry: LogEntry, key: str
    ) -> web.StreamResponse:
        """`key` is `ENDPOINT`, or the group whose own route the request is for."""
        relay, path = Relay(context, request, entry), request.rel_url.raw_path
        if key == ENDPOINT:
            prefix = context.table.endpoint_route.rstrip("/")
            path = API_PREFIX + path.removeprefix(prefix)
            outgoing = relay.outgoing_headers("" if prefix == API_PREFIX else prefix)
        else:
            prefix = stripped_prefix(context.table.routes[key].group)
            path = path.removeprefix(prefix) or "/"
            outgoing = relay.outgoing_headers(prefix)
            outgoing[GROUP_HEADER] = key
        attempt = Attempt("", "gateway", None, _NO_TIMEOUT_S)
        try:
            with context.traffic.serving():
                async with relay.send(self._session, attempt, path, outgoing) as reply:
                    if key != ENDPOINT:
                        relay.restore_location(reply, prefix, outgoing)
                    return await relay.pass_back(reply, attempt)
        except aiohttp.ClientConnectorError:
            raise GatewayError(
                503, "The gateway of this node is not running; try again, or see towpath status."
            ) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
            if relay.response is not None:
                return relay.break_off(relay.response)
            raise GatewayError(
                502, "The gateway of this node stopped before it answered; try again."
            ) from None

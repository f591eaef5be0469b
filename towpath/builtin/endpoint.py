"""The built-in proxy's link to the gateway. `towpath.wire.endpoint` describes it."""

import os
import socket
from pathlib import Path

import aiohttp
from aiohttp import web

from towpath.builtin.attempt import Attempt
from towpath.builtin.context import IDLE_CONNECTION_S, Context, transparent_session
from towpath.builtin.relay import LogEntry, OwnReply, Relay
from towpath.wire.endpoint import API_PREFIX, GATEWAY_SOCKET, RETURN_SOCKET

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

    async def forward(
        self, context: Context, request: web.BaseRequest, entry: LogEntry
    ) -> web.StreamResponse:
        relay, prefix = Relay(context, request, entry), context.table.endpoint_route.rstrip("/")
        path = API_PREFIX + request.rel_url.raw_path.removeprefix(prefix)
        outgoing = relay.outgoing_headers("" if prefix == API_PREFIX else prefix)
        attempt = Attempt("", "gateway", None, _NO_TIMEOUT_S)
        try:
            with context.traffic.serving():
                async with relay.send(self._session, attempt, path, outgoing) as reply:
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

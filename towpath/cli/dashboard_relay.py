"""Serves the dashboard on loopback, so that a browser needs neither the cluster's CA nor a token.

Other users of this machine can reach the port too. So the page gets a secret of its own in place of
a token, and only a request that has that secret is sent on with the real one.
"""

import re
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp
import click
from aiohttp import web
from yarl import URL

from towpath.client.api import Api
from towpath.system.http import STREAM_TIMEOUT, send_once
from towpath.system.network import listen

_PAGE = re.compile(r"/|/dashboard(/\w[\w.-]*)+")
_PASSED_BACK = (
    "Content-Type",
    "Content-Security-Policy",
    "X-Content-Type-Options",
    "Cache-Control",
)


class Relay:
    def __init__(self, api: Api, port: int) -> None:
        self._api, self._secret = api, secrets.token_urlsafe(24)
        self._opening: str | None = f"/open/{secrets.token_urlsafe(24)}"
        self.link = f"http://127.0.0.1:{port}/#token={self._secret}"
        self.single_use_link = f"http://127.0.0.1:{port}{self._opening}"
        """This one is for a browser's command line, which other users can read."""

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == self._opening:
            self._opening = None
            return web.Response(status=302, headers={"Location": self.link})
        shown = request.headers.get("Authorization", "").encode(errors="replace")
        is_page = request.method == "GET" and _PAGE.fullmatch(request.rel_url.raw_path)
        if not (is_page or secrets.compare_digest(shown, f"Bearer {self._secret}".encode())):
            problem = {"error": "Open the link that `towpath dashboard` has printed."}
            return web.json_response(problem, status=401)
        try:
            return await self._pass_on(request)
        except aiohttp.ClientError:
            with suppress(Exception):
                await self._api.client_key()  # This moves on to a controller that answers.
            return web.json_response({"error": "The controller does not answer."}, status=503)

    async def _pass_on(self, request: web.BaseRequest) -> web.StreamResponse:
        async with self._api.session.request(
            request.method,
            URL(self._api.url + request.rel_url.raw_path_qs, encoded=True),
            data=await request.read() or None,
            headers={"Content-Type": "application/json"},
            timeout=STREAM_TIMEOUT,
            allow_redirects=False,
            middlewares=[] if request.method == "GET" else [send_once],
        ) as reply:
            headers = {name: reply.headers[name] for name in _PASSED_BACK if name in reply.headers}
            response = web.StreamResponse(status=reply.status, headers=headers)
            await response.prepare(request)
            try:
                async for data in reply.content.iter_any():
                    await response.write(data)
            except (aiohttp.ClientError, ConnectionError):
                if request.transport:  # The page must not take half a reply for a whole one.
                    request.transport.close()
            return response


@asynccontextmanager
async def relaying(api: Api, port: int) -> AsyncIterator[Relay]:
    try:
        listener = listen("127.0.0.1", port)
    except OSError as error:
        raise click.ClickException(
            f"Cannot listen on port {port} ({error.strerror}); choose another with --port."
        ) from error
    relay = Relay(api, listener.getsockname()[1])
    server = web.Server(relay.handle, handler_cancellation=True, access_log=None)
    runner = web.ServerRunner(server, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield relay
    finally:
        await runner.cleanup()

"""The two listeners of a running proxy, and the pages that it answers itself."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from aiohttp import web

from towpath.builtin.access_log import AccessLog
from towpath.builtin.context import Context
from towpath.builtin.exchange import Exchange
from towpath.builtin.headers import REQUEST_ID, request_id
from towpath.builtin.relay import LogEntry, OwnReply
from towpath.system.http import BACKLOG, MAX_HEADER_BYTES, server_logger
from towpath.wire.targets import GROUP_HEADER, REFUSED_HEADER

HEALTH_PATH = "/-/healthz"
ROUTES_PATH = "/-/routes"
STOP_GRACE_S = 2.0

_Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class Server:
    def __init__(self, context: Context, access_log: AccessLog) -> None:
        self.context = context
        self._access_log = access_log
        self._listeners: list[tuple[asyncio.Server, web.Server]] = []

    async def listen(self, ip: str, port: int, handler: _Handler) -> None:
        loop, server = asyncio.get_running_loop(), web.Server(handler, handler_cancellation=True)

        def connect() -> web.RequestHandler:
            return web.RequestHandler(
                server,
                loop=loop,
                keepalive_timeout=self.context.options.settings.keep_alive_timeout,
                logger=server_logger,
                access_log=None,  # type: ignore[arg-type]  # aiohttp documents None as "off".
                auto_decompress=False,
                max_line_size=MAX_HEADER_BYTES,
                max_field_size=MAX_HEADER_BYTES,
            )

        listener = await loop.create_server(connect, ip, port, backlog=BACKLOG)
        self._listeners.append((listener, server))

    async def close(self, *, kill: bool) -> None:
        self.context.stopping = True
        for listener, _ in self._listeners:
            listener.close()
        deadline = time.monotonic() + (0 if kill else STOP_GRACE_S)
        while self.context.traffic.active and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        for _, server in self._listeners:
            if self.context.traffic.active:
                for connection in server.connections:
                    if connection.transport:
                        connection.transport.abort()
            server.pre_shutdown()
            await server.shutdown(STOP_GRACE_S)
        await self.context.session.close()

    async def public(self, request: web.BaseRequest) -> web.StreamResponse:
        entry = LogEntry(request_id(request.headers), time.monotonic())
        path = request.rel_url.raw_path
        if path == HEALTH_PATH:
            return self._own(self._health(), entry)
        try:
            return await self._route(request, path, entry)
        except OwnReply as own_reply:
            return self._own(web.Response(status=own_reply.status, text=f"{own_reply}\n"), entry)
        finally:
            if self.context.options.settings.access_log:
                self._access_log.write(request, entry)

    async def peer(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.rel_url.raw_path == HEALTH_PATH and GROUP_HEADER not in request.headers:
            return self._health()
        return web.Response(
            status=503,
            headers={REFUSED_HEADER: "1"},
            text="The built-in proxy takes no forwarded or pinned requests.\n",
        )

    async def _route(
        self, request: web.BaseRequest, path: str, entry: LogEntry
    ) -> web.StreamResponse:
        table = self.context.table
        if not self.context.options.synced:
            raise OwnReply(503, "This proxy has not received its routes yet.")
        if path == ROUTES_PATH:
            return self._own(web.json_response(table.listing()), entry)
        key = table.match(request.headers.get("host", ""), path)
        if key is None:
            raise OwnReply(404, f"No app has this route. {ROUTES_PATH} lists those that exist.")
        entry.app = table.routes[key].group.app_name
        return await Exchange(self.context, request, key, entry).run()

    def _health(self) -> web.Response:
        if self.context.draining:
            return web.Response(status=503, text="This node is draining.\n")
        if not self.context.options.synced:
            return web.Response(status=503, text="This proxy has not received its routes yet.\n")
        return web.Response(text="success")

    def _own(self, response: web.Response, entry: LogEntry) -> web.Response:
        entry.status = response.status
        response.headers[REQUEST_ID] = entry.request_id
        if response.status == 503:
            response.headers["retry-after"] = "1"
        if self.context.draining:
            response.force_close()
        return response

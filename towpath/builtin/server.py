"""The listeners of a running proxy, and the pages that it answers itself."""

import asyncio
import re
import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web

from towpath.builtin.access_log import AccessLog
from towpath.builtin.context import Context
from towpath.builtin.endpoint import GatewayError, GatewayLink
from towpath.builtin.exchange import Exchange, Renamed
from towpath.builtin.guarded import Guarded
from towpath.builtin.headers import LARGE_HEAD, REQUEST_ID, is_too_large, request_id
from towpath.builtin.relay import LogEntry, OwnReply
from towpath.builtin.routing import ENDPOINT, host_name
from towpath.config.settings import AgentSettings
from towpath.system.listener import Listener, Timeouts
from towpath.system.network import listen
from towpath.system.serving import is_safe
from towpath.system.tls import NEEDS_TLS
from towpath.wire.endpoint import ERROR_HEADER, KEYS_PATH, RELAY_HEADER, RENAMED
from towpath.wire.security import ACME_PATH
from towpath.wire.targets import GROUP_HEADER, REFUSED_HEADER, group_key

HEALTH_PATH = "/-/healthz"
ROUTES_PATH = "/-/routes"
NO_GATEWAY = "The gateway of this node does not answer.\n"
STOP_GRACE_S = 2.0
PUBLIC_SHARE_OF_FILES, PEER_SHARE_OF_FILES = 0.3, 0.1
"""The proxy shares the agent's descriptors, and each request needs another for its replica."""
UNKNOWN_GROUP_S = 2.0
"""The gateway may learn of a new app a moment before the proxy, so its request waits this long."""

_ACME_TOKEN = re.compile(r"[A-Za-z0-9_-]+")
_Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class Server:
    def __init__(self, context: Context, access_log: AccessLog, settings: AgentSettings) -> None:
        self.context, self._plain_networks = context, settings.plain_http
        self._guarded = Guarded(context)
        self._access_log = access_log
        self._listeners: list[Listener] = []
        self._gateway: GatewayLink | None = None
        self.linked: set[str] = set()

    async def listen(self, ip: str, port: int, handler: _Handler) -> None:
        family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        share = PUBLIC_SHARE_OF_FILES if handler == self.public else PEER_SHARE_OF_FILES
        self._serve(socket.create_server((ip, port), family=family), handler, share)

    def listen_for_link(self, app: str, ip: str, port: int) -> None:
        handler = partial(self.public, linked=group_key(app, "http"))
        self._serve(listen(ip, port), handler, PEER_SHARE_OF_FILES)
        self.linked.add(app)

    async def link_gateway(self, directory: Path) -> None:
        """Set up the sockets to and from the gateway, unless that has been done."""
        if self._gateway:
            return
        link = GatewayLink(directory)
        try:
            self._serve(link.bind_return_socket(), self._from_gateway, PUBLIC_SHARE_OF_FILES)
        except OSError:
            await link.close()
            raise
        self._gateway = link

    def _serve(self, sock: socket.socket, handler: _Handler, share: float) -> None:
        server = web.Server(handler, handler_cancellation=True)
        tls = self._guarded.tls if handler == self.peer else None
        self._listeners.append(
            Listener(
                sock, server, share=share, tls=tls, timeouts=self._timeouts, large_head=LARGE_HEAD
            )
        )

    def _timeouts(self) -> Timeouts:
        settings = self.context.options.settings
        return Timeouts(settings.header_timeout, settings.keep_alive_timeout)

    async def close(self, *, kill: bool) -> None:
        self.context.stopping = True
        for listener in self._listeners:
            await listener.close()
        deadline = time.monotonic() + (0 if kill else STOP_GRACE_S)
        while self.context.traffic.active and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        for server in (listener.server for listener in self._listeners):
            if self.context.traffic.active:
                for connection in server.connections:
                    if connection.transport:
                        connection.transport.abort()
            server.pre_shutdown()
            await server.shutdown(STOP_GRACE_S)
        await self.context.session.close()
        await self.context.single_use_session.close()
        await self.context.tls_session.close()
        if self._gateway:
            await self._gateway.close()

    async def public(
        self, request: web.BaseRequest, linked: str | None = None
    ) -> web.StreamResponse:
        entry = LogEntry(request_id(request.headers), time.monotonic())
        path = request.rel_url.raw_path
        if path == HEALTH_PATH:
            response = self._health()
            if response.status == 200 and await self._ask_gateway("GET", path) is None:
                response = web.Response(status=503, text=NO_GATEWAY)
            return self._own(response, entry)
        try:
            return await self._route(request, path, entry, linked)
        except OwnReply as own_reply:
            return self._own(own_reply.response(), entry)
        finally:
            self._log(request, entry)

    async def _from_gateway(self, request: web.BaseRequest) -> web.StreamResponse:
        entry = LogEntry(request_id(request.headers), time.monotonic())
        key = request.headers.get(GROUP_HEADER, "")
        entry.app = key.partition("/")[0]
        try:
            if key not in self.context.table.routes:
                await self.context.route_changed(key, UNKNOWN_GROUP_S)
            return await Exchange(self.context, request, key, entry, from_gateway=True).run()
        except OwnReply as own_reply:
            response = self._own(own_reply.response(), entry)
            response.headers[ERROR_HEADER] = RENAMED if isinstance(own_reply, Renamed) else "proxy"
            return response
        finally:
            self._log(request, entry)

    def _log(self, request: web.BaseRequest, entry: LogEntry) -> None:
        if self.context.options.settings.access_log:
            self._access_log.write(request, entry)

    async def peer(self, request: web.BaseRequest) -> web.StreamResponse:
        if self.context.options.encryption == "required" and not is_safe(
            request, self._plain_networks
        ):
            return web.Response(status=426, text=f"{NEEDS_TLS}\n")
        if port := self._guarded.port_of(request):
            entry = LogEntry(request_id(request.headers), time.monotonic())
            try:
                return await self._guarded.pass_on(request, port, entry)
            except OwnReply as own_reply:
                response = self._own(own_reply.response(), entry)
                response.headers[ERROR_HEADER] = "proxy"
                return response
        if request.rel_url.raw_path == HEALTH_PATH and GROUP_HEADER not in request.headers:
            return self._health()
        from_daemon = not request.secure or self._guarded.is_from_daemon(request)
        if request.rel_url.raw_path == KEYS_PATH and from_daemon:  # The gateway checks the secret.
            secret = {RELAY_HEADER: request.headers.get(RELAY_HEADER, "")}
            sized = secret | {"content-length": str(request.content_length or 0)}
            status = await self._ask_gateway("PUT", KEYS_PATH, data=request.content, headers=sized)
            return web.Response(status=status or 503)
        return web.Response(
            status=503,
            headers={REFUSED_HEADER: "1"},
            text="The built-in proxy takes no forwarded or pinned requests.\n",
        )

    async def _ask_gateway(self, method: str, path: str, **content: Any) -> int | None:
        """The status of its answer, if any. A node without models needs no gateway."""
        if not self.context.table.has_models:
            return 204
        return await self._gateway.ask(method, path, **content) if self._gateway else None

    async def _route(
        self, request: web.BaseRequest, path: str, entry: LogEntry, linked: str | None
    ) -> web.StreamResponse:
        table = self.context.table
        if is_too_large(request.raw_path, request.raw_headers):
            raise OwnReply(431, LARGE_HEAD)
        if not self.context.options.synced:
            raise OwnReply(503, "This proxy has not received its routes yet.")
        if path == ROUTES_PATH:
            return self._own(web.json_response(table.listing()), entry)
        host, https = request.headers.get("host", ""), self.context.options.https
        token = path.removeprefix(ACME_PATH)
        if https.thumbprint and host_name(host) in https.hosts and _ACME_TOKEN.fullmatch(token):
            return self._own(web.Response(text=f"{token}.{https.thumbprint}"), entry)
        key = linked or table.match(host, path)
        if key is None or (linked and linked not in table.routes):
            text = f"No app has this route. {ROUTES_PATH} lists those that exist."
            if table.has_models:
                text += f" For models, the base URL must end in {table.endpoint_route}."
            raise OwnReply(404, text)
        if key == ENDPOINT or table.routes[key].group.route_needs_key:
            if self._gateway is None:
                raise GatewayError(503, "This node cannot reach its gateway; see towpath status.")
            return await self._gateway.forward(self.context, request, entry, key)
        entry.app = table.routes[key].group.app_name
        return await Exchange(self.context, request, key, entry, by_link=bool(linked)).run()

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

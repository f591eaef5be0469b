"""The built-in proxy, as the agent drives it."""

import asyncio
import os
from collections.abc import Mapping

from towpath.builtin.access_log import AccessLog
from towpath.builtin.context import Context
from towpath.builtin.server import Server
from towpath.config.units import join_address, split_address
from towpath.system.network import try_bind
from towpath.wire.proxy import ProxyError, ProxyOptions, ProxySetup, Sample, ServedGroup, tls_report
from towpath.wire.security import TlsReport


class BuiltinProxy:
    """A `Proxy` on the agent's own event loop: it starts, stops and dies with the agent."""

    def __init__(self, setup: ProxySetup) -> None:
        self._setup = setup
        self._public = (setup.public_ip, setup.agent.http_port)
        self._peer = (setup.address, setup.peer_port)
        self._access_log = AccessLog(setup.directory / "access.log")
        self._server: Server | None = None

    @property
    def pid(self) -> int | None:
        return os.getpid() if self._server else None

    @property
    def reloads(self) -> Mapping[str, int]:
        return {}

    @property
    def warning(self) -> str | None:
        if self._setup.agent.tls_cert:
            return "The built-in proxy has no TLS, so --tls-cert is unused; use --proxy haproxy."
        return self._access_log.trouble

    @property
    def tls(self) -> TlsReport | None:
        return tls_report(self._server.context.options) if self._server else None

    async def adopt(self) -> dict[str, tuple[str, str]]:
        return {}

    def preflight(self) -> None:
        if self._server:
            return
        for address in (self._public, self._peer):
            try:
                try_bind(*address)
            except OSError as error:
                raise self._cannot_listen(address, error) from error

    async def sync(
        self, options: ProxyOptions, routes: Mapping[str, ServedGroup], changed: set[str] | None
    ) -> None:
        if self._server and self._server.context.options.public != options.public:
            await self.stop()
        agent, notify = self._setup.agent, self._setup.notify
        server = self._server or Server(
            Context(options, agent.node, join_address(*self._peer), notify), self._access_log, agent
        )
        context = server.context
        context.options, context.table.endpoint_route = options, options.settings.gateway_route
        if changed is None or self._server is None:
            changed = {*routes, *context.table.routes}
        for key in changed:
            context.set_route(key, routes.get(key))
        if self._server is None:
            await self._start(server)
        for app in options.links.keys() - server.linked:
            try:
                server.listen_for_link(app, *options.links[app])
            except OSError as error:
                raise self._cannot_listen(options.links[app], error) from error
        if context.table.has_models:
            await self._link_gateway(server)

    async def sample(self) -> Sample:
        if self._server is None:
            return Sample()
        return self._server.context.traffic.sample(self._server.context.table.routes)

    async def maintain(self) -> None:
        if self._server:
            limit = self._server.context.options.settings.log_file_size
            await asyncio.to_thread(self._access_log.rotate, limit)

    async def running_on(self, group: str, target: str) -> int:
        running = self._server.context.traffic.running if self._server else {}
        return running[group][target] if group in running else 0

    async def dispatching(self, pin: str) -> bool:
        """Only an app's home has reservations, and the built-in proxy is never a home."""
        return False

    async def cut(self, ip: str) -> None:
        for attempt in self._server.context.traffic.attempts if self._server else ():
            if split_address(attempt.address)[0] == ip:
                attempt.cut()

    async def reload(self, reason: str) -> None:
        """There is no worker to replace, and every setting takes effect in `sync`."""

    async def stop(self, *, kill: bool = False) -> None:
        server, self._server = self._server, None
        if server:
            await server.close(kill=kill)
            self._access_log.close()

    async def detach(self) -> None:
        await self.stop()

    async def _start(self, server: Server) -> None:
        public = [(self._public, server.public)] if server.context.options.public else []
        for address, handler in (*public, (self._peer, server.peer)):
            try:
                await server.listen(*address, handler)
            except OSError as error:
                await server.close(kill=True)
                raise self._cannot_listen(address, error) from error
        self._server = server

    async def _link_gateway(self, server: Server) -> None:
        try:
            await server.link_gateway(self._setup.directory)
        except OSError as error:
            raise ProxyError(
                f"Cannot make the gateway's socket in {self._setup.directory} ({error.strerror}); "
                "free space there, or fix its permissions."
            ) from error

    def _cannot_listen(self, address: tuple[str, int], error: OSError) -> ProxyError:
        flag = {self._public: "--http-port", self._peer: "--peer-port"}.get(address)
        return ProxyError(
            f"Cannot listen on {join_address(*address)} ({os.strerror(error.errno or 0)}); "
            + (f"free that port or choose another with {flag}." if flag else "free that port.")
        )

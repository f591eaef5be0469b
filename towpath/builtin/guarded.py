"""The built-in proxy's side of TLS at the peer port, and its way to the node's guarded replicas."""

import asyncio
import ssl
from weakref import WeakKeyDictionary

import aiohttp
from aiohttp import web

from towpath.builtin import headers
from towpath.builtin.attempt import Attempt
from towpath.builtin.context import Context
from towpath.builtin.exchange import Exchange
from towpath.builtin.relay import LogEntry, OwnReply, Relay
from towpath.config.units import join_address
from towpath.system.serving import caller
from towpath.system.tls import server_context
from towpath.wire.proxy import GUARDED_HOST
from towpath.wire.request_limits import MAX_HOPS
from towpath.wire.security import Credentials
from towpath.wire.targets import ONLY_HEADER

REROUTE_PAUSE_S = 0.4
"""This keeps two nodes with dead replicas from passing a request to and fro at full speed."""
_NO_TIMEOUT_S = 24 * 86_400


class Guarded:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._tls: tuple[Credentials, ssl.SSLContext] | None = None
        self._ports: WeakKeyDictionary[object, int] = WeakKeyDictionary()

    def tls(self) -> ssl.SSLContext | None:
        if (own := self._context.options.credentials) is None:
            return None
        if not self._tls or self._tls[0] != own:
            self._tls = own, server_context(own.certificate, own.ca)
            self._tls[1].sni_callback = self._note_name
        return self._tls[1]

    def _note_name(self, connection: object, name: str | None, _: object) -> int | None:
        if (label := (name or "").partition(".")[0]).isdecimal():
            if int(label) not in self._context.options.guarded:
                return ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME
            self._ports[connection] = int(label)
        return None

    def port_of(self, request: web.BaseRequest) -> int | None:
        """The port of the replica that this connection's TLS name has asked for."""
        connection = request.get_extra_info("ssl_object")
        return self._ports.get(connection) if connection else None

    def is_from_daemon(self, request: web.BaseRequest) -> bool:
        daemon = caller(request)
        return daemon is not None and daemon.id not in self._context.options.revoked_nodes

    async def pass_on(
        self, request: web.BaseRequest, port: int, entry: LogEntry
    ) -> web.StreamResponse:
        """The sender counts, limits and logs the request, and enforces its timeout."""
        context, key = self._context, self._context.options.guarded.get(port)
        if key is None or not self.is_from_daemon(request):
            raise OwnReply(403, "Only this cluster's nodes may reach its guarded replicas.")
        relay, path = Relay(context, request, entry), request.rel_url.raw_path
        attempt = Attempt(key, join_address(GUARDED_HOST, port), None, _NO_TIMEOUT_S)
        outgoing = headers.passed_on(request.headers)
        try:
            async with relay.send(context.single_use_session, attempt, path, outgoing) as reply:
                return await relay.pass_back(reply, attempt)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            hops = headers.hops(request.headers)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
            if relay.response is not None:
                return relay.break_off(relay.response)
            raise OwnReply(502, "The replica gave no valid answer.") from None
        # The sender cannot retry what it has sent, so the request is routed anew here.
        if ONLY_HEADER in request.headers or hops >= MAX_HOPS - 1:
            raise OwnReply(503, "No replica could be reached.")
        await asyncio.sleep(REROUTE_PAUSE_S if hops > 1 else 0)
        return await Exchange(context, request, key, entry, rerouted=relay).run()

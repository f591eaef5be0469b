"""The agent's own endpoints, for its peers, the controller, clients and Prometheus."""

import asyncio
import hashlib
import hmac
import ssl
from collections.abc import Awaitable, Callable
from functools import cached_property, lru_cache
from http import HTTPStatus
from typing import TYPE_CHECKING, Literal, TypeVar

import aiohttp
from aiohttp import web
from pydantic import ValidationError

from towpath.agent.doctor import examine
from towpath.agent.gateway.relay import relay_chat
from towpath.agent.gateway.request_log import read_requests
from towpath.agent.limits.reservations import Outcome
from towpath.agent.node import Node
from towpath.agent.probes.sender import ProbeFailed
from towpath.agent.replicas.client import refusal as unwanted_status
from towpath.config.names import check_name
from towpath.system.serving import caller, is_safe
from towpath.system.tls import NEEDS_TLS, server_context
from towpath.system.trust import token_digest
from towpath.wire.base import Wire
from towpath.wire.proxy import ProxyError
from towpath.wire.report import LogQuery, Reservation
from towpath.wire.request_log import RequestQuery
from towpath.wire.runs import Exchange
from towpath.wire.status import Problem

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
Credential = Literal["peer key", "controller's key", "client key", "token"]
Body = TypeVar("Body", bound=Wire)

MAX_BODY = 2**20
MAX_METRICS_BYTES = 16 * 2**20
METRICS_TIMEOUT_S = 30.0
RESERVATION = "/v1/reservations/{pin:[0-9a-f]{32}}"
REFUSALS = {
    Outcome.FULL: (409, "That replica has no free slot; try another."),
    Outcome.SPENT: (409, "That pin was released, has expired or is in use; make a new one."),
    Outcome.UNKNOWN_TARGET: (404, "That replica is not a target of that group; choose again."),
    Outcome.NOT_HOME: (421, "This node is not that app's home; try the next in its homes."),
}

_server_context = lru_cache(maxsize=1)(server_context)


class _Refusal(Exception):
    def __init__(self, status: int, sentence: str) -> None:
        self.status, self.sentence = status, sentence


def _reply(body: Wire, status: int = 200) -> web.Response:
    return web.json_response(text=body.model_dump_json(exclude_none=True), status=status)


async def _read(request: web.Request) -> bytes:
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise _Refusal(413, f"The body is larger than {MAX_BODY // 2**20} MiB.") from None
    except OSError:  # The client disconnected, which does not cancel an agent's handlers.
        raise _Refusal(400, "The body broke off.") from None


async def _body(request: web.Request, kind: type[Body]) -> Body:
    try:
        return kind.model_validate_json(await _read(request))
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "body"
        raise _Refusal(422, f"{where}: {fault['msg']}.") from None


def _bearer(request: web.Request) -> bytes:
    scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
    return secret.strip().encode(errors="surrogateescape") if scheme.lower() == "bearer" else b""


class Api:
    def __init__(self, node: Node) -> None:
        self._node = node

    def tls(self) -> ssl.SSLContext | None:
        own = self._node.view.credentials
        return _server_context(own.certificate, own.ca) if own else None

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY)
        app.add_routes(
            [
                web.get("/healthz", self._healthz),
                web.get("/metrics", self._needing("token", self._metrics)),
                web.get("/v1/replicas/{id}/metrics", self._needing("token", self._replica_metrics)),
                web.get("/v1/gossip", self._needing("peer key", self._gossip)),
                web.get("/v1/doctor", self._needing("controller's key", self._doctor)),
                web.post("/v1/logs/{app}", self._needing("controller's key", self._logs)),
                web.post("/v1/requests", self._needing("controller's key", self._requests)),
                web.post("/v1/runs/{id}", self._needing("controller's key", self._exchange)),
                web.post("/v1/chat", self._needing("controller's key", self._chat)),
                web.put(RESERVATION, self._needing("client key", self._reserve)),
                web.delete(RESERVATION, self._needing("client key", self._release)),
            ]
        )
        return app

    def _needing(self, credential: Credential, handler: Handler) -> Handler:
        async def guarded(request: web.Request) -> web.StreamResponse:
            node = self._node
            if node.view.encryption == "required" and not is_safe(
                request, node.settings.plain_http
            ):
                return _reply(Problem(error=NEEDS_TLS), HTTPStatus.UPGRADE_REQUIRED)
            if not self._authorized(request, credential):
                response = _reply(
                    Problem(error=f"Send this cluster's {credential} as a bearer."), 401
                )
                response.headers["WWW-Authenticate"] = "Bearer"
                return response
            try:
                return await handler(request)
            except _Refusal as refusal:
                return _reply(Problem(error=refusal.sentence), refusal.status)

        return guarded

    def _authorized(self, request: web.Request, credential: Credential) -> bool:
        if (assignment := self._node.view.assignment) is None:
            return False
        shown, keys = _bearer(request), assignment.keys
        if credential == "token":
            return token_digest(hashlib.sha256(shown).hexdigest()) in assignment.token_hashes
        accepted = [keys.client, keys.models] if credential == "client key" else [keys.peer]
        if request.secure and credential != "client key":
            # Every node has the peer key, and keeps it when it is forgotten.
            daemon = caller(request)
            if daemon is None or daemon.id in assignment.revoked_nodes:
                return False
            if credential == "controller's key" and not daemon.is_controller:
                return False
        return any(hmac.compare_digest(shown, key.encode()) for key in accepted)

    async def _healthz(self, request: web.Request) -> web.Response:
        return web.Response(text="ok")

    @cached_property
    def _registry(self) -> "CollectorRegistry":
        from towpath.agent.metrics import registry_for  # Imported at the first scrape.

        return registry_for(self._node)

    async def _metrics(self, request: web.Request) -> web.Response:
        from prometheus_client.exposition import choose_encoder

        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(self._registry), headers={"Content-Type": content_type})

    async def _replica_metrics(self, request: web.Request) -> web.Response:
        """Fetch a replica's `metrics` path with its `probe_headers`, and none of the caller's."""
        replica_id, assignment = request.match_info["id"], self._node.view.assignment
        order = assignment.run.get(replica_id) if assignment else None
        client = self._node.replicas.client_of(replica_id)
        if order is None or order.metrics is None or client is None:
            raise _Refusal(404, "No such replica runs here, or its app has no metrics path.")
        try:
            reply = await client.get(order.metrics, METRICS_TIMEOUT_S, limit=MAX_METRICS_BYTES)
            if reply.status != 200:
                raise unwanted_status(reply.status, "metrics")
        except ProbeFailed as error:
            raise _Refusal(502, f"The replica gave no metrics: {error}.") from None
        if len(reply.body) > MAX_METRICS_BYTES:
            raise _Refusal(502, "The replica's metrics are over 16 MiB; export fewer series.")
        content_type = reply.content_type or "text/plain"
        return web.Response(body=reply.body, headers={"Content-Type": content_type})

    async def _gossip(self, request: web.Request) -> web.Response:
        return _reply(self._node.failover.gossip())

    async def _doctor(self, request: web.Request) -> web.Response:
        return web.json_response({"findings": [f.document() for f in await examine(self._node)]})

    async def _logs(self, request: web.Request) -> web.Response:
        try:
            app = check_name(request.match_info["app"])
        except ValueError as error:
            raise _Refusal(422, f"{error}.") from None
        query = await _body(request, LogQuery)
        return _reply(await asyncio.to_thread(self._node.replicas.logs, app, query))

    async def _requests(self, request: web.Request) -> web.Response:
        query, node = await _body(request, RequestQuery), self._node
        return _reply(
            await asyncio.to_thread(
                read_requests, node.gateway.request_log, node.settings.node, query
            )
        )

    async def _exchange(self, request: web.Request) -> web.Response:
        if (attachment := self._node.replicas.attachment_of(request.match_info["id"])) is None:
            raise _Refusal(404, "No such command runs here.")
        return _reply(await attachment.exchange(await _body(request, Exchange)))

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body, keys = await _read(request), self._node.view.keys
        assert keys is not None  # The caller was authorized by them.
        try:
            return await relay_chat(request, body, self._node.gateway.socket, keys.relay)
        except (aiohttp.ClientError, OSError):
            raise _Refusal(503, "This node's gateway did not answer; try again.") from None

    async def _reserve(self, request: web.Request) -> web.Response:
        reservation, view = await _body(request, Reservation), self._node.view
        group = view.routing.groups.get(reservation.group)
        by_reader = view.keys and hmac.compare_digest(_bearer(request), view.keys.client.encode())
        if by_reader and group and group.closed_to_readers:
            raise _Refusal(403, "Readers cannot reserve an app that is internal or needs a key.")
        try:
            outcome = await self._node.reservations.reserve(request.match_info["pin"], reservation)
        except ProxyError as error:
            raise _Refusal(503, "This node's proxy is away; try again.") from error
        if outcome is not Outcome.RESERVED:
            raise _Refusal(*REFUSALS[outcome])
        return _reply(reservation)

    async def _release(self, request: web.Request) -> web.Response:
        await self._node.reservations.release(request.match_info["pin"])
        return web.Response(status=204)

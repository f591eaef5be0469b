"""The way of a request: to the leader, past the token check, to its operation, and back."""

from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from aiohttp import web

from towpath.config.errors import ConfigError
from towpath.controller.api import (
    apps,
    backups,
    cluster,
    dashboard,
    deployments,
    feeds,
    keys,
    nodes,
    runs,
)
from towpath.controller.api.bodies import Health
from towpath.controller.api.forward import FORWARDED, forward
from towpath.controller.api.gate import WINDOW_S, Gate, bearer
from towpath.controller.api.openapi import describe
from towpath.controller.api.operations import (
    MAX_BODY_BYTES,
    Call,
    Operation,
    Operations,
    Stream,
    json_response,
)
from towpath.controller.backup import Backup
from towpath.controller.controller import Controller, Leadership
from towpath.controller.state import refusals
from towpath.controller.state.refusals import Refusal, TryAgain
from towpath.system.serving import is_safe
from towpath.system.tls import NEEDS_TLS
from towpath.system.trust import TRUST_PATH, ca_mac
from towpath.wire.status import Problem

operation = Operations()

_DASHBOARD = Path(__file__).parent.parent / "dashboard"
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_STATUSES: dict[type[Refusal], int] = {
    refusals.Unauthenticated: 401,
    refusals.Forbidden: 403,
    refusals.NotFound: 404,
    refusals.Conflict: 409,
    refusals.TooLarge: 413,
    refusals.Invalid: 422,
    refusals.RateLimited: 429,
    refusals.TryAgain: 503,
}
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": str(WINDOW_S)},
    503: {"Retry-After": "1"},
}

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def _problem(status: int, error: str, field: str | None = None) -> web.Response:
    response = json_response(Problem(error=error, field=field), status)
    response.headers.update(_ERROR_HEADERS.get(status, {}))
    return response


def _explained(handler: Handler) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except Refusal as refusal:
            return _problem(_STATUSES[type(refusal)], str(refusal), refusal.field)
        except ConfigError as error:
            return _problem(422, str(error), error.field)

    return handle


class _Server:
    def __init__(self, controller: Controller) -> None:
        self._controller, self._gate = controller, Gate()

    @property
    def _leadership(self) -> Leadership | None:
        leadership = self._controller.leadership
        return leadership if leadership and leadership.leader.leading else None

    def _leaderless(self) -> Refusal:
        trouble = self._controller.trouble or self._controller.store.trouble
        return TryAgain(trouble or "No controller leads yet; try again in a moment.")

    async def serve(self, operation: Operation, request: web.Request) -> web.StreamResponse:
        if (leadership := self._leadership) is None:
            bearer(request)
            return await self._forward(request, streams=operation.reply in (Stream, Backup))
        caller = self._gate.admit(request, leadership.leader.state)
        call = Call(request, self._controller, leadership, *caller)
        call.require(operation.role)
        reply = await operation.handler(call)
        return reply if isinstance(reply, web.StreamResponse) else json_response(reply)

    async def _forward(self, request: web.Request, *, streams: bool = False) -> web.StreamResponse:
        if (leader := self._controller.store.leader) and FORWARDED not in request.headers:
            return await forward(request, self._controller, leader, streams=streams)
        raise self._leaderless()

    async def trust(self, request: web.Request) -> web.StreamResponse:
        """Show the CA to the holder of a token; `system/trust.py` is the other side."""
        if (leadership := self._leadership) is None:
            return await self._forward(request)
        state = leadership.leader.state
        token, authority = state.tokens.get(request.query.get("id", "")), state.cluster.authority
        if token is None or authority is None:
            self._gate.refuse(request)
        ca = authority.certificate
        return web.Response(text=f"{ca_mac(token.digest, ca)}\n{ca}")

    def protected(self, handler: Handler) -> Handler:
        """Refuse plain HTTP from other machines, and turn each refusal into a reply."""
        controller, explained = self._controller, _explained(handler)

        async def handle(request: web.Request) -> web.StreamResponse:
            settings = controller.settings
            needs_tls = settings.api_cert or controller.requires_tls
            if not needs_tls or is_safe(request, settings.plain_http):
                return await explained(request)
            if not (settings.api_cert or controller.identity.shared):
                return _problem(503, str(self._leaderless()))  # The store may yet allow it.
            return _problem(HTTPStatus.UPGRADE_REQUIRED, NEEDS_TLS)

        return handle

    async def health(self, request: web.Request) -> web.Response:
        if self._leadership is None and self._controller.store.leader is None:
            raise self._leaderless()
        return json_response(Health(status="leader" if self._leadership else "follower"))


@operation("GET /openapi.json", "reader", dict[str, Any])
async def openapi(call: Call) -> web.Response:
    """This description."""
    return web.json_response(describe(OPERATIONS))


OPERATIONS = [
    *apps.operation.table,
    *deployments.operation.table,
    *runs.operation.table,
    *backups.operation.table,
    *nodes.operation.table,
    *feeds.operation.table,
    *cluster.operation.table,
    *keys.operation.table,
    *dashboard.operation.table,
    *operation.table,
]


async def _page(path: Path, request: web.Request) -> web.FileResponse:
    return web.FileResponse(path, headers=_PAGE_HEADERS)


async def _unknown(request: web.Request) -> web.Response:
    methods = sorted(
        {
            method
            for resource in request.app.router.resources()
            if resource.name != "unknown"
            for method in (await resource.resolve(request))[1]
        }
    )
    if methods:
        response = _problem(405, f"This route does not take {request.method}; use {methods[0]}.")
        response.headers["Allow"] = ", ".join(methods)
        return response
    return _problem(404, "There is no such route; /openapi.json lists them.")


def make_app(controller: Controller) -> web.Application:
    app, server = web.Application(client_max_size=MAX_BODY_BYTES), _Server(controller)
    # Routes are tried in order, and most requests are reports.
    for each in sorted(OPERATIONS, key=lambda each: each.handler is not nodes.report):
        app.router.add_route(each.method, each.path, server.protected(partial(server.serve, each)))
    app.router.add_get("/healthz", _explained(server.health))
    app.router.add_get(TRUST_PATH, _explained(server.trust))
    app.router.add_get("/", server.protected(partial(_page, _DASHBOARD / "index.html")))
    for path in _DASHBOARD.rglob("*.*"):
        app.router.add_get(f"/dashboard/{path.relative_to(_DASHBOARD)}", partial(_page, path))
    app.router.add_route("*", "/{path:.*}", _unknown, name="unknown")
    return app

"""Declares the operations of the API, for the server, the role check and `/openapi.json`."""

import asyncio
import zlib
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeVar

from aiohttp import web
from pydantic import BaseModel

from towpath.config.body import parse_body
from towpath.controller.controller import Controller, Leadership
from towpath.controller.loop.leader import Leader
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.refusals import Forbidden, Invalid, TooLarge
from towpath.wire.status import Role

M = TypeVar("M", bound=BaseModel)

MAX_BODY_BYTES = 8 * 2**20
LARGE_BODY_BYTES = 32 * 1024
RANKS: Mapping[Role, int] = {"reader": 0, "agent": 1, "admin": 2}
GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


@dataclass(frozen=True)
class Call:
    """A request that has reached the leader with a good token."""

    request: web.Request
    controller: Controller
    leadership: Leadership
    role: Role
    node: str | None
    """Set for a node's own token."""
    by: str

    @property
    def leader(self) -> Leader:
        return self.leadership.leader

    @property
    def name(self) -> str:
        return self.request.match_info["name"]

    def require(self, role: Role) -> None:
        if RANKS[self.role] < RANKS[role]:
            raise Forbidden(
                f"This needs the role {role}, and the token has {self.role}; use another token.",
            )

    def require_node(self, name: str) -> None:
        """Only a node itself, or an admin, may report as that node or read its assignment."""
        self.require("agent")
        state = self.leader.state
        # An agent of the last release has no token of its own.
        is_old = state.cluster.encryption == "off" and name not in state.credentials
        if not (self.role == "admin" or self.node == name or (is_old and self.node is None)):
            raise Forbidden(
                f"Only the own token of node {name} may do this; an agent of this release gets "
                "that token when it joins, so upgrade an older one."
            )

    def flag(self, name: str) -> bool:
        value = self.request.query.get(name, "0").lower()
        if value not in ("0", "1", "true", "false"):
            raise Invalid(f"The parameter {name} takes 1 or 0; correct it.", name)
        return value in ("1", "true")

    async def body(self, model: type[M]) -> M:
        data = await read(self.request)
        return await parsed(partial(parse_body, model), data or b"{}")

    async def long_reply(self, view: Callable[[ClusterState], BaseModel]) -> web.Response:
        """For a reply that grows with the cluster. It is drawn and encoded off the event loop."""
        return await self.leader.read_all(lambda state: json_response(view(state)))


async def parsed(parse: Callable[[bytes], M], data: bytes) -> M:
    return await asyncio.to_thread(parse, data) if len(data) > LARGE_BODY_BYTES else parse(data)


async def read(request: web.Request) -> bytes:
    limit = MAX_BODY_BYTES
    with suppress(web.HTTPRequestEntityTooLarge):
        if (request.content_length or 0) <= limit:
            encoding = request.headers.get("Content-Encoding", "identity").lower()
            if len(body := _decoded(await request.read(), encoding, limit + 1)) <= limit:
                return body
    raise TooLarge(f"The body is larger than {limit // 2**20} MiB; send less at once.")


def _decoded(body: bytes, encoding: str, most: int) -> bytes:
    """Decompress here, since aiohttp would do it before the token check, even on a follower."""
    if encoding not in ("gzip", "deflate"):
        return body
    try:
        return zlib.decompressobj(GZIP_OR_ZLIB).decompress(body, most)
    except zlib.error:
        raise Invalid(f"The body is not {encoding}; correct Content-Encoding.") from None


Handler = Callable[[Call], Awaitable[BaseModel | web.StreamResponse]]
Parameter = Literal["boolean", "string", "number"]


class Stream:
    """Stands for the reply of an operation that sends server-sent events."""


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    role: Role
    handler: Handler
    reply: Any
    body: type[BaseModel] | None
    query: Mapping[str, Parameter]


@dataclass
class Operations:
    table: list[Operation] = field(default_factory=list)

    def __call__(
        self,
        line: str,
        role: Role,
        reply: Any,
        body: type[BaseModel] | None = None,
        /,
        **query: Parameter,
    ) -> Callable[[Handler], Handler]:
        """`line` is like `GET /v1/status`. The handler's docstring is its summary."""
        method, path = line.split()

        def declare(handler: Handler) -> Handler:
            self.table.append(Operation(method, path, role, handler, reply, body, query))
            return handler

        return declare


def json_response(model: BaseModel, status: int = 200) -> web.Response:
    return web.Response(
        text=model.model_dump_json(), content_type="application/json", status=status
    )

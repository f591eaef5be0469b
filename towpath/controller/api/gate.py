"""Checks tokens. The API starts commands, so it needs a token on loopback too."""

import time
from collections import Counter
from typing import NamedTuple, NoReturn

from aiohttp import web

from towpath.controller import tokens
from towpath.controller.security import credentials
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.refusals import RateLimited, Unauthenticated
from towpath.wire.status import Role

WINDOW_S = 10
WRONG_PER_WINDOW = 20


def bearer(request: web.Request) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        raise Unauthenticated("This needs a token; send the header `Authorization: Bearer TOKEN`.")
    return token.strip()


class Caller(NamedTuple):
    role: Role
    node: str | None = None
    """Set for a node's own token."""
    by: str = ""
    """What records call it."""


def caller_of(request: web.Request, state: ClusterState) -> Caller | None:
    token = bearer(request)
    if node := credentials.node_of(state, token):
        return Caller("agent", node, node)
    record = tokens.find(state, token)
    return Caller(record.role, None, record.name or f"token {record.key}") if record else None


class Gate:
    """Only wrong tokens are counted, so they cannot lock out a right one from the same address."""

    def __init__(self) -> None:
        self._wrong: Counter[str | None] = Counter()
        self._window_ends = 0.0

    def admit(self, request: web.Request, state: ClusterState) -> Caller:
        return caller_of(request, state) or self.refuse(request)

    def refuse(self, request: web.Request) -> NoReturn:
        if (now := time.monotonic()) >= self._window_ends:
            self._wrong, self._window_ends = Counter(), now + WINDOW_S
        self._wrong[request.remote] += 1
        if self._wrong[request.remote] > WRONG_PER_WINDOW:
            raise RateLimited("Too many wrong tokens came from this address; send a right one.")
        raise Unauthenticated(
            "The token is wrong; `towpath token` on the controller prints a right one."
        )

"""Checks tokens. The API starts commands, so it needs a token on loopback too."""

import time
from collections import Counter

from aiohttp import web

from towpath.controller import tokens
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import TokenRecord
from towpath.controller.state.refusals import RateLimited, Unauthenticated

WINDOW_S = 10
WRONG_PER_WINDOW = 20


def bearer(request: web.Request) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        raise Unauthenticated("This needs a token; send the header `Authorization: Bearer TOKEN`.")
    return token.strip()


class Gate:
    """Only wrong tokens are counted, so they cannot lock out a right one from the same address."""

    def __init__(self) -> None:
        self._wrong: Counter[str | None] = Counter()
        self._window_ends = 0.0

    def admit(self, request: web.Request, state: ClusterState) -> TokenRecord:
        if record := tokens.find(state, bearer(request)):
            return record
        if (now := time.monotonic()) >= self._window_ends:
            self._wrong, self._window_ends = Counter(), now + WINDOW_S
        self._wrong[request.remote] += 1
        if self._wrong[request.remote] > WRONG_PER_WINDOW:
            raise RateLimited("Too many wrong tokens came from this address; send a right one.")
        raise Unauthenticated(
            "The token is wrong; `towpath token` on the controller prints a right one."
        )

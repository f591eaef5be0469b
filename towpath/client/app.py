"""One app, whose replicas a client can choose from."""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from towpath.client.choice import Choice
from towpath.client.connection import Connection
from towpath.client.policy import Policy
from towpath.client.selection import Selection
from towpath.client.trace import trace_in
from towpath.spec.run import Protocol


class App:
    """Made by `Client.app`."""

    def __init__(self, connection: Connection, name: str, protocol: Protocol | None) -> None:
        self.name = name
        self._connection = connection
        self._protocol = protocol

    @asynccontextmanager
    async def choose_replica(
        self,
        *,
        model_id: str | None = None,
        policy: Policy | None = None,
        reserve: bool = True,
        timeout_s: float = 60,
        ttl_s: float = 10,
        trace: Mapping[str, str] | None = None,
    ) -> AsyncIterator[Selection]:
        """Pick a replica and, if the app has a limit, reserve one of its slots for this block.

        Raises `NoReplica` after `timeout_s`. If this process dies, the slot is free again within
        `ttl_s`. `trace` is an incoming request's headers, whose trace context is carried on.
        """
        if not 1 <= ttl_s <= 300:
            raise ValueError(f"ttl_s is {ttl_s}; give from 1 to 300 seconds.")
        if model_id and not re.fullmatch(r"[^\x00-\x1f\x7f]{1,1024}", model_id):
            raise ValueError("model_id is sent as a header; give up to 1,024 printable characters.")
        context = trace_in(trace or {})
        selection = await Choice(
            self._connection, self.name, self._protocol, model_id, policy, reserve, ttl_s, context
        ).run(timeout_s)
        try:
            yield selection
        finally:
            await selection.release()

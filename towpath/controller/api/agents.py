"""Sends one request to every agent, and collects the answers."""

import asyncio
from typing import TypeVar

import aiohttp
from pydantic import ValidationError

from towpath.controller.api.operations import Call
from towpath.controller.state.records import NodeRecord
from towpath.wire.base import Wire

W = TypeVar("W", bound=Wire)

_AT_ONCE = 64
_DEADLINE_S = 5


async def ask_agents(
    call: Call, path: str, reply: type[W], body: Wire | None = None
) -> dict[str, W | None]:
    """The answers by node. A node that did not answer has None."""
    state, turn = call.leader.state, asyncio.Semaphore(_AT_ONCE)

    async def ask(node: NodeRecord) -> W | None:
        if node.lost:
            return None
        try:
            async with (
                turn,
                call.controller.session.request(
                    "POST" if body else "GET",
                    f"http://{node.agent_address}{path}",
                    json=body and body.document(),
                    headers={"Authorization": f"Bearer {state.cluster.keys.peer}"},
                    timeout=aiohttp.ClientTimeout(total=_DEADLINE_S),
                    allow_redirects=False,
                    raise_for_status=True,
                ) as response,
            ):
                return reply.model_validate_json(await response.read())
        except (aiohttp.ClientError, TimeoutError, ValidationError):
            return None

    nodes = await call.leader.read(lambda state: dict(sorted(state.nodes.items())))
    return dict(zip(nodes, await asyncio.gather(*map(ask, nodes.values())), strict=True))

"""Single probes of an agent, a proxy or a port. A failed probe is a result, and never raises."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

import aiohttp
from pydantic import ValidationError

from towpath.config.units import join_address
from towpath.system.descriptors import lacks_descriptors, waits_for_descriptors
from towpath.wire.report import Gossip
from towpath.wire.targets import Peer


async def proxy_answers(
    session: aiohttp.ClientSession, ip: str, port: int, timeout_s: float, *, once: bool = False
) -> bool:
    """Any answer counts: a proxy that drains, or has no routes yet, is alive.

    `once` closes the connection, which would otherwise keep a worker alive after a reload.
    """
    location, headers = (
        f"{join_address(ip, port)}/-/healthz",
        {"Connection": "close"} if once else {},
    )
    return await _get(session, location, headers, timeout_s) is not None


@dataclass(frozen=True)
class OwnProxyProbe:
    """Probes this node's own proxy on its peer port."""

    session: aiohttp.ClientSession
    ip: str
    port: int

    async def answers(self, timeout_s: float) -> bool:
        return await proxy_answers(self.session, self.ip, self.port, timeout_s, once=True)


async def ask_agent(
    session: aiohttp.ClientSession, peer: Peer, key: str, timeout_s: float
) -> tuple[bool, Gossip | None]:
    """Whether the agent answered at all, and its gossip if it accepted the cluster's key."""
    location = f"{join_address(peer.ip, peer.agent_port)}/v1/gossip"
    answer = await _get(session, location, {"Authorization": f"Bearer {key}"}, timeout_s)
    if answer is not None and answer[0] == HTTPStatus.OK:
        with suppress(ValidationError):
            return True, Gossip.model_validate_json(answer[1])
    return answer is not None, None


@waits_for_descriptors
async def _get(
    session: aiohttp.ClientSession, location: str, headers: dict[str, str], timeout_s: float
) -> tuple[int, bytes] | None:
    try:
        async with (
            asyncio.timeout(timeout_s),
            session.get(f"http://{location}", headers=headers, allow_redirects=False) as reply,
        ):
            return reply.status, await reply.read()
    except (aiohttp.ClientError, OSError) as error:
        if lacks_descriptors(error):
            raise
        return None

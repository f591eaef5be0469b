"""Sends the keys straight to each node's gateway, which serves on while its agent is down.

An agent gets the same keys in its assignment. Only this way, though, tells the controller that a
node enforces them and has them on disk.
"""

import asyncio
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import aiohttp

from towpath.controller.loop.leader import Leader
from towpath.controller.nodes.checks import has_proxy, may_route
from towpath.controller.nodes.reports import REPORTS, heard
from towpath.controller.serving.keys import key_ring
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import NodeRecord
from towpath.controller.state.refusals import TryAgain
from towpath.wire.endpoint import KEYS_PATH, RELAY_HEADER
from towpath.wire.targets import KEY_HEADER, REFUSED_HEADER

RETRY_S = 1.0
_TIMEOUT = aiohttp.ClientTimeout(total=4)
_AT_ONCE = 64
_MOST_NAMED = 20


class KeyDelivery:
    def __init__(self, leader: Leader, session: aiohttp.ClientSession) -> None:
        self._leader, self._session = leader, session
        self._versions: dict[str, list[int]] = {}
        """By node, the newest `KeyRing.version` that it has confirmed."""
        self._turn = asyncio.Semaphore(_AT_ONCE)

    async def run(self) -> None:
        with suppress(TryAgain):  # The term has ended.
            while True:
                await self.deliver()
                await asyncio.sleep(RETRY_S)

    async def deliver(self) -> list[str]:
        """Send the keys to the nodes that lack them. Returns a warning if some still do."""
        ring, lacking = await self._leader.read(self._lacking)
        reachable = [node for node, may_answer in lacking if may_answer]
        await asyncio.gather(*(self._send(node, ring) for node in reachable))
        return self._warnings([node for node, _ in lacking if not self._has(node, ring)])

    async def warnings(self) -> list[str]:
        _, lacking = await self._leader.read(self._lacking)
        return self._warnings([node for node, _ in lacking])

    def _lacking(self, state: ClusterState) -> tuple[dict[str, Any], list[tuple[NodeRecord, bool]]]:
        """The keys, and each node that lacks them, with whether its proxy may answer."""
        ring = key_ring(state)
        nodes = [
            node
            for node in (state.nodes.values() if state.cluster.keys_required else ())
            if node.runs_proxy or not REPORTS.of(state, node.name).proxy.peer_only
        ]
        lacking = [node for node in nodes if has_proxy(state, node) and not self._has(node, ring)]
        return ring, [(node, may_route(state, node)) for node in lacking]

    def _has(self, node: NodeRecord, ring: dict[str, Any]) -> bool:
        return bool(self._versions.get(node.name, []) >= ring["version"])

    async def _send(self, node: NodeRecord, ring: dict[str, Any]) -> None:
        secrets = self._leader.state.cluster.keys
        try:
            async with (
                self._turn,
                self._session.put(
                    f"http://{node.peer_address}{KEYS_PATH}",
                    json=ring,
                    headers={KEY_HEADER: secrets.peer, RELAY_HEADER: secrets.relay},
                    timeout=_TIMEOUT,
                    allow_redirects=False,
                ) as reply,
            ):
                taken = reply.status == HTTPStatus.NO_CONTENT
                # A proxy of the release before has no such path, so its agent has to be alive.
                if reply.status == HTTPStatus.FORBIDDEN or REFUSED_HEADER in reply.headers:
                    taken = await self._leader.read(lambda state: _reports(state, node.name))
        except (aiohttp.ClientError, TimeoutError):
            return
        if taken and not self._has(node, ring):
            self._versions[node.name] = ring["version"]

    @staticmethod
    def _warnings(nodes: list[NodeRecord]) -> list[str]:
        if not nodes:
            return []
        names = sorted(node.name for node in nodes)
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        return [
            f"the latest change of keys has not reached {', '.join(names[:_MOST_NAMED])}{more}, "
            "where the earlier keys may still apply; the controller keeps trying, and "
            "`towpath key list` warns until it succeeds or the node is forgotten"
        ]


def _reports(state: ClusterState, name: str) -> bool:
    return name in state.nodes and heard(state, name)

"""The controller's own checks of each proxy, which do not pass through the node's agent."""

import asyncio
import csv
import errno
import time

import aiohttp

from towpath.controller.loop.leader import Leader
from towpath.controller.nodes import checks
from towpath.controller.nodes.checks import CHECKS, Answer, answers, has_proxy, may_have_proxy
from towpath.controller.nodes.reports import silent
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Effects
from towpath.controller.state.records import NodeRecord
from towpath.system.descriptors import lacks_descriptors, waits_for_descriptors
from towpath.system.network import accepts
from towpath.system.tasks import wait_at_most
from towpath.wire.targets import KEY_HEADER

MOST_PER_S = 100
"""In a large cluster, a proxy that passed its last check waits longer for the next."""
MOST_IN_ALL_PER_S = 250
_AT_ONCE = 16
_SLICES = 20
RECENT_S = 5
"""A proxy whose agent is silent counts as using a replica for this long after a request."""


def _is_in_use(server: dict[str, str]) -> bool:
    """HAProxy gives the seconds since a server's last request, or -1 if it has had none."""
    return int(server["scur"]) > 0 or 0 <= int(server["lastsess"] or -1) < RECENT_S


class Checks:
    def __init__(self, leader: Leader, session: aiohttp.ClientSession, tasks: asyncio.TaskGroup):
        self._leader, self._session, self._tasks = leader, session, tasks
        self._interval_s = leader.state.settings.proxy_check_interval
        self._hurry: dict[str, asyncio.Event] = {}
        self._turns = asyncio.Semaphore(_AT_ONCE)

    def check_soon(self, name: str) -> None:
        if name not in self._hurry:
            self._hurry[name] = asyncio.Event()
            self._tasks.create_task(self._watch(name))
        self._hurry[name].set()

    async def _watch(self, name: str) -> None:
        hurry = self._hurry[name]
        while node := await self._in_its_turn(name):
            hurry.clear()
            began = time.monotonic()
            await self._check(node)
            await wait_at_most(began + self._pause_s(name) - time.monotonic(), hurry.wait())
        del self._hurry[name]

    async def _in_its_turn(self, name: str) -> NodeRecord | None:
        """A busy event loop gives turns back late, so that fewer checks add to its load."""
        await self._turns.acquire()
        asyncio.get_running_loop().call_later(_AT_ONCE / MOST_IN_ALL_PER_S, self._turns.release)
        return self._leader.state.nodes.get(name)

    async def _check(self, node: NodeRecord) -> None:
        state, name, since = self._leader.state, node.name, self._leader.state.stamp(node).at
        replicas_answer = not node.lost or has_proxy(state, node) or await self._one_accepts(node)
        answer = await self._ask(node) if may_have_proxy(state, node) else None
        unreported = name in state.nodes and silent(state, name) and answers(state, node)
        in_use = await self._addresses_in_use(node) if unreported else None

        def news(state: ClusterState) -> Effects:
            # A check says nothing of a proxy whose state has changed since the check began.
            if name in state.nodes and state.stamp(node).at == since:
                yield from checks.take_checks(state, name, answer, replicas_answer, in_use)

        self._leader.observe(news)

    def _pause_s(self, name: str) -> float:
        state = self._leader.state
        node = state.nodes.get(name)
        well = node and not node.lost and CHECKS.of(state, name).last == "ready"
        return max(self._interval_s, len(state.nodes) / MOST_PER_S if well else 0)

    @waits_for_descriptors
    async def _ask(self, node: NodeRecord) -> Answer:
        """The deadline is counted in slices, which an overloaded event loop stretches. Otherwise
        the controller would restart sound proxies because it was too busy to hear them."""
        asking = asyncio.create_task(self._get_health(node))
        try:
            for _ in range(_SLICES):
                await asyncio.wait([asking], timeout=self._interval_s / _SLICES)
                if asking.done():
                    return asking.result()
            return "silent"
        finally:
            asking.cancel()

    async def _get_health(self, node: NodeRecord) -> Answer:
        try:
            async with self._session.get(
                f"http://{node.peer_address}/-/healthz", allow_redirects=False
            ) as response:
                await response.content.read(1024)
                return "ready" if response.status == 200 else "answered"
        except (aiohttp.ClientError, TimeoutError) as error:
            if lacks_descriptors(error):
                raise
            return "refused" if getattr(error, "errno", None) == errno.ECONNREFUSED else "silent"

    async def _addresses_in_use(self, node: NodeRecord) -> set[str] | None:
        """Read from HAProxy's own statistics what its agent would have reported."""
        try:
            async with self._session.get(
                f"http://{node.peer_address}/-/stats;csv",
                headers={KEY_HEADER: self._leader.state.cluster.keys.peer},
                timeout=aiohttp.ClientTimeout(total=self._interval_s),
                raise_for_status=True,
            ) as response:
                rows = csv.DictReader((await response.text()).splitlines())
                used = [row for row in rows if row["addr"] and _is_in_use(row)]
                return {row[column] for row in used for column in ("addr", "svname")}
        except (aiohttp.ClientError, TimeoutError, KeyError, ValueError):
            return None  # An HAProxy that the last release started has no such page.

    async def _one_accepts(self, node: NodeRecord) -> bool:
        for replica in self._leader.state.replicas_on(node.name):
            if replica.ready and replica.ports:
                port = node.facts.peer_port if replica.guarded else min(replica.ports.values())
                return await accepts(replica.ip, port, self._interval_s)
        return False

"""Probes every other node, so that a dead one is avoided while the controller is down too."""

import asyncio
import time
from collections.abc import Callable
from itertools import islice

import aiohttp
import structlog

from towpath.agent.link.view import View
from towpath.agent.peers import probes
from towpath.agent.peers.health import Outage, PeerHealth, ProbeResult, Verdict, may_depose
from towpath.agent.wakeup import Wakeup
from towpath.wire.targets import Peer

log = structlog.get_logger()

REPLICAS_TRIED = 3
MOST_PROBES_PER_S = 200


class PeerMonitor:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        node: str,
        view: View,
        *,
        on_outage: Callable[[], None],
        on_homes: Callable[[list[str]], None],
        on_abandoned: Callable[[Peer], None],
    ) -> None:
        self.health: dict[str, PeerHealth] = {}
        self.wakeup = Wakeup()
        """To set when the nodes have changed."""
        self._session, self._node, self._view = session, node, view
        self._on_outage, self._on_homes, self._on_abandoned = on_outage, on_homes, on_abandoned
        self._down: dict[str, list[str]] = {}
        self._abandoned: set[str] = set()

    @property
    def others(self) -> dict[str, Peer]:
        return {name: peer for name, peer in self._view.nodes.items() if name != self._node}

    def outage(self) -> Outage:
        nodes = self.health.items()
        return Outage(
            replicas=frozenset(replica for down in self._down.values() for replica in down),
            nodes=frozenset(name for name, s in nodes if s.verdict is not Verdict.ALIVE),
            proxies=frozenset(name for name, s in nodes if s.proxy.lasting),
        )

    async def survey(self) -> None:
        """Probe each node once, to learn what happened since the state was saved."""
        others = self.others
        self.health = dict.fromkeys(others, PeerHealth.doubted(time.monotonic()))
        await asyncio.gather(*(self._probe(peer, first=True) for peer in others.values()))
        self._on_outage()

    async def run(self) -> None:
        watched: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                others = self.others
                for name in (watched.keys() | self.health.keys()) - others.keys():
                    if task := watched.pop(name, None):
                        task.cancel()
                    self._forget(name)
                for name in others.keys() - watched.keys():
                    self.health.setdefault(name, PeerHealth.trusted(time.monotonic()))
                    watched[name] = tasks.create_task(self._watch(name))
                await self.wakeup.rest()

    def _forget(self, name: str) -> None:
        del self.health[name]
        self._down.pop(name, None)
        self._abandoned.discard(name)
        self._on_outage()

    async def _watch(self, name: str) -> None:
        while True:
            began = time.monotonic()
            if peer := self._view.nodes.get(name):
                await self._probe(peer)
                self._act(peer)
            interval_s = self._view.settings.peer_check_interval
            if not self.health[name].suspect:
                interval_s = max(interval_s, len(self.health) / MOST_PROBES_PER_S)
            await asyncio.sleep(began + interval_s - time.monotonic())

    async def _probe(self, peer: Peer, *, first: bool = False) -> None:
        before = self.health[peer.node]
        timeout_s = self._view.settings.peer_timeout
        questions = [self._ask_agent(peer, timeout_s / 2), self._ask_proxy(peer, timeout_s / 2)]
        if before.suspect:
            questions.append(probes.accepts(peer.ip, peer.agent_port, timeout_s / 2))
            questions += [probes.accepts(peer.ip, p, timeout_s / 2) for p in self._ports(peer)]
        agent, proxy, *accepted = await asyncio.gather(*questions)
        probe = ProbeResult(bool(agent), proxy, any(accepted[:1]), any(accepted[1:]))
        after = self.health[peer.node] = before.after(probe, time.monotonic(), timeout_s)
        if first:
            return
        if after.verdict is not before.verdict:
            say = log.info if after.verdict is Verdict.ALIVE else log.warning
            say("verdict on a peer changed", peer=peer.node, verdict=after.verdict.value)
        if (after.verdict, after.proxy.lasting) != (before.verdict, before.proxy.lasting):
            self._on_outage()

    def _act(self, peer: Peer) -> None:
        health, routing, now = self.health[peer.node], self._view.routing, time.monotonic()
        timeout_s = self._view.settings.peer_timeout
        if health.proxy.lasting and may_depose(self.health.values(), now, timeout_s):
            self._on_homes(routing.depose_homes(now))
        if not health.abandoned(now):
            self._abandoned.discard(peer.node)
        elif peer.node not in self._abandoned:
            self._abandoned.add(peer.node)
            self._on_abandoned(peer)

    async def _ask_agent(self, peer: Peer, timeout_s: float) -> bool | None:
        key = self._view.keys.peer if self._view.keys else ""
        answered, gossip = await probes.ask_agent(self._session, peer, key, timeout_s)
        if gossip is not None:
            self._on_homes(self._view.routing.learn_homes(gossip.home_terms))
            if gossip.down != self._down.get(peer.node, []):
                self._down[peer.node] = gossip.down
                self._on_outage()
        return answered

    async def _ask_proxy(self, peer: Peer, timeout_s: float) -> bool | None:
        if peer.peer_port is None:
            return None
        return await probes.proxy_answers(self._session, peer.ip, peer.peer_port, timeout_s)

    def _ports(self, peer: Peer) -> list[int]:
        """Of a few of the node's replicas."""
        groups = self._view.routing.groups.values()
        ports = (t.port for group in groups for t in group.targets.values() if t.node == peer.node)
        return list(islice(ports, REPLICAS_TRIED))

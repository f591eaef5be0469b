"""Probes every other node, so that a dead one is avoided even while the controller is down."""

import asyncio
import time
from itertools import islice

import aiohttp
import structlog

from towpath.agent.link.view import View
from towpath.agent.peers import probes
from towpath.agent.peers.failover import Failover
from towpath.agent.peers.health import Outage, PeerHealth, ProbeResult, Verdict, may_move_homes
from towpath.agent.wakeup import Wakeup
from towpath.system.network import accepts
from towpath.wire.targets import Peer

log = structlog.get_logger()

REPLICAS_TRIED = 3
MOST_PROBES_PER_S = 200


class PeerMonitor:
    def __init__(
        self, session: aiohttp.ClientSession, node: str, view: View, failover: Failover
    ) -> None:
        self.health: dict[str, PeerHealth] = {}
        self.wakeup = Wakeup()
        """Set this when the list of nodes has changed."""
        self._session, self._node, self._view, self._failover = session, node, view, failover
        self._down: dict[str, list[str]] = {}
        """The replicas that each peer says are down."""
        self._abandoned: set[str] = set()

    @property
    def others(self) -> dict[str, Peer]:
        return {name: peer for name, peer in self._view.nodes.items() if name != self._node}

    def _outage(self) -> Outage:
        nodes = self.health.items()
        return Outage(
            replicas=frozenset(replica for down in self._down.values() for replica in down),
            nodes=frozenset(name for name, s in nodes if s.verdict is not Verdict.ALIVE),
            proxies=frozenset(name for name, s in nodes if s.proxy.lasting),
        )

    async def probe_all_once(self) -> None:
        """Probe each node once, to learn what happened since the state was saved."""
        others = self.others
        self.health = dict.fromkeys(others, PeerHealth.doubted(time.monotonic()))
        await asyncio.gather(*(self._probe(peer, first=True) for peer in others.values()))
        self._failover.take_peer_outage(self._outage())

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
        self._failover.take_peer_outage(self._outage())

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
            questions.append(accepts(peer.ip, peer.agent_port, timeout_s / 2))
            questions += [accepts(peer.ip, p, timeout_s / 2) for p in self._replica_ports(peer)]
        agent, proxy, *accepted = await asyncio.gather(*questions)
        probe = ProbeResult(bool(agent), proxy, any(accepted[:1]), any(accepted[1:]))
        after = self.health[peer.node] = before.after(probe, time.monotonic(), timeout_s)
        if first:
            return
        if after.verdict is not before.verdict:
            say = log.info if after.verdict is Verdict.ALIVE else log.warning
            say("verdict on a peer changed", peer=peer.node, verdict=after.verdict.value)
        if (after.verdict, after.proxy.lasting) != (before.verdict, before.proxy.lasting):
            self._failover.take_peer_outage(self._outage())

    def _act(self, peer: Peer) -> None:
        health, routing, now = self.health[peer.node], self._view.routing, time.monotonic()
        timeout_s = self._view.settings.peer_timeout
        if health.proxy.lasting and may_move_homes(self.health.values(), now, timeout_s):
            self._failover.homes_moved(routing.move_silent_homes(now))
        if not health.abandoned(now):
            self._abandoned.discard(peer.node)
        elif peer.node not in self._abandoned:
            self._abandoned.add(peer.node)
            self._failover.abandon(peer)

    async def _ask_agent(self, peer: Peer, timeout_s: float) -> bool | None:
        key = self._view.keys.peer if self._view.keys else ""
        answered, gossip = await probes.ask_agent(self._session, peer, key, timeout_s)
        if gossip is not None:
            self._failover.homes_moved(self._view.routing.learn_homes(gossip.home_terms))
            if gossip.down != self._down.get(peer.node, []):
                self._down[peer.node] = gossip.down
                self._failover.take_peer_outage(self._outage())
        return answered

    async def _ask_proxy(self, peer: Peer, timeout_s: float) -> bool | None:
        if peer.peer_port is None:
            return None
        return await probes.proxy_answers(self._session, peer.ip, peer.peer_port, timeout_s)

    def _replica_ports(self, peer: Peer) -> list[int]:
        """The ports that lead to a few of that node's replicas."""
        groups = self._view.routing.groups.values()
        there = (t for group in groups for t in group.targets.values() if t.node == peer.node)
        return [target.peer_port or target.port for target in islice(there, REPLICAS_TRIED)]

"""The parts of one agent, and what each of them does when another has news."""

import asyncio
import itertools
import secrets
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import aiohttp
import structlog

from towpath.agent.limits.reservations import Reservations
from towpath.agent.link.feeds import Feeds
from towpath.agent.link.reporter import Reporter
from towpath.agent.link.state_file import FORMAT, Identity, SavedState, StateFile
from towpath.agent.link.view import View
from towpath.agent.peers import probes
from towpath.agent.peers.monitor import PeerMonitor
from towpath.agent.proxy.driver import Driver
from towpath.agent.proxy.traffic import Traffic
from towpath.agent.replicas import Replicas
from towpath.config.settings import AgentSettings
from towpath.longpoll.client import Endpoints
from towpath.system.logs import configure_logging
from towpath.wire.assignment import Logging
from towpath.wire.proxy import Proxy
from towpath.wire.report import Gossip, NodeFacts, Report
from towpath.wire.targets import Peer

log = structlog.get_logger()

CATCH_UP_S = 2.0


class Node:
    def __init__(
        self,
        settings: AgentSettings,
        facts: NodeFacts,
        state_path: Path,
        view: View,
        proxy: Proxy,
        controller_session: aiohttp.ClientSession,
        peer_session: aiohttp.ClientSession,
    ) -> None:
        name, endpoints = settings.node, Endpoints(settings.controller)
        self.settings, self.facts, self.view = settings, facts, view
        self.peer_session = peer_session
        self.traffic = Traffic()
        self.state_file = StateFile(state_path, self._snapshot, view.cursor)
        self.replicas = Replicas(
            state_path.parent, node=name, address=facts.address, notify=self._on_replicas
        )
        self.reporter = Reporter(
            controller_session, endpoints, name, view, self.traffic, self._report, self._admit
        )
        self.feeds = Feeds(
            controller_session,
            endpoints,
            name,
            view,
            admit=self._admit,
            admitted=self.reporter.admitted,
            on_groups=self._on_groups,
            on_nodes=self._on_nodes,
            on_assignment=self._on_assignment,
        )
        self.driver = Driver(
            proxy, view, self.traffic, answers=self._proxy_answers, on_news=self.reporter.wakeup.set
        )
        self.reservations = Reservations(
            name, view.routing, self.driver, self.traffic.waiting_clients
        )
        self.peers = PeerMonitor(
            peer_session,
            name,
            view,
            on_outage=self._on_outage,
            on_homes=self._on_homes,
            on_abandoned=self._on_abandoned,
        )
        self._session_id, self._sequence = secrets.token_hex(8), itertools.count(1)
        self._failing: dict[str, str] = {}
        """The apps of this node's replicas that are not healthy, by id."""
        self._review: asyncio.Handle | None = None
        self._logging = Logging()
        self._stopped = False

    async def adopt(self) -> None:
        """Take over the replicas, and carry out the saved orders."""
        await self.replicas.adopt()
        self.reporter.inherited = bool(self.driver.proxy.pid or self.replicas.reports())
        self._obey()
        self._review_replicas()

    def loops(self) -> list[Coroutine[None, None, None]]:
        return [self.reporter.run(), self.feeds.run(), self.state_file.run(), self._serve()]

    async def stop(self) -> None:
        """The proxy goes first, so that it sends nothing to a replica that has ended."""
        self._stopped = True
        try:
            await self.driver.halt()
        finally:
            await self.replicas.stop_all()

    def gossip(self) -> Gossip:
        # Of targets only: a peer that had heard of a starting replica would avoid it when new.
        routing = self.view.routing
        down = [
            replica
            for replica, app in sorted(self._failing.items())
            if any(replica in group.targets for group in routing.groups_of(app).values())
        ]
        return Gossip(down=down, home_terms=routing.homes.terms)

    async def _serve(self) -> None:
        """Saved state may be older than what the proxy has, so newer state gets its chance."""
        await asyncio.gather(self.peers.survey(), self._catch_up())
        async with asyncio.TaskGroup() as tasks:
            for part in (self.driver, self.reservations, self.peers):
                tasks.create_task(part.run())

    async def _catch_up(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(CATCH_UP_S):
                await self.reporter.tried.wait()
                if self.reporter.admitted.is_set():
                    await self.feeds.caught_up.wait()

    def _admit(self, cluster: str, term: int) -> str | None:
        membership = self.view.membership
        before = replace(membership)
        refusal = membership.admit(cluster, term)
        if membership != before:
            self.state_file.changed()
        if membership.cluster != before.cluster:
            self.view.routing.forget_homes()
            log.info("joined the cluster", cluster=cluster, node=self.settings.node)
        return refusal

    def _on_groups(self) -> None:
        self.state_file.routes_changed()
        self.driver.wakeup.set()

    def _on_nodes(self) -> None:
        self.peers.wakeup.set()
        self.state_file.changed()

    def _on_assignment(self) -> None:
        self._obey()
        self.driver.wakeup.set()
        self.state_file.changed()

    def _obey(self) -> None:
        if (assignment := self.view.assignment) is None or self._stopped:
            return
        if assignment.logging != self._logging:
            self._logging = assignment.logging
            configure_logging(
                self._logging.level or self.settings.log_level,
                self._logging.format or self.settings.log_format,
            )
        self.replicas.assign(assignment.run, assignment.stop, assignment.settings)

    def _on_replicas(self) -> None:
        self.reporter.wakeup.set()
        if self._review is None:  # Many change together; look at them once.
            self._review = asyncio.get_running_loop().call_soon(self._review_replicas)

    def _review_replicas(self) -> None:
        self._review = None
        reports = self.replicas.reports().items()
        failing = {replica: report.app for replica, report in reports if report.phase != "healthy"}
        if failing != self._failing:
            self._failing = failing
            self._on_outage()

    def _on_outage(self) -> None:
        outage = self.peers.outage()
        self.view.routing.observe(replace(outage, replicas=outage.replicas.union(self._failing)))
        if self.view.routing.stale:
            self.driver.wakeup.set()

    def _on_homes(self, apps: list[str]) -> None:
        for app in apps:
            log.warning("home proxy moved", app=app, term=self.view.routing.homes.terms[app])
        if apps:
            self.driver.wakeup.set()
            self.reporter.wakeup.set()
            self.state_file.changed()

    def _on_abandoned(self, peer: Peer) -> None:
        # Nodes may share an IP and differ in their ports.
        there = {name for name, other in self.view.nodes.items() if other.ip == peer.ip}
        if there <= self.view.routing.outage.nodes:
            log.warning("ending requests that wait for a gone node", peer=peer.node)
            self.driver.cut(peer.ip)

    async def _proxy_answers(self) -> bool:
        address, port = self.facts.address, self.facts.peer_port
        timeout_s = self.view.settings.proxy_check_interval
        return await probes.proxy_answers(self.peer_session, address, port, timeout_s, once=True)

    def _report(self) -> Report:
        return Report(
            cluster=self.view.membership.claim,
            session=self._session_id,
            sequence=next(self._sequence),
            facts=self.facts,
            applied=self.driver.applied,
            saved=self.state_file.cursor,
            proxy=self.driver.report,
            replicas=self.replicas.reports(),
            traffic=self.traffic.take(),
            home_terms=self.view.routing.homes.terms,
            error=self.state_file.trouble.sentence or self.feeds.trouble,
        )

    def _snapshot(self) -> SavedState:
        view, facts = self.view, self.facts
        return SavedState(
            format=FORMAT,
            identity=Identity(
                agent_id=facts.agent_id,
                node=self.settings.node,
                address=facts.address,
                agent_port=facts.agent_port,
                peer_port=facts.peer_port,
            ),
            cluster=view.membership.cluster,
            term=view.membership.term,
            cursor=view.cursor,
            groups=view.groups_document,
            nodes=view.nodes,
            assignment=view.assignment,
            home_terms=view.routing.homes.terms,
        )

"""Puts the parts of one agent together, and runs their loops.

Each part is given the parts that it acts on. What comes from outside, a document from the
controller or a change of a replica, has a loop here that passes it on.
"""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path

import aiohttp

from towpath.agent.gateway import Gateway
from towpath.agent.gpus.monitor import GpuMonitor
from towpath.agent.limits.reservations import Reservations
from towpath.agent.link.connection import Connection
from towpath.agent.link.feeds import Feeds
from towpath.agent.link.reporter import Reporter
from towpath.agent.link.state_file import Identity, StateFile
from towpath.agent.link.view import View
from towpath.agent.peers.failover import Failover
from towpath.agent.peers.monitor import PeerMonitor
from towpath.agent.peers.probes import OwnProxyProbe
from towpath.agent.peers.static_targets import StaticTargetChecks
from towpath.agent.proxy.driver import Driver
from towpath.agent.proxy.traffic import Traffic
from towpath.agent.replicas import Replicas
from towpath.agent.wakeup import Wakeup
from towpath.config.settings import AgentSettings
from towpath.longpoll.client import Controllers
from towpath.system.logs import configure_logging
from towpath.wire.assignment import Logging
from towpath.wire.proxy import Proxy
from towpath.wire.report import NodeFacts, Receipt, Report
from towpath.wire.targets import NODES, TARGET_GROUPS, group_key

CREDENTIALS_FILE = "credentials.json"
CATCH_UP_S = 2.0
DRAIN_POLL_S = 0.25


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
        name = settings.node
        self.settings, self.facts, self.view = settings, facts, view
        self.peer_session = peer_session
        self.report_due, self._replicas_changed = Wakeup(), Wakeup()
        self.traffic = Traffic()
        self.state_file = StateFile(state_path, Identity.of(name, facts), view)
        self.connection = Connection(
            controller_session,
            Controllers(settings.controller),
            name,
            view,
            self.state_file,
            (settings.token or "").strip(),
            state_path.with_name(CREDENTIALS_FILE),
            lambda: self.driver.wakeup.set(),
        )
        self.reporter = Reporter(self.connection, self.traffic, self.report_due)
        self.feeds = Feeds(self.connection)
        probe = OwnProxyProbe(peer_session, facts.address, facts.peer_port)
        self.driver: Driver = Driver(proxy, view, self.traffic, probe, self.report_due)
        self.reservations = Reservations(
            name, view.routing, self.driver, self.traffic.waiting_clients
        )
        self.failover = Failover(view, self.driver, self.state_file, self.report_due)
        self.peers = PeerMonitor(peer_session, name, view, self.failover)
        self.static_targets = StaticTargetChecks(view, self.report_due)
        self.gpus = GpuMonitor(settings, self.report_due)
        self.replicas = Replicas(
            state_path.parent,
            node=name,
            address=facts.address,
            gpus=self.gpus,
            notify=self._replicas_changed.set,
            ask=self.connection.ask,
        )
        self.gateway = Gateway(
            state_path.parent,
            view,
            settings.gateway_workers,
            self.replicas.launcher,
            self.connection.ask,
            self.report_due,
        )
        self._logging = Logging()
        self._stopping = self._may_stop = self._stopped = False

    async def adopt(self) -> None:
        """Take over what an earlier agent left running, and apply the saved assignment."""
        await self.replicas.adopt()
        self.gateway.adopt()
        self.reporter.inherited = bool(self.driver.proxy.pid or self.replicas.reports())
        await self.gpus.refresh()
        self._apply_assignment(from_disk=True)
        self._take_replicas()

    def loops(self) -> list[Coroutine[None, None, None]]:
        return [
            self.reporter.run(self._report, self._reported),
            self.state_file.run(),
            self.gpus.run(),
            self.static_targets.run(),
            self._follow_groups(),
            self._follow_nodes(),
            self._follow_assignment(),
            self._follow_replicas(),
            self._serve(),
        ]

    async def drain(self) -> None:
        """Have the controller drain this node, and wait for that and for the proxy's requests."""
        self._stopping = True
        while not (self._may_stop and self.driver.report.idle):
            self.report_due.set()
            self.driver.sample_soon()
            await asyncio.sleep(DRAIN_POLL_S)

    async def stop(self) -> None:
        """Stop the proxy first, so that it sends nothing to a replica that has ended."""
        self._stopped = True
        try:
            await self.driver.halt()
        finally:
            await asyncio.gather(self.gateway.stop(), self.replicas.stop_all())

    async def _follow_groups(self) -> None:
        async for _ in self.feeds.changes(TARGET_GROUPS):
            self.state_file.routes_changed()
            self.static_targets.wakeup.set()
            self.gateway.view_changed()
            self.driver.wakeup.set()

    async def _follow_nodes(self) -> None:
        async for _ in self.feeds.changes(NODES):
            self.peers.wakeup.set()
            self.state_file.changed()

    async def _follow_assignment(self) -> None:
        async for _ in self.feeds.changes(self.feeds.assignment_key):
            self._apply_assignment()
            self.static_targets.wakeup.set()
            self.gateway.view_changed()
            self.driver.wakeup.set()
            self.state_file.changed()

    async def _follow_replicas(self) -> None:
        while True:
            await self._replicas_changed.rest()
            self.report_due.set()
            self._take_replicas()

    def _take_replicas(self) -> None:
        reports = self.replicas.reports()
        self.failover.take_own_replicas(reports)
        guarded = {
            port: group_key(report.app, protocol)
            for report in reports.values()
            if report.guarded and report.phase not in ("stopped", "port_taken")
            for protocol, port in report.ports.items()
        }
        view, links = self.view, self.replicas.supplies.links.addresses
        needs = guarded, links, bool(self.replicas.linked_apps)
        if needs != (view.guarded, view.links, view.uses_links):
            view.guarded, view.links, view.uses_links = needs
            self.gateway.view_changed()
            self.driver.wakeup.set()

    async def _serve(self) -> None:
        # The saved routes may be older than those of an adopted proxy. So the peers and the
        # controller get a moment to bring the view up to date before the proxy is touched.
        await asyncio.gather(self.peers.probe_all_once(), self._catch_up())
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.gateway.run())
            await self.gateway.upgraded()
            for part in (self.driver, self.reservations, self.peers):
                tasks.create_task(part.run())

    async def _catch_up(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(CATCH_UP_S):
                await self.reporter.tried.wait()
                if self.connection.admitted.is_set():
                    await self.feeds.caught_up.wait()

    def _apply_assignment(self, *, from_disk: bool = False) -> None:
        if (assignment := self.view.assignment) is None or self._stopped:
            return
        if assignment.logging != self._logging:
            self._logging = assignment.logging
            configure_logging(
                self._logging.level or self.settings.log_level,
                self._logging.format or self.settings.log_format,
            )
        self.replicas.assign(
            assignment.run,
            assignment.stop,
            assignment.settings,
            assignment.sleep,
            from_disk=from_disk,
        )
        if not from_disk:  # A saved assignment may lack a preparation, or name a finished one.
            self.replicas.preparations.assign(assignment.prepare)
            self.replicas.keep_supplies(assignment)

    def _reported(self, report: Report, receipt: Receipt | None) -> None:
        self.gateway.reported(report, receipt)
        self._may_stop = receipt is not None and receipt.may_stop

    def _report(self) -> Report:
        facts: dict[str, object] = {"gpus": list(self.gpus.devices)}
        facts["gpu_devices"] = self.gpus.devices
        if self.driver.report.tls.issued:
            facts["public_ports"] = self.facts.public_ports | {"https": self.settings.https_port}
        copies = self.replicas.supplies.copies
        return Report(
            cluster=self.view.membership.claim,
            session=self.reporter.session_id,
            sequence=self.reporter.sequence,
            acknowledged=self.reporter.acknowledged,
            facts=self.facts.model_copy(update=facts),
            applied=self.driver.applied,
            saved=self.state_file.cursor,
            proxy=self.driver.report,
            gateway=self.gateway.report(),
            replicas=self.replicas.reports(),
            preparations=self.replicas.preparations.reports(),
            copies=sorted(copies.ready),
            changed_copies={str(copies.path(copy)): file for copy, file in copies.changed.items()},
            static_targets=self.static_targets.report(),
            traffic=self.traffic.take(),
            revoked_keys=self.view.revoked_keys,
            home_terms=self.view.routing.homes.terms,
            gpu_use=self.gpus.use,
            gpu_error=self.gpus.error,
            gpu_lost=self.gpus.lost,
            stopping=self._stopping,
            error=self.state_file.trouble.sentence or self.feeds.trouble,
        )

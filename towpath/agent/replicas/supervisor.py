"""Keeps this node's replicas in line with the controller's assignment."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from towpath.agent.gpus.monitor import GpuMonitor
from towpath.agent.logs.node_logs import NodeLogs
from towpath.agent.probes.sender import Probes
from towpath.agent.processes.context import NodeContext
from towpath.agent.processes.process_list import ProcessLister
from towpath.agent.processes.process_tree import ProcessTree
from towpath.agent.processes.run import Launcher
from towpath.agent.processes.supervisor import Supervisor
from towpath.agent.replicas.attachment import Attachment
from towpath.agent.replicas.client import ReplicaClient
from towpath.agent.replicas.one_run import OneRun
from towpath.agent.replicas.preparations import Preparations
from towpath.agent.replicas.replica import Replica
from towpath.agent.replicas.saved import SavedReplica
from towpath.agent.supplies.downloads import Ask
from towpath.agent.supplies.supplies import Supplies
from towpath.config.settings import ClusterSettings
from towpath.wire.assignment import Assignment, ReplicaOrder
from towpath.wire.proxy import GUARDED_HOST
from towpath.wire.report import LogPage, LogQuery, ReplicaReport

MAINTENANCE_INTERVAL_S = 1
TIDY_INTERVAL_S = 3
PRUNE_INTERVAL_S = 3600
UNCLAIMED_FOR_S = 600
"""How long to go on reporting a replica that exited during its drain and is in no assignment."""


class Replicas(Supervisor[Replica]):
    """Call `adopt` first. `notify` is called whenever `reports` would give something new."""

    def __init__(
        self,
        directory: Path,
        *,
        node: str,
        address: str,
        gpus: GpuMonitor,
        notify: Callable[[], object],
        ask: Ask,
    ) -> None:
        directory = directory.absolute()
        self.launcher = Launcher()
        self._logs, self._notify = NodeLogs(directory / "logs", node), notify
        self.supplies = Supplies(directory, address, ask, notify)
        context = NodeContext(
            node,
            address,
            {host: Probes(host) for host in (address, GUARDED_HOST)},
            self._logs,
            ProcessLister(),
            self.launcher,
            gpus,
            self.supplies,
            ClusterSettings(),
            notify,
        )
        super().__init__(directory / "replicas", context)
        self.preparations = Preparations(directory / "preparations", context)
        self._run: Mapping[str, ReplicaOrder] = {}
        self._stop: set[str] = set()
        self._sleep: set[str] = set()
        self._told_to_stop: set[str] = set()
        self._ended: dict[str, tuple[ReplicaReport, float]] = {}
        self._copies: Collection[str] | None = None
        """The copies of sources to keep, once a controller has said so."""
        self._maintenance: asyncio.Future[tuple[None, None]] | None = None

    async def adopt(self) -> None:
        await super().adopt()
        await self.preparations.adopt()
        self.supplies.links.forget_all_but(self.linked_apps)
        self.supplies.links.add(self.linked_apps)
        self._maintenance = asyncio.gather(self._maintain(), self._tidy_copies())

    async def _load(self, path: Path) -> Replica | None:
        saved = SavedReplica.load(path)
        return self._member(path, saved) if saved else None

    def _member(self, path: Path, saved: SavedReplica) -> Replica:
        return (OneRun if saved.order.once else Replica)(path, saved, self._context)

    def assign(
        self,
        run: Mapping[str, ReplicaOrder],
        stop: Collection[str],
        settings: ClusterSettings,
        sleep: Collection[str] = (),
        *,
        from_disk: bool = False,
    ) -> None:
        if self._closing:
            return
        before = self.reports()
        self._context.settings, self._stop = settings, set(stop)
        self._sleep = set(sleep)
        if from_disk:
            # A saved assignment may be older than a sleep, after which the replica's room was given
            # to another. So only the controller can wake or restart a sleeper.
            self._sleep |= {key for key, replica in self._members.items() if replica.has_slept}
        not_to_run = self._stop | self._sleep
        self._run = {key: order for key, order in run.items() if key not in not_to_run}
        for replica_id in self._run.keys() - self._members.keys():
            # A saved assignment may still name a run that has ended, and whose record has gone.
            if not (from_disk and self._run[replica_id].once):
                self._create(replica_id)
        self.supplies.links.add(self.linked_apps)
        for replica_id, replica in self._members.items():
            if isinstance(replica, OneRun):
                if from_disk and replica_id not in self._run:
                    continue  # The run may be newer. Were it dropped, it could be started again.
                replica.is_collected = not from_disk and replica_id not in self._run
            if replica_id in self._stop:
                replica.want("stop")
            elif order := self._run.get(replica_id):
                replica.want("run", order)
            else:
                replica.want("sleep" if replica_id in self._sleep else "drain")
        self._told_to_stop |= self._stop
        self._forget()
        if self.reports() != before:
            self._notify()

    def keep_supplies(self, assignment: Assignment) -> None:
        """Secrets and copies that this assignment does not need will be removed."""
        orders = [*assignment.run.values(), *assignment.prepare.values()]
        self.supplies.secrets.keep_only(order.secrets for order in orders)
        self._copies = assignment.copies

    @property
    def linked_apps(self) -> set[str]:
        return {app for order in self.orders for app in order.run.links.values()}

    def attachment_of(self, run_id: str) -> Attachment | None:
        member = self._members.get(run_id)
        return member.attachment if isinstance(member, OneRun) else None

    def _needs_copy(self, copy: str) -> bool:
        in_use = (order.copy_id for order in [*self.orders, *self.preparations.orders])
        return self._copies is None or copy in self._copies or copy in in_use

    def reports(self) -> dict[str, ReplicaReport]:
        unknown = ReplicaReport(app="unknown", revision=0, phase="stopped", ports={})
        return (
            dict.fromkeys(self._stop | self._sleep, unknown)
            | {key: report for key, (report, _) in self._ended.items()}
            | {key: replica.report for key, replica in self._members.items()}
        )

    def client_of(self, replica_id: str) -> ReplicaClient | None:
        """A client that sends the replica its `probe_headers`, or None if no process runs."""
        replica = self._members.get(replica_id)
        return replica.client if replica else None

    def logs(self, app: str, query: LogQuery) -> LogPage:
        """This reads files and may wait for a rotation, so call it in a thread."""
        return self._logs.page(app, query)

    async def stop_all(self) -> None:
        await asyncio.gather(super().stop_all(), self.preparations.stop_all())

    async def close(self) -> None:
        if self._maintenance:
            self._maintenance.cancel()
            await asyncio.gather(self._maintenance, return_exceptions=True)
        await asyncio.gather(super().close(), self.preparations.close())
        for probes in self._context.probes.values():
            await probes.close()
        self.launcher.close()

    def _create(self, replica_id: str) -> None:
        path = self._directory / f"{replica_id}.json"
        saved = SavedReplica(tree=ProcessTree.named_after(path), order=self._run[replica_id])
        replica = self._member(path, saved)
        replica.want("run")
        self._ended.pop(replica_id, None)
        self._told_to_stop.discard(replica_id)
        self._supervise(replica_id, replica)
        self.launcher.start_keeper()

    def _stopped(self, key: str, member: Replica) -> None:
        self._ended[key] = member.report, time.monotonic()
        if key in self._run and not self._closing and not member.order.once:
            self._create(key)  # It was wanted again while it stopped.
        self._forget()
        self._dismiss_keeper()
        self._notify()

    def _dismiss_keeper(self) -> None:
        """A node with nothing to run has no process but its agent."""
        if not self._members and not self.preparations.orders:
            self.launcher.close()

    def _forget(self) -> None:
        """Drop the reports of stopped replicas that the controller no longer needs."""
        recent_s = time.monotonic() - UNCLAIMED_FOR_S
        self._ended = {
            key: (report, ended_s)
            for key, (report, ended_s) in self._ended.items()
            if key in self._stop or (key not in self._told_to_stop and ended_s > recent_s)
        }
        self._told_to_stop &= self._members.keys() | self._ended.keys()

    async def _tidy_copies(self) -> None:
        while True:
            await asyncio.sleep(TIDY_INTERVAL_S)
            await self.supplies.copies.tidy(self._needs_copy)

    async def _maintain(self) -> None:
        while True:
            self._logs.prune()
            for _ in range(PRUNE_INTERVAL_S // MAINTENANCE_INTERVAL_S):
                await asyncio.sleep(MAINTENANCE_INTERVAL_S)
                if self._logs.has_direct:
                    limit = self._context.settings.log_file_size
                    await asyncio.to_thread(self._logs.rotate_if_direct, limit)
                self.keep_logging()
                self.preparations.keep_logging()
                self._dismiss_keeper()
                count = len(self._ended)
                self._forget()
                if len(self._ended) != count:
                    self._notify()

"""Keeps this node's replicas in line with the controller's assignment."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

import structlog

from towpath.agent.gpus.monitor import GpuMonitor
from towpath.agent.replicas.client import ReplicaClient
from towpath.agent.replicas.context import NodeContext
from towpath.agent.replicas.node_logs import NodeLogs
from towpath.agent.replicas.preparations import Preparations
from towpath.agent.replicas.probes import Probes
from towpath.agent.replicas.process_list import ProcessLister
from towpath.agent.replicas.process_tree import ProcessTree
from towpath.agent.replicas.replica import Replica
from towpath.agent.replicas.saved import VERSION, SavedReplica, load
from towpath.config.settings import ClusterSettings
from towpath.wire.assignment import ReplicaOrder
from towpath.wire.report import LogPage, LogQuery, ReplicaReport

MAINTENANCE_INTERVAL_S = 1
PRUNE_INTERVAL_S = 3600
UNCLAIMED_FOR_S = 600
"""How long to go on reporting a replica that exited during its drain and is in no assignment."""

log = structlog.get_logger(__name__)


class Replicas:
    """Call `adopt` first. `notify` is called whenever `reports` would give something new."""

    def __init__(
        self,
        directory: Path,
        *,
        node: str,
        address: str,
        gpus: GpuMonitor,
        notify: Callable[[], object],
    ) -> None:
        self._saved_directory = directory.absolute() / "replicas"
        self._logs = NodeLogs(directory.absolute() / "logs", node)
        self._notify = notify
        self._context = NodeContext(
            node,
            address,
            Probes(address),
            self._logs,
            ProcessLister(),
            gpus,
            ClusterSettings(),
            notify,
        )
        self.preparations = Preparations(directory.absolute() / "preparations", self._context)
        self._replicas: dict[str, Replica] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._run: Mapping[str, ReplicaOrder] = {}
        self._stop: set[str] = set()
        self._sleep: set[str] = set()
        self._told_to_stop: set[str] = set()
        self._ended: dict[str, tuple[ReplicaReport, float]] = {}
        self._maintenance: asyncio.Task[None] | None = None
        self._closing = False

    async def adopt(self) -> None:
        """Take over what an earlier agent left. Raises `DaemonError` if that is not safe."""
        loaded = {path: load(path) for path in sorted(self._saved_directory.glob("*.json"))}
        found = {}
        for path, saved in loaded.items():
            if saved:
                found[path.stem] = Replica(path, saved, self._context)
                continue
            log.warning("damaged record of an ended replica removed", path=str(path))
            with suppress(OSError):
                path.unlink()
        await asyncio.gather(*(replica.adopt() for replica in found.values()))
        for replica_id, replica in found.items():
            self._supervise(replica_id, replica)
        await self.preparations.adopt()
        self._maintenance = asyncio.create_task(self._maintain())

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
            self._sleep |= {key for key, replica in self._replicas.items() if replica.has_slept}
        not_to_run = self._stop | self._sleep
        self._run = {key: order for key, order in run.items() if key not in not_to_run}
        for replica_id in self._run.keys() - self._replicas.keys():
            self._create(replica_id)
        for replica_id, replica in self._replicas.items():
            if replica_id in self._stop:
                replica.set_goal("stop")
            elif order := self._run.get(replica_id):
                replica.set_goal("run", order)
            else:
                replica.set_goal("sleep" if replica_id in self._sleep else "drain")
        self._told_to_stop |= self._stop
        self._forget()
        if self.reports() != before:
            self._notify()

    def reports(self) -> dict[str, ReplicaReport]:
        unknown = ReplicaReport(app="unknown", revision=0, phase="stopped", ports={})
        return (
            dict.fromkeys(self._stop | self._sleep, unknown)
            | {key: report for key, (report, _) in self._ended.items()}
            | {key: replica.report for key, replica in self._replicas.items()}
        )

    def client_of(self, replica_id: str) -> ReplicaClient | None:
        """A client that sends the replica its `probe_headers`, or None if no process runs."""
        replica = self._replicas.get(replica_id)
        return replica.client if replica else None

    def logs(self, app: str, query: LogQuery) -> LogPage:
        """This reads files and may wait for a rotation, so call it in a thread."""
        return self._logs.page(app, query)

    async def stop_all(self) -> None:
        """Stop every replica now, and take no further assignment."""
        self._closing = True
        for replica in self._replicas.values():
            replica.set_goal("stop")
        await self.preparations.stop_all()
        if self._tasks:
            await asyncio.wait(self._tasks.values())

    async def close(self) -> None:
        """Stop supervising. The processes go on, for the next agent to adopt."""
        self._closing = True
        tasks = [*self._tasks.values(), *filter(None, [self._maintenance])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.preparations.close()
        await self._context.probes.close()

    def _create(self, replica_id: str) -> None:
        path, order = self._saved_directory / f"{replica_id}.json", self._run[replica_id]
        tree = ProcessTree.named_after(path)
        saved = SavedReplica(version=VERSION, tree=tree, order=order)
        replica = Replica(path, saved, self._context)
        replica.set_goal("run")
        self._ended.pop(replica_id, None)
        self._told_to_stop.discard(replica_id)
        self._supervise(replica_id, replica)

    def _supervise(self, replica_id: str, replica: Replica) -> None:
        self._replicas[replica_id] = replica
        self._tasks[replica_id] = asyncio.create_task(self._run_until_stopped(replica_id, replica))

    async def _run_until_stopped(self, replica_id: str, replica: Replica) -> None:
        await replica.supervise()
        del self._replicas[replica_id], self._tasks[replica_id]
        self._ended[replica_id] = replica.report, time.monotonic()
        if replica_id in self._run and not self._closing:
            self._create(replica_id)  # It was wanted again while it stopped.
        self._forget()
        self._notify()

    def _forget(self) -> None:
        """Drop the reports of stopped replicas that the controller no longer needs."""
        recent_s = time.monotonic() - UNCLAIMED_FOR_S
        self._ended = {
            key: (report, ended_s)
            for key, (report, ended_s) in self._ended.items()
            if key in self._stop or (key not in self._told_to_stop and ended_s > recent_s)
        }
        self._told_to_stop &= self._replicas.keys() | self._ended.keys()

    async def _maintain(self) -> None:
        while True:
            self._logs.prune()
            for _ in range(PRUNE_INTERVAL_S // MAINTENANCE_INTERVAL_S):
                await asyncio.sleep(MAINTENANCE_INTERVAL_S)
                limit = self._context.settings.log_file_size
                await asyncio.to_thread(self._logs.rotate_if_large, limit)
                count = len(self._ended)
                self._forget()
                if len(self._ended) != count:
                    self._notify()

"""The life of one replica: its command is started, checked and restarted until it must stop."""

import asyncio
import errno
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import structlog

from towpath.agent.replicas.context import NodeContext
from towpath.agent.replicas.environment import environment, read_env_file
from towpath.agent.replicas.errors import CannotStart
from towpath.agent.replicas.health import restart_delay_s
from towpath.agent.replicas.mask import Mask
from towpath.agent.replicas.monitor import Monitor
from towpath.agent.replicas.process_list import MARKER, variables_of
from towpath.agent.replicas.run import Run
from towpath.agent.replicas.saved import SavedReplica
from towpath.system.network import try_bind
from towpath.wire.assignment import ReplicaOrder
from towpath.wire.report import Failure, ReplicaReport

Goal = Literal["unknown", "run", "drain", "stop"]
"""What the assignment wants of a replica. It is `unknown` from adoption to the first assignment."""

LEFTOVER_GRACE_S = 1
PORT_RETRY_S = 1
LAST_LINES = 20
LAST_BYTES = 2000


class Replica:
    def __init__(self, path: Path, saved: SavedReplica, context: NodeContext) -> None:
        self._path, self._saved, self._context = path, saved, context
        self._order = saved.order
        self._output = context.logs.open(saved.order.app, path.stem)
        self._log = structlog.get_logger(__name__).bind(app=saved.order.app, replica=path.stem)
        self._goal: Goal = "unknown"
        self._goal_changed = asyncio.Event()
        self._run: Run | None = None
        self._monitor: Monitor | None = None
        self._taken_port: int | None = None
        self.report = self._describe()

    def set_goal(self, goal: Goal, order: ReplicaOrder | None = None) -> None:
        """Tell the replica what the assignment wants. Once the goal is `stop`, it stays so."""
        order = order or self._order
        if self._goal == "stop" or (goal, order) == (self._goal, self._order):
            return
        self._goal, self._order = goal, order
        self._goal_changed.set()
        if self._monitor:  # A process keeps the command and the devices that it began with.
            fixed = {name: getattr(self._saved.order, name) for name in ("run", "ports", "gpus")}
            self._saved.order = order.model_copy(update=fixed)
            self._save()

    async def adopt(self) -> None:
        """Take over whatever an earlier agent left of this replica."""
        saved = self._saved
        process = saved.process if saved.process and saved.process.alive else None
        if not process:
            entries = await self._context.lister.snapshot()
            if leader := saved.tree.unsaved_leader(entries, saved.marker):
                process = saved.process = leader.process
                saved.phase, saved.marker, saved.info = "starting", leader.marker, None
                saved.started_s = time.monotonic()
        started_with = variables_of(process.pid) if process else {}
        secrets = [started_with.get(name, "") for name in saved.secret_names]
        with suppress(CannotStart):
            secrets += read_env_file(saved.order.run).values()
        self._output.mask = Mask(secrets)
        self._run = Run(process)
        if saved.phase == "stopping":
            self._goal = "stop"
        elif process:
            self._log.info("replica adopted", pid=process.pid)
            self._monitor = Monitor(self._context, saved, self._output.mask)
            if saved.phase != "healthy":
                await self._monitor.check()
            saved.phase, saved.info = self._monitor.health.phase, self._monitor.info
        else:
            # It is no fault of the app's if the machine went down, so no failure is counted.
            saved.phase, saved.process, saved.info = "starting", None, None
        self._publish()

    async def supervise(self) -> None:
        """Returns once the replica has stopped. Cancelling it leaves the processes running."""
        while self._saved.phase != "stopped":
            try:
                await self._step()
            except Exception:
                self._log.exception("replica supervision failed")
                await asyncio.sleep(1)

    async def _step(self) -> None:
        if self._goal == "stop" or (self._goal == "drain" and not self._run):
            await self._stop()
        elif self._run and self._monitor:
            await self._supervise_run(self._run, self._monitor)
        elif self._run:
            await self._end_processes(LEFTOVER_GRACE_S)
        elif self._goal == "unknown":
            await self._until(lambda: self._goal != "unknown")
        else:
            await self._start()

    async def _until(self, condition: Callable[[], bool], timeout_s: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    self._goal_changed.clear()
                    await self._goal_changed.wait()

    async def _back_off(self, delay_s: float) -> None:
        order = self._saved.order
        await self._until(lambda: self._goal != "run" or self._order != order, delay_s)

    async def _start(self) -> None:
        self._saved.order = self._order
        try:
            self._taken_port = _taken_port(self._context.address, self._order)
            if self._taken_port is None:
                self._spawn()
                return
        except CannotStart as error:
            self._fail(error.failure)
            self._output.note(error.failure.output)
            await self._back_off(restart_delay_s(self._saved.failures))
            return
        if self.report.taken_port != self._taken_port:
            self._log.warning("replica's port is taken", port=self._taken_port)
        self._saved.phase = "port_taken"
        self._publish()
        await self._back_off(PORT_RETRY_S)

    def _spawn(self) -> None:
        saved, order, context = self._saved, self._order, self._context
        from_file = read_env_file(order.run)
        self._output.mask = Mask(from_file.values())
        variables = environment(self._path.stem, order, context.node, context.address, from_file)
        again = saved.marker is not None
        saved.secret_names, saved.output_from = sorted(from_file), self._output.end()
        saved.phase, saved.started_s = "starting", time.monotonic()
        self._save_before_start()
        variables[MARKER] = saved.tree.new_marker()
        self._run = run = Run.start(order.run, variables, self._output.path)
        if run.process:
            saved.tree.mark(run.process.pid)
        saved.process, saved.marker = run.process, variables[MARKER]
        saved.restarts += again
        self._monitor = Monitor(context, saved, self._output.mask)
        self._log.info("replica started", pid=run.process and run.process.pid, **order.ports)
        self._publish()

    def _save_before_start(self) -> None:
        """Make sure that a later agent will look for the process. An older file is enough."""
        try:
            self._saved.save(self._path)
        except OSError as error:
            if not self._path.is_file():
                raise CannotStart(
                    f"cannot be recorded on disk ({error.strerror})",
                    f"Cannot write {self._path} ({error.strerror}); "
                    "make room there or fix its permissions.",
                ) from error

    async def _supervise_run(self, run: Run, monitor: Monitor) -> None:
        """Return when the run has ended, has failed its checks for too long, or must stop."""
        async with asyncio.TaskGroup() as group:
            ended = group.create_task(run.ended())
            unhealthy = group.create_task(self._check(monitor))
            polled = group.create_task(monitor.poll_info(lambda: self._take_findings(monitor)))
            stop_ordered = group.create_task(self._until(lambda: self._goal == "stop"))
            tasks = (ended, unhealthy, polled, stop_ordered)
            done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
        if stop_ordered in done:
            return
        crashed = ended in done
        failure = (ended if crashed else unhealthy).result()
        output = self._output.tail(self._saved.output_from, LAST_LINES, LAST_BYTES)
        self._monitor = None
        self._fail(failure.model_copy(update={"output": output}))
        grace_s = self._order.stop_timeout_s
        await self._end_processes(min(grace_s, LEFTOVER_GRACE_S) if crashed else grace_s)
        self._output.note(f"The replica {failure.cause}.")
        await self._back_off(restart_delay_s(self._saved.failures))

    async def _check(self, monitor: Monitor) -> Failure:
        while True:
            await monitor.check()
            if monitor.health.phase != "starting":
                self._take_findings(monitor)
            now_s = time.monotonic()
            if self._goal == "run" and (
                failure := monitor.health.restart_reason(now_s, self._order)
            ):
                return failure
            await asyncio.sleep(
                monitor.health.pause_s(now_s, self._context.settings.health_interval)
            )

    def _take_findings(self, monitor: Monitor) -> None:
        saved, health = self._saved, monitor.health
        if health.phase == "healthy" != saved.phase:
            self._log.info("replica healthy")
        elif health.phase == "unhealthy" != saved.phase:
            self._log.warning("replica unhealthy", reason=health.reason)
        if monitor.info_error and not self.report.info_error:
            self._log.warning("replica's info ignored", reason=monitor.info_error)
        saved.phase, saved.info = health.phase, monitor.info
        if health.stable(time.monotonic()):
            saved.failures = 0
        self._publish()

    def _fail(self, failure: Failure) -> None:
        saved = self._saved
        saved.phase, saved.failure, saved.info = "backoff", failure, None
        saved.failures += 1
        self._log.warning("replica failed", cause=failure.cause, failures=saved.failures)
        self._publish()

    async def _end_processes(self, grace_s: float) -> None:
        """End every process of the last run."""
        if self._run:
            await self._saved.tree.end(self._context.lister, self._run.process, grace_s)
            self._run.reap()
            self._output.rotate_if_large(self._context.settings.log_file_size)
            await asyncio.to_thread(self._output.scrub)
        self._run = self._monitor = self._saved.process = self._saved.info = None
        self._publish()

    async def _stop(self) -> None:
        if self._run:
            self._saved.phase = "stopping"
            self._publish()
            await self._end_processes(self._order.stop_timeout_s)
            self._output.note("The replica was stopped.")
        with suppress(OSError):  # The next agent would find no process, and try again.
            self._path.unlink()
        self._context.logs.close(self._output)
        self._log.info("replica stopped")
        self._saved.phase = "stopped"
        self._publish()

    def _describe(self) -> ReplicaReport:
        saved = self._saved
        return ReplicaReport(
            app=saved.order.app,
            revision=saved.order.revision,
            phase=saved.phase,
            ports=saved.order.ports,
            gpus=saved.order.gpus,
            pid=saved.process.pid if saved.process else None,
            restarts=saved.restarts,
            failures=saved.failures,
            failure=saved.failure,
            taken_port=self._taken_port if saved.phase == "port_taken" else None,
            info=saved.info,
            info_error=self._monitor.info_error if self._monitor else None,
        )

    def _publish(self) -> None:
        before, self.report = self.report, self._describe()
        if self.report == before:
            return
        if self._saved.phase != "stopped" and _worth_saving(self.report) != _worth_saving(before):
            self._save()
        self._context.changed()

    def _save(self) -> None:
        try:
            self._saved.save(self._path)
        except OSError as error:
            self._log.warning("replica's record not saved", reason=error.strerror)


def _worth_saving(report: ReplicaReport) -> object:
    """The report without its stats, which change too often to be worth a write."""
    return report.model_dump(exclude={"info": {"stats": True}, "info_error": True})


def _taken_port(address: str, order: ReplicaOrder) -> int | None:
    for port in order.ports.values():
        try:
            try_bind(address, port)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return port
            raise CannotStart(
                f"cannot use port {port} ({error.strerror})",
                f"Cannot listen on {address} port {port} ({error.strerror}); "
                "check the agent's --address and the controller's port ranges.",
            ) from error
    return None

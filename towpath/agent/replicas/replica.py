"""The life of one replica: run after run, until it is told to stop."""

import asyncio
import errno
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import structlog

from towpath.agent.replicas.census import MARKER, variables_of
from towpath.agent.replicas.environment import environment, read_env_file
from towpath.agent.replicas.errors import CannotStart
from towpath.agent.replicas.health import restart_delay_s
from towpath.agent.replicas.host import Host
from towpath.agent.replicas.mask import Mask
from towpath.agent.replicas.record import Record
from towpath.agent.replicas.run import Run
from towpath.agent.replicas.watch import Watch
from towpath.system.network import try_bind
from towpath.wire.assignment import ReplicaOrder
from towpath.wire.report import Failure, ReplicaReport

Goal = Literal["unknown", "run", "drain", "stop"]
"""`unknown` lasts from adoption until the first assignment."""

LEFTOVER_GRACE_S = 1
PORT_RETRY_S = 1
LAST_LINES = 20
LAST_BYTES = 2000


class Replica:
    def __init__(self, path: Path, record: Record, host: Host) -> None:
        self._path, self._record, self._host = path, record, host
        self._order = record.order
        self._output = host.logbook.open(record.order.app, path.stem)
        self._log = structlog.get_logger(__name__).bind(app=record.order.app, replica=path.stem)
        self._goal: Goal = "unknown"
        self._directed = asyncio.Event()
        self._run: Run | None = None
        self._watch: Watch | None = None
        self._taken_port: int | None = None
        self.report = self._describe()

    def direct(self, goal: Goal, order: ReplicaOrder | None = None) -> None:
        """A stop cannot be taken back."""
        order = order or self._order
        if self._goal == "stop" or (goal, order) == (self._goal, self._order):
            return
        self._goal, self._order = goal, order
        self._directed.set()
        if self._watch:  # A process keeps the command and the devices that it began with.
            fixed = {name: getattr(self._record.order, name) for name in ("run", "ports", "gpus")}
            self._record.order = order.model_copy(update=fixed)
            self._save()

    async def adopt(self) -> None:
        """Take over whatever an earlier agent left of this replica."""
        record = self._record
        process = record.process if record.process and record.process.alive else None
        if not process:
            entries = await self._host.census.take()
            if leader := record.family.unrecorded_leader(entries, record.marker):
                process = record.process = leader.process
                record.phase, record.marker, record.info = "starting", leader.marker, None
                record.started_s = time.monotonic()
        started_with = variables_of(process.pid) if process else {}
        secrets = [started_with.get(name, "") for name in record.secret_names]
        with suppress(CannotStart):
            secrets += read_env_file(record.order.run).values()
        self._output.mask = Mask(secrets)
        self._run = Run(process)
        if record.phase == "stopping":
            self._goal = "stop"
        elif process:
            self._log.info("replica adopted", pid=process.pid)
            self._watch = Watch(self._host, record, self._output.mask)
            if record.phase != "healthy":
                await self._watch.check()
            record.phase, record.info = self._watch.health.phase, self._watch.info
        else:
            # It is no fault of the app's if the machine went down, so no failure is counted.
            record.phase, record.process, record.info = "starting", None, None
        self._publish()

    async def live(self) -> None:
        """Returns once the replica has stopped. Cancelling it leaves the processes running."""
        while self._record.phase != "stopped":
            try:
                await self._step()
            except Exception:
                self._log.exception("replica supervision failed")
                await asyncio.sleep(1)

    async def _step(self) -> None:
        if self._goal == "stop" or (self._goal == "drain" and not self._run):
            await self._stop()
        elif self._run and self._watch:
            await self._attend(self._run, self._watch)
        elif self._run:
            await self._clear(LEFTOVER_GRACE_S)
        elif self._goal == "unknown":
            await self._until(lambda: self._goal != "unknown")
        else:
            await self._start()

    async def _until(self, condition: Callable[[], bool], timeout_s: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    self._directed.clear()
                    await self._directed.wait()

    async def _rest(self, delay_s: float) -> None:
        order = self._record.order
        await self._until(lambda: self._goal != "run" or self._order != order, delay_s)

    async def _start(self) -> None:
        self._record.order = self._order
        try:
            self._taken_port = _taken_port(self._host.address, self._order)
            if self._taken_port is None:
                self._spawn()
                return
        except CannotStart as error:
            self._fail(error.failure)
            self._output.note(error.failure.output)
            await self._rest(restart_delay_s(self._record.failures))
            return
        if self.report.taken_port != self._taken_port:
            self._log.warning("replica's port is taken", port=self._taken_port)
        self._record.phase = "port_taken"
        self._publish()
        await self._rest(PORT_RETRY_S)

    def _spawn(self) -> None:
        record, order, host = self._record, self._order, self._host
        from_file = read_env_file(order.run)
        self._output.mask = Mask(from_file.values())
        variables = environment(self._path.stem, order, host.node, host.address, from_file)
        again = record.marker is not None
        record.secret_names, record.output_from = sorted(from_file), self._output.end()
        record.phase, record.started_s = "starting", time.monotonic()
        self._record_intent()
        variables[MARKER] = record.family.new_marker()
        self._run = run = Run.start(order.run, variables, self._output.path)
        if run.process:
            record.family.brand(run.process.pid)
        record.process, record.marker = run.process, variables[MARKER]
        record.restarts += again
        self._watch = Watch(host, record, self._output.mask)
        self._log.info("replica started", pid=run.process and run.process.pid, **order.ports)
        self._publish()

    def _record_intent(self) -> None:
        """No process starts that a later agent would not look for. An older record will do."""
        try:
            self._record.save(self._path)
        except OSError as error:
            if not self._path.is_file():
                raise CannotStart(
                    f"cannot be recorded on disk ({error.strerror})",
                    f"Cannot write {self._path} ({error.strerror}); "
                    "make room there or fix its permissions.",
                ) from error

    async def _attend(self, run: Run, watch: Watch) -> None:
        """Until the run ends, has failed its checks for too long, or is to be stopped."""
        async with asyncio.TaskGroup() as group:
            ended = group.create_task(run.ended())
            condemned = group.create_task(self._check(watch))
            polled = group.create_task(watch.poll_info(lambda: self._note(watch)))
            told = group.create_task(self._until(lambda: self._goal == "stop"))
            tasks = (ended, condemned, polled, told)
            done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
        if told in done:
            return
        crashed = ended in done
        failure = (ended if crashed else condemned).result()
        output = self._output.last_words(self._record.output_from, LAST_LINES, LAST_BYTES)
        self._watch = None
        self._fail(failure.model_copy(update={"output": output}))
        grace_s = self._order.stop_timeout_s
        await self._clear(min(grace_s, LEFTOVER_GRACE_S) if crashed else grace_s)
        self._output.note(f"The replica {failure.cause}.")
        await self._rest(restart_delay_s(self._record.failures))

    async def _check(self, watch: Watch) -> Failure:
        while True:
            await watch.check()
            if watch.health.phase != "starting":
                self._note(watch)
            now_s = time.monotonic()
            if self._goal == "run" and (failure := watch.health.verdict(now_s, self._order)):
                return failure
            await asyncio.sleep(watch.health.pause_s(now_s, self._host.settings.health_interval))

    def _note(self, watch: Watch) -> None:
        record, health = self._record, watch.health
        if health.phase == "healthy" != record.phase:
            self._log.info("replica healthy")
        elif health.phase == "unhealthy" != record.phase:
            self._log.warning("replica unhealthy", reason=health.reason)
        if watch.info_error and not self.report.info_error:
            self._log.warning("replica's info ignored", reason=watch.info_error)
        record.phase, record.info = health.phase, watch.info
        if health.stable(time.monotonic()):
            record.failures = 0
        self._publish()

    def _fail(self, failure: Failure) -> None:
        record = self._record
        record.phase, record.failure, record.info = "backoff", failure, None
        record.failures += 1
        self._log.warning("replica failed", cause=failure.cause, failures=record.failures)
        self._publish()

    async def _clear(self, grace_s: float) -> None:
        """End every process of the last run."""
        if self._run:
            await self._record.family.end(self._host.census, self._run.process, grace_s)
            self._run.reap()
            self._output.trim(self._host.settings.log_file_size)
            await asyncio.to_thread(self._output.scrub)
        self._run = self._watch = self._record.process = self._record.info = None
        self._publish()

    async def _stop(self) -> None:
        if self._run:
            self._record.phase = "stopping"
            self._publish()
            await self._clear(self._order.stop_timeout_s)
            self._output.note("The replica was stopped.")
        with suppress(OSError):  # The next agent would find no process, and try again.
            self._path.unlink()
        self._host.logbook.close(self._output)
        self._log.info("replica stopped")
        self._record.phase = "stopped"
        self._publish()

    def _describe(self) -> ReplicaReport:
        record = self._record
        return ReplicaReport(
            app=record.order.app,
            revision=record.order.revision,
            phase=record.phase,
            ports=record.order.ports,
            gpus=record.order.gpus,
            pid=record.process.pid if record.process else None,
            restarts=record.restarts,
            failures=record.failures,
            failure=record.failure,
            taken_port=self._taken_port if record.phase == "port_taken" else None,
            info=record.info,
            info_error=self._watch.info_error if self._watch else None,
        )

    def _publish(self) -> None:
        before, self.report = self.report, self._describe()
        if self.report == before:
            return
        if self._record.phase != "stopped" and _lasting(self.report) != _lasting(before):
            self._save()
        self._host.changed()

    def _save(self) -> None:
        try:
            self._record.save(self._path)
        except OSError as error:
            self._log.warning("replica's record not saved", reason=error.strerror)


def _lasting(report: ReplicaReport) -> object:
    """Stats change too often to be worth a write."""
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

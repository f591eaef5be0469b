"""The life of one replica: its command is started, checked and restarted until it must stop."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

import structlog

from towpath.agent.replicas.adoption import find_process, find_secrets
from towpath.agent.replicas.client import ReplicaClient
from towpath.agent.replicas.context import NodeContext
from towpath.agent.replicas.environment import environment, probe_headers, read_env_file
from towpath.agent.replicas.error_line import with_output
from towpath.agent.replicas.errors import CannotStart
from towpath.agent.replicas.gpu_access import GpuAccess
from towpath.agent.replicas.health import restart_delay_s
from towpath.agent.replicas.mask import Mask
from towpath.agent.replicas.monitor import Monitor
from towpath.agent.replicas.ports import taken_port
from towpath.agent.replicas.process_list import MARKER
from towpath.agent.replicas.report import describe, worth_saving
from towpath.agent.replicas.run import Run
from towpath.agent.replicas.saved import SavedReplica
from towpath.agent.replicas.sleep import SleepHooks
from towpath.agent.replicas.stopping import end_run
from towpath.wire.assignment import ReplicaOrder
from towpath.wire.report import Failure, ReplicaReport

Goal = Literal["unknown", "run", "drain", "sleep", "stop"]
"""What the assignment wants of a replica. It is `unknown` from adoption to the first assignment."""

Work = Coroutine[None, None, Failure | None]

PORT_RETRY_S = 1
FOREGROUND_REMEDY = "if it went into the background, remove its & or daemon setting"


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
        self._gpus = GpuAccess(path.stem, saved, context, self._publish)
        self._sleep = SleepHooks(saved, self._gpus, self._sleep_state_changed)
        self.report = self._describe()

    @property
    def has_slept(self) -> bool:
        """Whether the last run was put to sleep and has not woken, even if it has since exited."""
        return self._saved.sleep_state != "awake"

    @property
    def client(self) -> ReplicaClient | None:
        return self._monitor.client if self._monitor and not self.has_slept else None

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
        process = await find_process(saved, self._context.lister)
        in_use, from_file = find_secrets(saved, process)
        self._output.mask = Mask([*in_use.values(), *from_file.values()])
        variables = self._variables(from_file | in_use)
        self._run = Run(process, variables | {MARKER: saved.marker or saved.tree.new_marker()})
        if saved.phase == "stopping":
            self._goal = "stop"
        elif self.has_slept and not (process and saved.sleep_state == "asleep"):
            # An interrupted sleep or wake leaves the server in an unknown state, so it is ended.
            lost = f"was {saved.sleep_state} when its agent restarted"
            self._fail(Failure(cause=lost if process else "exited while it was asleep"))
        elif process:
            self._log.info("replica adopted", pid=process.pid)
            headers = {}
            with suppress(CannotStart):
                headers = probe_headers(saved.order.run, variables)
            self._monitor = self._new_monitor(headers)
            if not self.has_slept:
                # A warmup could take minutes, and the agent's own start waits for this check.
                if saved.phase != "healthy" and not saved.order.run.warmup:
                    await self._monitor.check()
                saved.phase, saved.info = self._monitor.health.phase, self._monitor.info
            if saved.phase == "starting":
                self._gpus.try_take_turn()
        else:
            # It is no fault of the app's if the machine went down, so no failure is counted.
            saved.phase, saved.process, saved.info = "starting", None, None
        self._publish()

    def _variables(self, from_file: Mapping[str, str]) -> dict[str, str]:
        return environment(self._path.stem, self._saved.order, self._context, from_file)

    def _new_monitor(self, headers: Mapping[str, str]) -> Monitor:
        return Monitor(self._context, self._saved, self._output.mask, headers, self._take_findings)

    async def supervise(self) -> None:
        """Returns once the replica has stopped. Cancelling it leaves the processes running."""
        while self._saved.phase != "stopped":
            try:
                await self._step()
            except Exception:
                self._log.exception("replica supervision failed")
                await asyncio.sleep(1)

    async def _step(self) -> None:
        if self._goal == "stop" or (self._goal in ("drain", "sleep") and not self._run):
            await self._stop()
        elif self._run and self._monitor:
            await self._supervise_run(self._run, self._monitor)
        elif self._run:
            await self._end_processes()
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

    def _start_is_outdated(self) -> bool:
        return self._goal != "run" or self._order != self._saved.order

    async def _back_off(self, delay_s: float) -> None:
        self._gpus.end_turn()
        await self._until(self._start_is_outdated, delay_s)

    async def _start(self) -> None:
        self._saved.order = self._order
        try:
            if not await self._wait_for_gpus():
                return
            self._taken_port = taken_port(self._context.address, self._order)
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

    async def _wait_for_gpus(self) -> bool:
        """Return False if the goal or the order has changed meanwhile."""
        if not self._order.gpus:
            return True
        failure = await _first(self._until(self._start_is_outdated), self._gpus.wait_for_room())
        if failure:
            raise CannotStart(failure.cause, f"The replica {failure.cause}; {failure.remedy}.")
        if self._start_is_outdated():
            self._gpus.end_turn()
            return False
        return True

    def _spawn(self) -> None:
        saved, order = self._saved, self._order
        from_file = read_env_file(order.run)
        self._output.mask = Mask(from_file.values())
        variables = self._variables(from_file)
        headers = probe_headers(order.run, variables)
        again = saved.marker is not None
        saved.secret_names, saved.output_from = sorted(from_file), self._output.end()
        saved.phase, saved.sleep_state, saved.started_s = "starting", "awake", time.monotonic()
        self._save_before_start()
        variables[MARKER] = saved.tree.new_marker()
        command = order.run.command or ""
        self._run = run = Run.start(command, order.run, variables, self._output.path, saved.tree)
        saved.process, saved.marker = run.process, variables[MARKER]
        saved.restarts += again
        self._monitor = self._new_monitor(headers)
        self._log.info("replica started", pid=run.process and run.process.pid, **order.ports)
        self._publish()

    def _save_before_start(self) -> None:
        """Leave a file, so that a later agent looks for the process. An outdated one will do."""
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
        """Do what the goal asks of a live run. If the run ends or fails meanwhile, clean up."""
        work, interrupted_by = self._next_work(monitor)
        failure = await _first(self._until(lambda: self._goal in interrupted_by), run.ended(), work)
        if failure is None:
            return
        if failure.exit_code == 0:
            failure = failure.model_copy(update={"remedy": FOREGROUND_REMEDY})
        self._monitor = None
        log, cursor = self._output, self._saved.output_from
        exited = not (run.process and run.process.alive)
        self._fail(await asyncio.to_thread(with_output, failure, log, cursor, exited=exited))
        await self._end_processes()
        self._output.note(f"The replica {failure.cause}.")
        await self._back_off(restart_delay_s(self._saved.failures))

    def _next_work(self, monitor: Monitor) -> tuple[Work, tuple[Goal, ...]]:
        """What to do with a live run, and the goals that interrupt it."""
        asleep = self._saved.sleep_state == "asleep"
        if asleep and self._goal == "run":
            return self._sleep.wake(monitor), ("stop",)
        if asleep:
            return self._gpus.until_evicted(), ("stop", "run")
        if self._goal == "sleep":
            return self._sleep.fall_asleep(monitor), ("stop",)
        return monitor.watch(lambda: self._goal == "run"), ("stop", "sleep")

    def _take_findings(self) -> None:
        if not (monitor := self._monitor):
            return
        saved, health = self._saved, monitor.health
        if health.phase == "healthy" != saved.phase:
            self._log.info("replica healthy")
        elif health.phase == "unhealthy" != saved.phase:
            self._log.warning("replica unhealthy", reason=health.reason)
        if monitor.info_error and not self.report.info_error:
            self._log.warning("replica's info ignored", reason=monitor.info_error)
        saved.phase, saved.info = health.phase, monitor.info
        if health.phase != "starting":
            self._gpus.end_turn()
        if health.stable(time.monotonic()):
            saved.failures, saved.failure = 0, None
        elif health.phase == "healthy" and saved.failure and saved.failure.timed_out:
            # The replica has now shown that it can start in time.
            saved.failure = saved.failure.model_copy(update={"timed_out": False})
        self._publish()

    def _fail(self, failure: Failure) -> None:
        saved = self._saved
        saved.phase, saved.failure, saved.info = "backoff", failure, None
        saved.failures += 1
        self._log.warning("replica failed", cause=failure.cause, failures=saved.failures)
        self._publish()

    async def _end_processes(self) -> None:
        """End every process of the last run."""
        if self._run:
            await self._gpus.take_turn()
            spec, tree, timeout_s = (
                self._saved.order.run,
                self._saved.tree,
                self._order.stop_timeout_s,
            )
            await end_run(self._run, spec, timeout_s, tree, self._context.lister, self._output)
            limit = self._context.settings.log_file_size
            await asyncio.to_thread(self._output.rotate_if_large, limit)
            await asyncio.to_thread(self._output.scrub)
        self._run = self._monitor = self._saved.process = self._saved.info = None
        self._gpus.end_turn()
        self._publish()

    async def _stop(self) -> None:
        if self._run:
            self._saved.phase = "stopping"
            self._publish()
            await self._end_processes()
            self._output.note("The replica was stopped.")
        with suppress(OSError):  # The next agent would find no process, and try again.
            self._path.unlink()
        self._context.logs.close(self._output)
        self._log.info("replica stopped")
        self._saved.phase = "stopped"
        self._publish()

    def _describe(self) -> ReplicaReport:
        return describe(self._saved, self._monitor, self._taken_port, self._gpus.waiting_for)

    def _publish(self) -> None:
        self._gpus.register()
        before, self.report = self.report, self._describe()
        if self.report == before:
            return
        if self._saved.phase != "stopped" and worth_saving(self.report) != worth_saving(before):
            self._save()
        self._context.changed()

    def _sleep_state_changed(self) -> None:
        self._log.info("replica's sleep state changed", state=self._saved.sleep_state)
        self._save()
        self._publish()

    def _save(self) -> None:
        try:
            self._saved.save(self._path)
        except OSError as error:
            self._log.warning("replica's record not saved", reason=error.strerror)


async def _first(*works: Work) -> Failure | None:
    """The result of the first to end; in a tie, the earlier argument. The rest are cancelled."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(work) for work in works]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
    return next(task.result() for task in tasks if task in done)

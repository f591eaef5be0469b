"""What a replica adds to a supervised command: ports, GPUs, checks and sleep."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, Literal

from towpath.agent.processes.context import NodeContext
from towpath.agent.processes.environment import environment, probe_headers
from towpath.agent.processes.errors import CannotStart
from towpath.agent.processes.run import Run
from towpath.agent.processes.supervised import DesiredState, Supervised
from towpath.agent.replicas.client import ReplicaClient
from towpath.agent.replicas.gpu_access import GpuAccess
from towpath.agent.replicas.monitor import Monitor
from towpath.agent.replicas.ports import taken_port
from towpath.agent.replicas.report import describe, worth_saving
from towpath.agent.replicas.saved import SavedReplica
from towpath.agent.replicas.sleep import SleepHooks
from towpath.agent.replicas.stopping import ask_to_stop
from towpath.system.tasks import first_of
from towpath.wire.assignment import ReplicaOrder
from towpath.wire.report import Failure, ReplicaReport

_FIXED = ("run", "copy_id", "secrets", "ports", "gpus", "guarded")
PORT_RETRY_S = 1
LEFTOVER_GRACE_S = 1
"""The time between SIGTERM and SIGKILL for what is left after the command itself has exited."""
FOREGROUND_REMEDY = "if it went into the background, remove its & or daemon setting"


class Replica(Supervised[SavedReplica]):
    restart: ClassVar[Literal["always", "never"]] = "always"
    noun = "replica"

    def __init__(self, path: Path, saved: SavedReplica, context: NodeContext) -> None:
        super().__init__(path, saved, saved.order.app, context)
        self._order = saved.order
        self._monitor: Monitor | None = None
        self._taken_port: int | None = None
        self._gpus = GpuAccess(path.stem, saved, context, self._publish)
        self._sleep = SleepHooks(saved, self._gpus, self._sleep_state_changed)
        self.report = self._describe()

    @property
    def order(self) -> ReplicaOrder:
        return self._saved.order

    @property
    def has_slept(self) -> bool:
        """Whether the last run was put to sleep and has not woken, even if it has since exited."""
        return self._saved.sleep_state != "awake"

    @property
    def client(self) -> ReplicaClient | None:
        return self._monitor.client if self._monitor and not self.has_slept else None

    def want(self, desired: DesiredState, order: ReplicaOrder | None = None) -> None:
        super().want(desired)
        if self.desired == "stop" or order is None or order == self._order:
            return
        self._order = order
        if self._monitor:  # A process keeps the command and the devices that it began with.
            fixed = {name: getattr(self._saved.order, name) for name in _FIXED}
            self._saved.order = order.model_copy(update=fixed)
            self._save()

    async def adopt(self) -> None:
        saved, saved_process = self._saved, self._saved.process
        await super().adopt()
        alive = saved.process and saved.process.alive
        if alive and saved.process != saved_process:  # Its agent died as it started this run.
            saved.phase, saved.started_s, saved.info = "starting", time.monotonic(), None
        if saved.phase == "stopping":
            self.desired = "stop"
        elif self.has_slept and not (alive and saved.sleep_state == "asleep"):
            # An interrupted sleep or wake leaves the server in an unknown state, so it is ended.
            lost = f"was {saved.sleep_state} when its agent restarted"
            self._fail(Failure(cause=lost if alive else "exited while it was asleep"))
            self._run = None
        elif saved.phase == "backoff":
            self._run = None  # Its failure has been counted.
        elif alive:
            await self._resume_checks()
        else:
            saved.phase, saved.info = "starting", None
        self._publish()

    async def _resume_checks(self) -> None:
        saved, headers = self._saved, {}
        self._log.info("replica adopted", pid=saved.process and saved.process.pid)
        with suppress(CannotStart):
            headers = probe_headers(self.spec, self._variables)
        self._monitor = self._new_monitor(headers)
        if not self.has_slept:
            # A warmup could take minutes, and the agent's own start waits for this check.
            if saved.phase != "healthy" and not self.spec.warmup:
                await self._monitor.check()
            saved.phase, saved.info = self._monitor.health.phase, self._monitor.info
        if saved.phase == "starting":
            self._gpus.try_take_turn()

    def _environment(self, from_file: Mapping[str, str]) -> dict[str, str]:
        return environment(self._path.stem, self._saved.order, self._context, from_file)

    def _new_monitor(self, headers: Mapping[str, str]) -> Monitor:
        return Monitor(self._context, self._saved, self._output.mask, headers, self._take_findings)

    def _start_is_outdated(self) -> bool:
        return self.desired != "run" or self._order != self._saved.order

    async def _back_off(self, delay_s: float) -> None:
        self._gpus.end_turn()
        await super()._back_off(delay_s)

    async def _start(self) -> None:
        saved = self._saved
        saved.order = self._order
        if not (await self._wait_for_supplies() and await self._wait_for_gpus()):
            return
        self._taken_port = taken_port(self._context.host_of(self._order), self._order)
        if self._taken_port is not None:
            if self.report.taken_port != self._taken_port:
                self._log.warning("replica's port is taken", port=self._taken_port)
            saved.phase = "port_taken"
            self._publish()
            await self._back_off(PORT_RETRY_S)
            return
        variables = self._read_variables()
        headers = probe_headers(self.spec, variables)
        saved.phase, saved.sleep_state, saved.started_s = "starting", "awake", time.monotonic()
        self._spawn(self.spec.command or "", variables)
        self._monitor = self._new_monitor(headers)
        self._publish()

    async def _wait_for_supplies(self) -> bool:
        """Return False if the desired state or the order has changed meanwhile."""
        ready = self._context.supplies.until_ready(self._order)
        await first_of(self._until(self._start_is_outdated), ready)
        return not self._start_is_outdated()

    async def _wait_for_gpus(self) -> bool:
        """Return False if the desired state or the order has changed meanwhile."""
        if not self._order.gpus:
            return True
        failure = await first_of(self._until(self._start_is_outdated), self._gpus.wait_for_room())
        if failure:
            raise CannotStart(failure.cause, f"The replica {failure.cause}; {failure.remedy}.")
        if self._start_is_outdated():
            self._gpus.end_turn()
            return False
        return True

    async def _attend(self) -> Failure | None:
        if not (monitor := self._monitor):  # The run ended while no agent was there.
            await super()._attend()
            return None
        asleep = self._saved.sleep_state == "asleep"
        if asleep and self.desired == "run":
            work, interrupted_by = self._sleep.wake(monitor), ["stop"]
        elif asleep:
            work, interrupted_by = self._gpus.until_evicted(), ["stop", "run"]
        elif self.desired == "sleep":
            work, interrupted_by = self._sleep.fall_asleep(monitor), ["stop"]
        else:
            work, interrupted_by = monitor.watch(lambda: self.desired == "run"), ["stop", "sleep"]
        return await first_of(self._until(lambda: self.desired in interrupted_by), work)

    async def _conclude(self, run: Run, ending: Failure) -> None:
        if ending.exit_code == 0 and self.restart == "always":
            ending = ending.model_copy(update={"remedy": FOREGROUND_REMEDY})
        self._monitor = None
        await super()._conclude(run, ending)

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
        self._saved.phase, self._saved.info = "backoff", None
        super()._fail(failure)

    async def _end_run(self) -> None:
        """Use `stop_command` or SIGTERM first, and SIGKILL after `stop_timeout`."""
        await self._gpus.take_turn()
        process, timeout_s = self._saved.process, self._order.stop_timeout_s
        deadline_s, alive, asked = time.monotonic() + timeout_s, process and process.alive, False
        if command := self.spec.stop_command:
            # It carries the run's marker, so the final SIGKILL reaches it too.
            def launch(more: dict[str, str]) -> Run:
                return self._launch(command, self._variables | more, ".stop")

            asked = await ask_to_stop(command, process, timeout_s, launch, self._output)
        grace_s = deadline_s - time.monotonic()
        if not alive:
            grace_s, asked = min(grace_s, LEFTOVER_GRACE_S), False
        await self._saved.tree.end(self._context.lister, process, grace_s, terminate=not asked)
        self._monitor = self._saved.info = None

    async def _end_processes(self) -> None:
        await super()._end_processes()
        self._gpus.end_turn()

    async def _stop(self) -> None:
        if self._has_processes:
            self._saved.phase = "stopping"
            self._publish()
        await super()._stop()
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

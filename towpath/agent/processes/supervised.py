"""The life of one command: it is started, adopted and restarted until it must stop."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar, Generic, Literal, TypeVar

import structlog

from towpath.agent.logs.error_line import with_output
from towpath.agent.logs.mask import Mask
from towpath.agent.logs.replica_log import Pumping
from towpath.agent.probes.health import restart_delay_s
from towpath.agent.processes.command import arguments
from towpath.agent.processes.context import NodeContext
from towpath.agent.processes.environment import read_env_file, working_directory
from towpath.agent.processes.errors import CannotStart, why_not_started
from towpath.agent.processes.process_list import MARKER, variables_of
from towpath.agent.processes.record import Record
from towpath.agent.processes.run import Run
from towpath.spec.run import RunSpec
from towpath.system.logfile import without_input
from towpath.system.process import boot_id
from towpath.system.tasks import first_of, wait_at_most
from towpath.wire.assignment import Order
from towpath.wire.report import Failure

R = TypeVar("R", bound=Record)

DesiredState = Literal["unknown", "run", "drain", "sleep", "stop"]
"""What the assignment asks for. It is `unknown` from an adoption to the first assignment."""


class Supervised(ABC, Generic[R]):
    restart: ClassVar[Literal["always", "on failure", "never"]]
    noun: ClassVar[str]
    """What logs call it."""

    def __init__(self, path: Path, saved: R, app: str, context: NodeContext) -> None:
        self.app = app
        self.desired: DesiredState = "unknown"
        self._path, self._saved, self._context = path, saved, context
        self._output = context.logs.open(app, path.stem)
        self._log = structlog.get_logger(__name__).bind(app=app, replica=path.stem)
        self._changed = asyncio.Event()
        self._run: Run | None = None
        self._variables: dict[str, str] = {}
        """The environment of the last run."""
        self._has_processes = False
        """Whether any process of the last run may be left."""

    @property
    @abstractmethod
    def order(self) -> Order:
        """What the last run was, or the next will be, started for."""

    @property
    def spec(self) -> RunSpec:
        return self._context.supplies.located(self.order)

    @abstractmethod
    def _environment(self, from_file: Mapping[str, str]) -> dict[str, str]: ...

    @abstractmethod
    async def _start(self) -> None:
        """Wait for what a run needs, and `_spawn` it. This may raise `CannotStart`."""

    @abstractmethod
    async def _end_run(self) -> None:
        """Return once no process of the last run is left."""

    @abstractmethod
    def _publish(self) -> None:
        """Save and report what has changed."""

    async def _attend(self) -> Failure | None:
        """Look after a live run. Return when the orders change, or with a reason to end it."""
        await self._until(lambda: self.desired == "stop")
        return None

    def _note(self, sentence: str) -> None:
        self._output.note(sentence)

    def _may_start(self) -> bool:
        return self.desired == "run"

    def want(self, desired: DesiredState) -> None:
        """Once the desired state is `stop`, it stays so."""
        if self.desired != "stop":
            self.desired = desired
        self._changed.set()

    async def adopt(self) -> None:
        """Take over whatever an earlier agent left of this command."""
        saved = self._saved
        if not (saved.process and saved.process.alive):
            entries = await self._context.lister.snapshot()
            if leader := saved.tree.unsaved_leader(entries, saved.marker):
                saved.process, saved.marker = leader.process, leader.marker
        alive = saved.process if saved.process and saved.process.alive else None
        # The `env_file` may have changed since the start, so the process's own values win. The file
        # is read too, because a process that sets its title overwrites its environment in /proc.
        started_with = variables_of(alive.pid) if alive else {}
        in_use = {name: started_with[name] for name in saved.secret_names if name in started_with}
        from_file = self._context.supplies.secrets.known(self.order.secrets)
        with suppress(CannotStart):
            from_file = read_env_file(self.spec) | from_file
        self._output.mask = Mask([*in_use.values(), *from_file.values()])
        self._variables = self._environment(from_file | in_use)
        self._variables[MARKER] = saved.marker or saved.tree.new_marker()
        self._has_processes = True
        if saved.process:
            run = Run(saved.process, self._path.with_suffix(".exit"))
            # It is no fault of the app's if the machine went down, so that run is not judged.
            known = saved.process.boot_id == boot_id() and run.exit_link.is_symlink()
            self._run = run if alive or known else None
        saved.process = alive  # The pid of an ended process may be another program's by now.

    async def supervise(self) -> None:
        """Return once the command has stopped. Cancelling this leaves its processes running."""
        while True:
            try:
                if self.desired == "stop" or (self.desired in ("drain", "sleep") and not self._run):
                    return await self._stop()
                await self._step()
            except Exception:
                self._log.exception(f"{self.noun} supervision failed")
                await asyncio.sleep(1)

    async def _step(self) -> None:
        if self._run:
            ending = await first_of(self._run.ended(), self._attend())
            if ending and self.desired != "stop":
                await self._conclude(self._run, ending)
        elif self._has_processes:
            await self._end_processes()
        elif not self._may_start():
            await self._until(lambda: self._may_start() or self.desired not in ("unknown", "run"))
        else:
            try:
                await self._start()
            except CannotStart as error:
                self._fail(error.failure)
                self._note(error.failure.output)
                await self._back_off(restart_delay_s(self._saved.failures))

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def _start_is_outdated(self) -> bool:
        return self.desired != "run"

    async def _back_off(self, delay_s: float) -> None:
        await wait_at_most(delay_s, self._until(self._start_is_outdated))

    def _read_variables(self) -> dict[str, str]:
        """The environment for a new run, whose secrets are from now on hidden in the log."""
        secrets = self._context.supplies.secrets.known(self.order.secrets)
        from_file = read_env_file(self.spec) | secrets
        self._output.mask = Mask(from_file.values())
        self._saved.secret_names = sorted(from_file)
        return self._environment(from_file)

    def _spawn(self, command: str | list[str], variables: Mapping[str, str]) -> None:
        saved = self._saved
        saved.output_from = self._output.end()
        try:  # A later agent looks for the process only if it finds a file. An old one will do.
            saved.save(self._path)
        except OSError as error:
            if not self._path.is_file():
                raise CannotStart(
                    f"cannot be recorded on disk ({error.strerror})",
                    f"Cannot write {self._path} ({error.strerror}); "
                    "make room there or fix its permissions.",
                ) from error
        self._variables = {**variables, MARKER: saved.tree.new_marker()}
        self._run = self._launch(command, self._variables, ".exit")
        self._has_processes = True
        saved.restarts += saved.marker is not None
        saved.process, saved.marker = self._run.process, self._variables[MARKER]
        self._log.info(f"{self.noun} started", pid=saved.process.pid)

    def _launch(self, command: str | list[str], variables: dict[str, str], suffix: str) -> Run:
        """Start a command in the app's `cwd`, as a member of this command's process tree."""
        words, cwd, log = arguments(command, variables), working_directory(self.spec), self._output
        try:
            link = self._path.with_suffix(suffix)
            with self._streams() as (streams, pump):
                run = self._context.launcher.start(
                    words, cwd=cwd, variables=variables, streams=streams, exit_link=link, pump=pump
                )
        except OSError as error:
            raise why_not_started(error, words[0], cwd, log.path) from error
        self._saved.tree.mark(run.process.pid)
        return run

    @contextmanager
    def _streams(self) -> Iterator[tuple[list[int], Pumping | None]]:
        with without_input(self._output.open_pipe()) as streams:
            yield streams, self._output.pumping(self._context.settings.log_file_size)

    def keep_logging(self) -> None:
        """Replace a keeper that was killed, before the pipe is full and the process blocks."""
        log = self._output
        with suppress(OSError):  # The agent may be out of descriptors, and soon tries again.
            if self._run and not log.is_direct and not log.is_pumped:
                self._context.launcher.pump(log.pumping(self._context.settings.log_file_size))

    async def _conclude(self, run: Run, ending: Failure) -> None:
        """Clean up after a run that has ended or must end, and apply the restart policy."""
        failed = ending.exit_code != 0 or self.restart == "always"
        if failed:
            log, cursor, exited = self._output, self._saved.output_from, not run.process.alive
            self._fail(await asyncio.to_thread(with_output, ending, log, cursor, exited=exited))
        await self._end_processes()
        self._note(f"The {self.noun} {ending.cause}.")
        if failed and self.restart != "never":
            await self._back_off(restart_delay_s(self._saved.failures))

    def _fail(self, failure: Failure) -> None:
        self._saved.failure = failure
        self._saved.failures += 1
        self._log.warning(f"{self.noun} failed", cause=failure.cause, failures=self._saved.failures)
        self._publish()

    async def _end_processes(self) -> None:
        await self._end_run()
        await asyncio.to_thread(self._output.scrub)
        self._run = self._saved.process = None
        self._has_processes = False
        self._publish()

    async def _stop(self) -> None:
        run = self._run
        if self._has_processes:
            await self._end_processes()
        if run:
            await run.ended()  # Otherwise the keeper's link could come after the record has gone.
            self._note(f"The {self.noun} was stopped.")
        self._remove_record()
        self._context.logs.close(self._output)
        self._log.info(f"{self.noun} stopped")

    def _remove_record(self) -> None:
        for suffix in (".json", ".exit", ".stop"):
            with suppress(OSError):  # The next agent would find no process, and try again.
                self._path.with_suffix(suffix).unlink()

    def _save(self) -> None:
        try:
            self._saved.save(self._path)
        except OSError as error:
            self._log.warning(f"{self.noun}'s record not saved", reason=error.strerror)

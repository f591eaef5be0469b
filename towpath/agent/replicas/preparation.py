"""Runs one `prepare` command until it succeeds. Like a replica, it outlives its agent."""

import asyncio
from contextlib import suppress
from pathlib import Path

import structlog
from pydantic import BaseModel, ConfigDict

from towpath.agent.replicas.command import arguments
from towpath.agent.replicas.context import NodeContext
from towpath.agent.replicas.environment import app_environment, read_env_file, working_directory
from towpath.agent.replicas.error_line import with_output
from towpath.agent.replicas.errors import CannotStart
from towpath.agent.replicas.health import restart_delay_s
from towpath.agent.replicas.mask import Mask
from towpath.agent.replicas.process_list import MARKER, variables_of
from towpath.agent.replicas.process_tree import ProcessTree
from towpath.agent.replicas.run import Run, exit_failure
from towpath.system.files import write_private
from towpath.system.process import ProcessId
from towpath.wire.assignment import PreparationOrder
from towpath.wire.report import Failure, PreparationReport

VERSION = 1
STOP_GRACE_S = 5

# Linux tells an exit code only to the parent, so a shell writes it down for a later agent.
_KEEP_EXIT_CODE = '"$@"; code=$?; echo $code > "$0"; exit $code'


class SavedPreparation(BaseModel):
    model_config = ConfigDict(defer_build=True)

    version: int
    order: PreparationOrder
    report: PreparationReport = PreparationReport()
    process: ProcessId | None = None
    output_from: str = ""
    """The cursor at which the last try's output begins."""
    secret_names: list[str] = []


class Preparation:
    def __init__(self, path: Path, saved: SavedPreparation, context: NodeContext) -> None:
        self._path, self._saved, self._context = path, saved, context
        self._exit_file = path.with_suffix(".exit")
        self._tree = ProcessTree.named_after(path)
        self._output = context.logs.open(saved.order.app, path.stem)
        self._log = structlog.get_logger(__name__).bind(app=saved.order.app, preparation=path.stem)
        self._run = Run(saved.process, {}) if saved.process else None
        self.ordered = asyncio.Event()
        """An adopted preparation starts no new try until the controller has confirmed it."""
        if saved.process:
            self._mask_secrets(saved.process)

    @property
    def app(self) -> str:
        return self._saved.order.app

    @property
    def report(self) -> PreparationReport:
        return self._saved.report

    @property
    def running(self) -> bool:
        return self._run is not None

    def _mask_secrets(self, process: ProcessId) -> None:
        started_with = variables_of(process.pid) if process.alive else {}
        secrets = [started_with.get(name, "") for name in self._saved.secret_names]
        with suppress(CannotStart):
            secrets += read_env_file(self._saved.order.run).values()
        self._output.mask = Mask(secrets)

    async def try_once(self) -> float:
        """Start the command, or await an adopted one. Return the delay before another try."""
        try:
            if self._run is None:
                await self._end_processes()  # An agent may have died before it saved a pid.
                self._run = self._start()
            ending = await self._ending(self._run)
        except CannotStart as error:
            self._output.note(error.failure.output)
            return self._fail(error.failure)
        if ending and ending.exit_code != 0:
            ending = with_output(ending, self._output, self._saved.output_from, exited=True)
        await self._end_processes()
        if ending is None:
            return 0  # The machine went down under it, which is no fault of the app's.
        self._output.note(f"The prepare command {ending.cause}.")
        if ending.exit_code != 0:
            return self._fail(ending)
        self._log.info("preparation done")
        self._set_report(PreparationReport(done=True))
        return 0

    def _start(self) -> Run:
        saved, spec = self._saved, self._saved.order.run
        # The `cwd` need not exist yet, as the command may download its contents. If it cannot be
        # created, `Run.start` reports that.
        with suppress(OSError):
            working_directory(spec).mkdir(parents=True, exist_ok=True)
        from_file = read_env_file(spec)
        self._output.mask = Mask(from_file.values())
        variables = app_environment(self.app, spec, self._context, from_file)
        variables[MARKER] = self._tree.new_marker()
        saved.secret_names, saved.output_from = sorted(from_file), self._output.end()
        with suppress(OSError):
            self._exit_file.unlink()
        self._save()
        command = ["/bin/sh", "-c", _KEEP_EXIT_CODE, str(self._exit_file)]
        # Without `set -e`, a failed download on any line but the last would count as a success.
        prepare = f"set -e; {spec.prepare}" if isinstance(spec.prepare, str) else spec.prepare
        command += arguments(prepare or "", variables)
        run = Run.start(command, spec, variables, self._output.path, self._tree)
        saved.process = run.process
        self._save()
        self._log.info("preparation started", pid=run.process and run.process.pid)
        return run

    async def _ending(self, run: Run) -> Failure | None:
        """How the command ended, with code 0 for success. None if that cannot be known."""
        ending = await run.ended()
        if run.child:
            return ending
        try:
            return exit_failure(int(self._exit_file.read_text()))
        except (OSError, ValueError):
            return None

    def _fail(self, failure: Failure) -> float:
        failures = self.report.failures + 1
        self._log.warning("preparation failed", cause=failure.cause, failures=failures)
        self._set_report(PreparationReport(failures=failures, failure=failure))
        return restart_delay_s(failures)

    def _set_report(self, report: PreparationReport) -> None:
        self._saved.report = report
        self._save()
        self._context.changed()

    async def _end_processes(self) -> None:
        # Once the command has exited, its pid may be reused, and no longer identifies its session.
        process = self._saved.process
        leader = process if process and process.alive else None
        await self._tree.end(self._context.lister, leader, STOP_GRACE_S)
        if self._run:
            self._run.reap()
            await asyncio.to_thread(self._output.scrub)
        self._run = self._saved.process = None

    async def discard(self) -> None:
        """Stop the command if it still runs, and remove everything but its log."""
        interrupted = self.running
        await self._end_processes()
        if interrupted:
            self._output.note("The prepare command was stopped, as it is no longer needed.")
        for path in (self._path, self._exit_file):
            with suppress(OSError):
                path.unlink()
        self._context.logs.close(self._output)

    def _save(self) -> None:
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_private(self._path, self._saved.model_dump_json().encode(), durable=False)
        except OSError as error:  # The next agent then stops the command and runs it again.
            self._log.warning("preparation not saved", reason=error.strerror)

"""Runs each `prepare` command in the node's assignment until it succeeds."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from towpath.agent.processes.context import NodeContext
from towpath.agent.processes.environment import app_environment, working_directory
from towpath.agent.processes.process_tree import ProcessTree
from towpath.agent.processes.record import Record
from towpath.agent.processes.run import Run
from towpath.agent.processes.supervised import Supervised
from towpath.agent.processes.supervisor import Supervisor
from towpath.spec.run import RunSpec
from towpath.system.errors import DaemonError
from towpath.wire.assignment import PreparationOrder
from towpath.wire.report import Failure, PreparationReport

STOP_GRACE_S = 5


class SavedPreparation(Record):
    order: PreparationOrder
    done: bool = False


class Preparation(Supervised[SavedPreparation]):
    restart, noun = "on failure", "prepare command"

    def __init__(
        self,
        path: Path,
        saved: SavedPreparation,
        context: NodeContext,
        siblings: Callable[[str], list["Preparation"]],
    ) -> None:
        super().__init__(path, saved, saved.order.app, context)
        self._siblings = siblings

    @property
    def spec(self) -> RunSpec:
        return self._saved.order.run

    @property
    def report(self) -> PreparationReport:
        saved = self._saved
        return PreparationReport(done=saved.done, failures=saved.failures, failure=saved.failure)

    def _environment(self, from_file: Mapping[str, str]) -> dict[str, str]:
        return app_environment(self.app, self.spec, self._context, from_file)

    def _may_start(self) -> bool:
        # Two revisions of one app often write to the same directory, so they take turns.
        busy = any(other._has_processes for other in self._siblings(self.app))
        return self.desired == "run" and not self._saved.done and not busy

    async def _start(self) -> None:
        with suppress(OSError):  # The `cwd` need not exist yet, as the command may fill it.
            working_directory(self.spec).mkdir(parents=True, exist_ok=True)
        prepare = self.spec.prepare or ""
        # Without `set -e`, a failed download on any line but the last would count as a success.
        command = f"set -e; {prepare}" if isinstance(prepare, str) else prepare
        self._spawn(command, self._read_variables())
        self._save()

    async def _conclude(self, run: Run, ending: Failure) -> None:
        await super()._conclude(run, ending)
        if ending.exit_code == 0:
            self._saved.done, self._saved.failures, self._saved.failure = True, 0, None
            self._publish()

    async def _end_run(self) -> None:
        await self._saved.tree.end(self._context.lister, self._saved.process, STOP_GRACE_S)

    def _publish(self) -> None:
        self._save()
        self._context.changed()
        for other in self._siblings(self.app):
            other._changed.set()


class Preparations(Supervisor[Preparation]):
    """A finished preparation leaves the assignment, because the controller records its success."""

    _orders: Mapping[str, PreparationOrder] = {}

    def assign(self, orders: Mapping[str, PreparationOrder]) -> None:
        if self._closing:
            return
        self._orders = orders
        for key in orders.keys() - self._members.keys():
            path = self._directory / f"{key}.json"
            saved = SavedPreparation(tree=ProcessTree.named_after(path), order=orders[key])
            self._supervise(key, Preparation(path, saved, self._context, self._of_app))
        for key, preparation in self._members.items():
            preparation.want("run" if key in orders else "stop")

    def reports(self) -> dict[str, PreparationReport]:
        return {key: each.report for key, each in self._members.items() if each.desired != "stop"}

    def _of_app(self, app: str) -> list[Preparation]:
        return [each for each in self._members.values() if each.app == app]

    async def _load(self, path: Path) -> Preparation | None:
        try:
            saved = SavedPreparation.load(path)
        except DaemonError:  # Unlike a replica, it can safely be stopped and run again.
            await ProcessTree.named_after(path).end(self._context.lister, None, STOP_GRACE_S)
            return None
        return Preparation(path, saved, self._context, self._of_app) if saved else None

    def _stopped(self, key: str, member: Preparation) -> None:
        if key in self._orders:  # It was wanted again while it stopped.
            self.assign(self._orders)

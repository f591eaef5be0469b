"""Unpacks each source in the node's assignment, and runs each `prepare` until it succeeds."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from towpath.agent.processes.command import stopping_at_errors
from towpath.agent.processes.context import NodeContext
from towpath.agent.processes.environment import app_environment, working_directory
from towpath.agent.processes.errors import CannotStart
from towpath.agent.processes.process_tree import ProcessTree
from towpath.agent.processes.record import Record
from towpath.agent.processes.run import Run
from towpath.agent.processes.supervised import Supervised
from towpath.agent.processes.supervisor import Supervisor
from towpath.system.errors import DaemonError
from towpath.system.tasks import first_of
from towpath.wire.assignment import Order
from towpath.wire.report import Failure, PreparationReport

STOP_GRACE_S = 5


class SavedPreparation(Record):
    order: Order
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
    def order(self) -> Order:
        return self._saved.order

    @property
    def place(self) -> str:
        """Preparations that may write to the same directory have the same place."""
        return self.order.copy_id or self.app

    @property
    def report(self) -> PreparationReport:
        saved = self._saved
        return PreparationReport(done=saved.done, failures=saved.failures, failure=saved.failure)

    def _environment(self, from_file: Mapping[str, str]) -> dict[str, str]:
        return app_environment(self.app, self.spec, self._context, from_file)

    def _may_start(self) -> bool:
        busy = any(other._has_processes for other in self._siblings(self.place))
        return self.desired == "run" and not self._saved.done and not busy

    async def _start(self) -> None:
        await first_of(self._until(self._start_is_outdated), self._fetch())
        if not self._may_start():
            return
        if self.spec.prepare is None or self.order.copy_id in self._context.supplies.copies.ready:
            self._finish()
            return
        with suppress(OSError):  # The `cwd` need not exist yet, as the command may fill it.
            working_directory(self.spec).mkdir(parents=True, exist_ok=True)
        self._spawn(stopping_at_errors(self.spec.prepare), self._read_variables())
        self._save()

    async def _fetch(self) -> None:
        order, supplies = self.order, self._context.supplies
        if order.copy_id and order.run.source:
            await supplies.copies.unpack(order.copy_id, order.run.source)
        await supplies.secrets.fetch(order.secrets)

    def _finish(self) -> None:
        order, copies = self.order, self._context.supplies.copies
        if order.copy_id and order.run.source and order.copy_id not in copies.ready:
            copies.seal(order.copy_id, order.run.source)
        self._saved.done, self._saved.failures, self._saved.failure = True, 0, None
        self._publish()

    async def _conclude(self, run: Run, ending: Failure) -> None:
        await super()._conclude(run, ending)
        if ending.exit_code == 0:
            try:
                self._finish()
            except CannotStart as error:
                self._fail(error.failure)

    async def _end_run(self) -> None:
        await self._saved.tree.end(self._context.lister, self._saved.process, STOP_GRACE_S)

    def _publish(self) -> None:
        self._save()
        self._context.changed()
        for other in self._siblings(self.place):
            other._changed.set()


class Preparations(Supervisor[Preparation]):
    """A finished preparation leaves the assignment, because the controller records its success."""

    _orders: Mapping[str, Order] = {}

    def assign(self, orders: Mapping[str, Order]) -> None:
        if self._closing:
            return
        self._orders = orders
        for key in orders.keys() - self._members.keys():
            path = self._directory / f"{key}.json"
            saved = SavedPreparation(tree=ProcessTree.named_after(path), order=orders[key])
            self._supervise(key, Preparation(path, saved, self._context, self._at))
        for key, preparation in self._members.items():
            preparation.want("run" if key in orders else "stop")

    def reports(self) -> dict[str, PreparationReport]:
        return {key: each.report for key, each in self._members.items() if each.desired != "stop"}

    def _at(self, place: str) -> list[Preparation]:
        return [each for each in self._members.values() if each.place == place]

    async def _load(self, path: Path) -> Preparation | None:
        try:
            saved = SavedPreparation.load(path)
        except DaemonError:  # Unlike a replica, it can safely be stopped and run again.
            await ProcessTree.named_after(path).end(self._context.lister, None, STOP_GRACE_S)
            return None
        return Preparation(path, saved, self._context, self._at) if saved else None

    def _stopped(self, key: str, member: Preparation) -> None:
        if key in self._orders:  # It was wanted again while it stopped.
            self.assign(self._orders)

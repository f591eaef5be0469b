"""The loop around the decisions, for one term: take commands, decide, store, publish."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import structlog

from towpath.controller import step
from towpath.controller.metrics import Metrics
from towpath.controller.refusals import Refusal, TryAgain
from towpath.controller.shared_state import NOT_LEADING, SharedState
from towpath.controller.state.cluster_state import MAX_STEP_GAP_S, ClusterState
from towpath.controller.state.records import ClusterRecord, EventRecord, NodeRecord, Record
from towpath.controller.store import LeadershipLost, Store, WriteRefused, Writes
from towpath.longpoll.publisher import Publisher
from towpath.system.tasks import wait_at_most
from towpath.wire.targets import TARGET_GROUPS

log = structlog.get_logger(__name__)
T = TypeVar("T")

RETRY_S = 1.0


@dataclass
class _Command:
    run: Callable[[ClusterState], Any]
    small: bool
    done: asyncio.Future[Any]
    result: Any = None
    refusal: Refusal | None = None

    def answer(self) -> None:
        if self.done.done():
            return
        if self.refusal:
            self.done.set_exception(self.refusal)
        else:
            self.done.set_result(self.result)


class Leader:
    """Records change only inside a step. `SharedState` has the rules for touching `state`."""

    def __init__(self, store: Store, state: ClusterState, metrics: Metrics) -> None:
        self.state, self.metrics = state, metrics
        self.feeds = Publisher(state.cluster.id, state.cluster.term)
        self.trouble: str | None = None
        """Why the last step could not be stored."""
        self.routes_known = not state.cluster.restored
        self.on_node: Callable[[str], None] = lambda name: None
        """Called when a node's proxy should be checked at once."""
        self.on_cluster: Callable[[ClusterRecord], None] = lambda cluster: None
        self.lost_nodes = {name for name, node in state.nodes.items() if node.lost}
        """The lost nodes as stored. `state` may have a change that the store will refuse."""
        self._store = store
        self._commands: list[_Command] = []
        self._wake = asyncio.Event()
        self._wake_at = self._retry_at = 0.0
        self._shared = shared = SharedState(state, self._wake_if_due_sooner)
        self.read, self.read_all, self.observe = shared.read, shared.read_all, shared.observe

    @property
    def leading(self) -> bool:
        return not self._shared.ended and self._store.leading

    async def begin(self) -> None:
        """Publish all that is stored. Nothing may be served before this returns."""

        def publish_all() -> None:
            step.review_all(self.state)
            step.publish(self.state, self.feeds, everything=True)

        await self._shared.in_thread(publish_all)

    async def run(self) -> None:
        with suppress(TryAgain):  # The term has ended.
            while True:
                await self._until_due()
                async with self._shared.exclusive():
                    await self._step()

    def end(self) -> None:
        self._shared.ended = True
        self._wake.set()
        self.feeds.close()
        self._refuse(self._commands, NOT_LEADING)

    async def command(self, run: Callable[[ClusterState], T], *, small: bool = False) -> T:
        """Returns once the change is stored and published.

        A `small` command concerns only a few apps, so it is not worth a snapshot for readers.
        """
        if self._shared.ended:
            raise TryAgain(NOT_LEADING)
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._commands.append(_Command(run, small, done))
        self._wake.set()
        return await done

    async def replace_all(self, replacement: Callable[[ClusterState], list[Record]]) -> None:
        """Store other records in place of these, and end the term."""
        # Shielded, as a commit must not be cut short by a client that hangs up.
        await asyncio.shield(self._replace_all(replacement))

    async def _replace_all(self, replacement: Callable[[ClusterState], list[Record]]) -> None:
        def all_writes() -> Writes:
            writes: dict[str, str | None] = {record.path: None for record in self.state.records()}
            try:
                return writes | {record.path: record.text() for record in replacement(self.state)}
            finally:
                self.state.undo()

        async with self._shared.exclusive():
            self._shared.let_readers_pass()
            writes = await self._shared.in_thread(all_writes)
            try:
                if self._shared.ended:  # The store may already serve a later term.
                    raise TryAgain(NOT_LEADING)
                await self._store.commit(writes)
            except WriteRefused as error:
                raise TryAgain(str(error)) from error
            except LeadershipLost as error:
                self.end()
                raise TryAgain(str(error)) from error
            self.end()

    def _wake_if_due_sooner(self) -> None:
        if self.state.agenda.next_at < self._wake_at:
            self._wake.set()

    async def _until_due(self) -> None:
        while True:
            self._shared.tick()
            due = max(self.state.agenda.next_at, self._retry_at)
            if self._commands or self._shared.ended or due <= self.state.now:
                # Yield, so that other tasks run even while work is always due.
                await asyncio.sleep(0)
                return
            self._wake_at = min(due, self.state.now + MAX_STEP_GAP_S)
            self._wake.clear()
            await wait_at_most(self._wake_at - self.state.now + 0.001, self._wake.wait())

    async def _step(self) -> None:
        commands, self._commands = self._commands, []
        try:
            await self._carry_through(commands)
        except (LeadershipLost, asyncio.CancelledError) as error:
            cause = str(error) or "This controller stopped leading."
            self._refuse(commands, f"{cause} The change may have been stored; check, then retry.")
            self.end()
            raise

    async def _carry_through(self, commands: list[_Command]) -> None:
        if not all(command.small for command in commands) or step.may_be_large(self.state):
            self._shared.let_readers_pass()
        try:
            if writes := await self._shared.in_thread(partial(self._decide, commands)):
                await self._store.commit(writes)
                self.trouble = None
            if not self._store.leading:
                raise LeadershipLost("This controller's lease has ended.")
        except LeadershipLost:
            raise
        except WriteRefused as error:
            await self._abandon(commands, str(error))
        except Exception:
            log.exception("a step failed")
            await self._abandon(commands, "The controller met a fault of its own; see its log.")
        else:
            await self._publish()
            for command in commands:
                command.answer()

    def _decide(self, commands: list[_Command]) -> Writes:
        state, began = self.state, time.perf_counter()
        for command in commands:
            keep = len(state.journal)
            try:
                command.result = command.run(state)
            except Refusal as refusal:
                state.undo(keep)
                command.refusal = refusal
        for (kind, name), fault in step.decide(state):
            log.error("a decision failed", kind=kind, name=name, exc_info=fault)
        self.metrics.reconcile.observe(time.perf_counter() - began)
        return state.writes()

    async def _abandon(self, commands: list[_Command], cause: str) -> None:
        if cause != self.trouble:
            log.error("nothing can be stored", cause=cause)
        await self._shared.in_thread(partial(step.abandon, self.state, self.feeds))
        self.metrics.store_failures.inc()
        self.trouble, self._retry_at = cause, time.monotonic() + RETRY_S
        self._refuse(commands, cause)

    @staticmethod
    def _refuse(commands: list[_Command], cause: str) -> None:
        for command in commands:
            command.refusal = command.refusal or TryAgain(cause)
            command.answer()

    async def _publish(self) -> None:
        cluster = self.state.cluster
        for name in await self._shared.in_thread(self._publish_stored):
            self.on_node(name)
        self.on_cluster(cluster)
        self._retry_at, self.routes_known = 0, not cluster.restored

    def _publish_stored(self) -> list[str]:
        """Returns the nodes whose records have changed."""
        state = self.state
        edited = (new or old for old, new in state.journal)
        nodes = sorted({record.key for record in edited if type(record) is NodeRecord})
        for name in nodes:  # This comes first, since a lost node must not be sent the new routes.
            lost = name in state.nodes and state.nodes[name].lost
            (self.lost_nodes.add if lost else self.lost_nodes.discard)(name)
        edits = step.publish(state, self.feeds)
        self.metrics.published(self.feeds.position(TARGET_GROUPS), state.measurements)
        state.measurements.clear()
        for _, new in edits:
            if type(new) is EventRecord:
                fields = new.model_dump(include={"app", "node", "replica"}, exclude_none=True)
                log.info(new.action, reason=new.reason, **fields)
        return nodes

"""The loop around the decisions, for one term: take commands, decide, store, publish."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import structlog

from towpath.controller.loop import backlog, intake, step
from towpath.controller.loop.editor import MAX_STEP_GAP_S, Editor
from towpath.controller.loop.metrics import Metrics
from towpath.controller.loop.shared_state import NOT_LEADING, SharedState
from towpath.controller.nodes import membership, protocol, reports
from towpath.controller.publish.status import drain_is_over
from towpath.controller.serving import keys, usage
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Effects, Outcome
from towpath.controller.state.records import ClusterRecord, EventRecord, NodeRecord, Record
from towpath.controller.state.refusals import Refusal, TryAgain
from towpath.controller.store import LeadershipLost, Store, WriteRefused, Writes
from towpath.longpoll.publisher import Publisher
from towpath.system.tasks import wait_at_most
from towpath.wire.report import Receipt, Report
from towpath.wire.status import ProxyState
from towpath.wire.targets import TARGET_GROUPS

log = structlog.get_logger(__name__)
T = TypeVar("T")

RETRY_S = 1.0


@dataclass
class _Command:
    decisions: tuple[Callable[[ClusterState], Outcome[Any]], ...]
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

    def __init__(self, store: Store, editor: Editor, metrics: Metrics) -> None:
        self._editor, self.metrics = editor, metrics
        self.state = state = editor.state
        self.intake = intake.Intake(state)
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
        self._shared = shared = SharedState(editor, self._wake_if_due_sooner)
        self.read, self.read_all, self.observe = shared.read, shared.read_all, shared.observe

    @property
    def leading(self) -> bool:
        return not self._shared.ended and self._store.leading

    async def begin(self) -> None:
        """Publish all that is stored. Nothing may be served before this returns."""

        def publish_all() -> None:
            self._editor.wakeups.everything()
            step.publish(self._editor, self.feeds, everything=True)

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

    async def command(
        self, first: Callable[[ClusterState], Outcome[T]], *then: Callable[[ClusterState], Effects]
    ) -> T:
        """Run these decisions in one step. Returns the first's result once all is published."""
        if self._shared.ended:
            raise TryAgain(NOT_LEADING)
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._commands.append(_Command((first, *then), done))
        self._wake.set()
        return await done

    async def receive(self, name: str, report: Report) -> Receipt:
        """Answer an agent's report."""
        protocol.check_agent(self.state, name, report.facts)
        state, take = self.state, partial(self._take_report, name, report)
        if reports.needs_admission(state, name, report):
            # In one step, so that a returning node gets no replica before its own are known.
            await self.command(lambda state: membership.admit(state, name, report.facts), take)
        else:
            self.observe(take)
        if report.gateway:
            self.observe(lambda state: self.intake.take_usage(state, name, report))
        if (node := state.nodes.get(name)) and node.proxy is ProxyState.STARTING:
            self.on_node(name)
        if report.gateway and any(counter.ended for counter in report.gateway.counters.values()):
            await self.command(usage.store_reported)  # The answer lets the node delete them.
        if (revoked := report.revoked_keys) is not None:
            await self.command(lambda state: keys.revoke_again(state, revoked))
        return Receipt(
            cluster=state.cluster.id,
            term=state.cluster.term,
            limit_use=self.intake.limits.elsewhere(report.facts.agent_id, state.wall),
            may_stop=report.stopping and await self.read(partial(drain_is_over, name=name)),
        )

    def _take_report(self, name: str, report: Report, state: ClusterState) -> Effects:
        cursors = report.applied, report.saved
        positions = (self.feeds.position_of(TARGET_GROUPS, cursor) for cursor in cursors)
        applied, saved = (-1 if position is None else position for position in positions)
        if applied > reports.REPORTS.of(state, name).applied >= 0:
            self.metrics.applied(applied)
        return self.intake.take(state, name, report, applied, saved)

    async def replace_all(self, replacement: Callable[[ClusterState], list[Record]]) -> None:
        """Store other records in place of these, and end the term."""
        # Shielded, as a commit must not be cut short by a client that hangs up.
        await asyncio.shield(self._replace_all(replacement))

    async def _replace_all(self, replacement: Callable[[ClusterState], list[Record]]) -> None:
        def all_writes() -> Writes:
            writes: dict[str, str | None] = {record.path: None for record in self.state.records()}
            return writes | {record.path: record.text() for record in replacement(self.state)}

        async with self._shared.exclusive():
            with self._shared.unstored_changes():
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
        if self._editor.agenda.next_at < self._wake_at:
            self._wake.set()

    async def _until_due(self) -> None:
        while True:
            self._shared.tick()
            due = max(self._editor.agenda.next_at, self._retry_at)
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
        try:
            with self._shared.unstored_changes():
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
        editor, began = self._editor, time.perf_counter()
        for command in commands:
            try:
                results = [
                    backlog.run_command(editor, decide(self.state)) for decide in command.decisions
                ]
                command.result = results[0]
            except Refusal as refusal:
                command.refusal = refusal
        for (kind, name), fault in step.decide(editor):
            log.error("a decision failed", kind=kind, name=name, exc_info=fault)
        self.metrics.reconcile.observe(time.perf_counter() - began)
        return editor.writes()

    async def _abandon(self, commands: list[_Command], cause: str) -> None:
        if cause != self.trouble:
            log.error("nothing can be stored", cause=cause)
        await self._shared.in_thread(partial(step.abandon, self._editor, self.feeds))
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
        state, journal = self.state, self._editor.journal
        edited = (entry.new or entry.old for entry in journal)
        nodes = sorted({record.key for record in edited if type(record) is NodeRecord})
        for name in nodes:  # This comes first, since a lost node must not be sent the new routes.
            lost = name in state.nodes and state.nodes[name].lost
            (self.lost_nodes.add if lost else self.lost_nodes.discard)(name)
        step.publish(self._editor, self.feeds)
        self.metrics.published(self.feeds.position(TARGET_GROUPS), journal, state.now)
        for entry in journal:
            if type(event := entry.new) is EventRecord:
                fields = event.model_dump(include={"app", "node", "replica"}, exclude_none=True)
                log.info(event.action, reason=event.reason, **fields)
        return nodes

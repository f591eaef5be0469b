"""The loop around the decisions, for one term: take commands, decide, store, publish."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import structlog

from towpath.controller import step
from towpath.controller.endpoint import keys, usage
from towpath.controller.metrics import Metrics
from towpath.controller.nodes import membership, reports
from towpath.controller.publish.status import drain_is_over
from towpath.controller.refusals import Refusal, TryAgain
from towpath.controller.state.cluster_state import MAX_STEP_GAP_S, ClusterState
from towpath.controller.state.records import ClusterRecord, EventRecord, NodeRecord, Record
from towpath.controller.store import LeadershipLost, Store, WriteRefused
from towpath.longpoll.publisher import Publisher
from towpath.wire.report import Receipt, Report
from towpath.wire.status import ProxyState
from towpath.wire.targets import TARGET_GROUPS

log = structlog.get_logger(__name__)
T = TypeVar("T")

RETRY_S = 1.0
NOT_LEADING = "This controller has just stopped leading; try again."


@dataclass
class _Command:
    run: Callable[[ClusterState], Any]
    done: asyncio.Future[Any]


class Leader:
    """Records change only inside a step, under the lock. Reports are taken in at any time."""

    def __init__(self, store: Store, state: ClusterState, metrics: Metrics) -> None:
        self.state = state
        self.feeds = Publisher(state.cluster.id, state.cluster.term)
        self.trouble: str | None = None
        """Why the last step could not be stored."""
        self.routes_known = not state.cluster.restored
        self.on_node: Callable[[str], None] = lambda name: None
        """Called when a node's proxy should be checked at once."""
        self.on_cluster: Callable[[ClusterRecord], None] = lambda cluster: None
        self.lost_nodes = {name for name, node in state.nodes.items() if node.lost}
        """The lost nodes as stored. `state` may have a change that the store will refuse."""
        self._store, self._metrics = store, metrics
        self._commands: list[_Command] = []
        self._lock, self._wake = asyncio.Lock(), asyncio.Event()
        self._wake_at = self._retry_at = 0.0
        self._ended = False
        step.review_all(state)
        step.publish(state, self.feeds, everything=True)

    @property
    def leading(self) -> bool:
        return not self._ended and self._store.leading

    async def run(self) -> None:
        while not self._ended:
            await self._until_due()
            async with self._lock:
                if not self._ended:
                    await self._step()

    def end(self) -> None:
        self._ended = True
        self._wake.set()
        self.feeds.close()
        self._refuse(self._commands, NOT_LEADING)

    async def command(self, run: Callable[[ClusterState], T]) -> T:
        """Returns once the change is stored and published."""
        if self._ended:
            raise TryAgain(NOT_LEADING)
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._commands.append(_Command(run, done))
        self._wake.set()
        return await done

    async def read(self, view: Callable[[ClusterState], T]) -> T:
        """Run `view` on the stored state. Its edits are undone, so this also serves dry runs."""
        async with self._lock:
            if self._ended:
                raise TryAgain(NOT_LEADING)
            self._tick()
            try:
                return view(self.state)
            finally:
                self.state.undo()

    def observe(self, change: Callable[[ClusterState], None]) -> None:
        """Apply an observation that changes no stored record."""
        self._tick()
        change(self.state)
        if self.state.agenda.next_at < self._wake_at:
            self._wake.set()

    async def replace_all(self, replacement: Callable[[ClusterState], list[Record]]) -> None:
        """Store other records in place of these, and end the term."""
        async with self._lock:
            if self._ended:
                raise TryAgain(NOT_LEADING)
            writes: dict[str, str | None] = {record.path: None for record in self.state.records()}
            try:
                writes |= {record.path: record.text() for record in replacement(self.state)}
            finally:
                self.state.undo()
            try:
                await self._store.commit(writes)
            except WriteRefused as error:
                raise TryAgain(str(error)) from error
            except LeadershipLost as error:
                self.end()
                raise TryAgain(str(error)) from error
            self.end()

    async def report(self, name: str, report: Report) -> Receipt:
        state = self.state
        if reports.needs_admission(state, name, report):
            await self.command(lambda state: self._admit(state, name, report))
        else:
            self.observe(lambda state: self._take(name, report))
        if (node := state.nodes.get(name)) and node.proxy is ProxyState.STARTING:
            self.on_node(name)
        if membership.agents_drain_changes(state, name):
            await self.command(lambda state: membership.change_agents_drain(state, name))
        await self._take_endpoint_news(name, report)
        limit_use = state.gateways.limits.elsewhere(name, state.wall)
        return Receipt(
            cluster=state.cluster.id,
            term=state.cluster.term,
            limit_use=limit_use,
            may_stop=report.stopping and drain_is_over(state, name),
        )

    async def _take_endpoint_news(self, name: str, report: Report) -> None:
        if gateway := report.gateway:
            self.observe(lambda state: usage.take_report(state, name, gateway))
            if any(counter.ended for counter in gateway.counters.values()):
                # The node deletes its copy when it gets our reply.
                await self.command(usage.store_reported)
        if (revoked := report.revoked_keys) is not None:
            await self.command(lambda state: keys.revoke_again(state, revoked))

    def _admit(self, state: ClusterState, name: str, report: Report) -> None:
        # Use one step, so nothing is placed on a returning node until its replicas are known.
        membership.admit(state, name, report.facts)
        self._take(name, report)

    def _take(self, name: str, report: Report) -> None:
        applied, saved = self._position(report.applied), self._position(report.saved)
        if applied > self.state.node_views[name].applied >= 0:
            self._metrics.applied(applied)
        reports.take_report(self.state, name, report, applied, saved)

    def _position(self, cursor: str | None) -> int:
        """A cursor's position, or -1 if this leader did not give it out."""
        position = self.feeds.position_of(TARGET_GROUPS, cursor)
        return -1 if position is None else position

    def _tick(self) -> None:
        self.state.advance(time.monotonic(), time.time())

    async def _until_due(self) -> None:
        while True:
            self._tick()
            due = max(self.state.agenda.next_at, self._retry_at)
            if self._commands or self._ended or due <= self.state.now:
                # Yield, so that other tasks run even while work is always due.
                await asyncio.sleep(0)
                return
            self._wake_at = min(due, self.state.now + MAX_STEP_GAP_S)
            self._wake.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._wake_at - self.state.now + 0.001):
                    await self._wake.wait()

    async def _step(self) -> None:
        state, commands, self._commands = self.state, self._commands, []
        self._tick()
        began = time.perf_counter()
        try:
            results = [(command, self._carry_out(command)) for command in commands]
            for (kind, name), fault in step.decide(state):
                log.error("a decision failed", kind=kind, name=name, exc_info=fault)
            self._metrics.reconcile.observe(time.perf_counter() - began)
            if writes := state.writes():
                await self._store.commit(writes)
                self.trouble = None
            if not self._store.leading:
                raise LeadershipLost("This controller's lease has ended.")
        except WriteRefused as error:
            self._abandon(commands, str(error))
        except (LeadershipLost, asyncio.CancelledError) as error:
            cause = str(error) or "This controller stopped leading."
            self._refuse(commands, f"{cause} The change may have been stored; check, then retry.")
            self.end()
            raise
        except Exception:
            log.exception("a step failed")
            self._abandon(commands, "The controller met a fault of its own; see its log.")
        else:
            self._publish()
            for command, result in results:
                if not command.done.done():
                    command.done.set_result(result)

    def _carry_out(self, command: _Command) -> Any:
        keep = len(self.state.journal)
        try:
            return command.run(self.state)
        except Refusal as refusal:
            self.state.undo(keep)
            if not command.done.done():
                command.done.set_exception(refusal)
            return None

    def _abandon(self, commands: list[_Command], cause: str) -> None:
        if cause != self.trouble:
            log.error("nothing can be stored", cause=cause)
        step.abandon(self.state, self.feeds)
        self._metrics.store_failures.inc()
        self.trouble, self._retry_at = cause, time.monotonic() + RETRY_S
        self._refuse(commands, cause)

    @staticmethod
    def _refuse(commands: list[_Command], cause: str) -> None:
        for command in commands:
            if not command.done.done():
                command.done.set_exception(TryAgain(cause))

    def _publish(self) -> None:
        edits = step.publish(self.state, self.feeds)
        self._retry_at, self.routes_known = 0, not self.state.cluster.restored
        self._metrics.published(self.feeds.position(TARGET_GROUPS), self.state.measurements)
        self.state.measurements.clear()
        for old, new in edits:
            match new or old:
                case NodeRecord(name=name, lost=lost):
                    (self.lost_nodes.add if new and lost else self.lost_nodes.discard)(name)
                    self.on_node(name)
                case ClusterRecord() as cluster:
                    self.on_cluster(cluster)
                case EventRecord() as event if new:
                    fields = event.model_dump(include={"app", "node", "replica"}, exclude_none=True)
                    log.info(event.action, reason=event.reason, **fields)

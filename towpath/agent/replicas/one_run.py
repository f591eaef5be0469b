"""A replica that is a run: it is started at most once, and its outcome is kept until collected."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from towpath.agent.logs.replica_log import Pumping
from towpath.agent.processes.command import stopping_at_errors
from towpath.agent.processes.context import NodeContext
from towpath.agent.processes.errors import CannotStart
from towpath.agent.processes.run import Run
from towpath.agent.processes.supervised import Supervised
from towpath.agent.replicas.attachment import Attachment
from towpath.agent.replicas.replica import Replica
from towpath.agent.replicas.saved import SavedReplica
from towpath.spec.units import format_duration
from towpath.system.tasks import first_of
from towpath.wire.report import Failure

_NO_CLIENT = Failure(cause="lost its client")


class OneRun(Replica):
    restart = "never"
    noun = "run"

    def __init__(self, path: Path, saved: SavedReplica, context: NodeContext) -> None:
        super().__init__(path, saved, context)
        assert saved.order.once is not None
        self._once = once = saved.order.once
        self.attachment = (
            None if once.streams == "log" else Attachment(terminal=once.streams == "terminal")
        )
        self.is_collected = False
        """The controller will never again ask for this run, so its record may go."""

    async def adopt(self) -> None:
        await Supervised.adopt(self)
        saved = self._saved
        if saved.started_at and saved.outcome is None:
            saved.unknowable = self._run is None
            if self._run and self.attachment:  # Its streams ended with the last agent.
                self._end(Failure(cause="was ended by a restart of its agent"))
        if saved.outcome:
            self._run = None
        self._publish()

    def _note(self, sentence: str) -> None:
        if not self.attachment:  # A log with only this line would displace one that has output.
            super()._note(sentence)

    def _may_start(self) -> bool:
        saved = self._saved
        return self.desired == "run" and not (saved.started_at or saved.outcome or saved.unknowable)

    async def _start(self) -> None:
        saved = self._saved
        saved.order = self._order
        if not (self._order.once and self._order.once.may_start):
            saved.unknowable = True
            return self._publish()
        if self.attachment:
            await first_of(self.attachment.has_client.wait(), self.attachment.lost())
            if not self.attachment.has_client.is_set():
                return self._end(_NO_CLIENT)
        if not (await self._wait_for_supplies() and await self._wait_for_gpus()):
            return None
        variables = self._read_variables()
        saved.phase, saved.started_at, saved.started_s = "healthy", time.time(), time.monotonic()
        try:
            saved.save(self._path)
        except OSError as error:
            detail = f"Cannot write {self._path} ({error.strerror}); make room there."
            raise CannotStart(f"cannot be recorded on disk ({error.strerror})", detail) from error
        self._spawn(stopping_at_errors(self._once.command or self.spec.command or ""), variables)
        self._gpus.end_turn()
        return self._publish()

    @contextmanager
    def _streams(self) -> Iterator[tuple[list[int], Pumping | None]]:
        if self.attachment and not self._has_processes:
            with self.attachment.streams() as streams:
                yield streams, None
        else:
            with super()._streams() as logged:
                yield logged

    async def _attend(self) -> Failure | None:
        return await first_of(self._until(lambda: self.desired == "stop"), self._reason_to_end())

    async def _reason_to_end(self) -> Failure:
        if self.attachment:
            await self.attachment.lost()
            return _NO_CLIENT
        if (limit_s := self._once.timeout_s) is None:
            return await asyncio.Future[Failure]()
        await asyncio.sleep(self._saved.started_s + limit_s - time.monotonic())
        return Failure(cause=f"ran for its job_timeout, {format_duration(limit_s)}", timed_out=True)

    async def _conclude(self, run: Run, ending: Failure) -> None:
        await super()._conclude(run, ending)
        if attachment := self.attachment:
            attachment.command_ended = True
            await first_of(attachment.all_read.wait(), attachment.lost())
        self._end(self._saved.failure or ending)

    def _fail(self, failure: Failure) -> None:
        """The outcome of a run that has begun is told only when its processes have ended."""
        self._saved.failure = failure
        if not self._has_processes:
            self._end(failure)

    def _end(self, outcome: Failure) -> None:
        self._saved.outcome = self._saved.outcome or outcome
        if self.attachment:
            self.attachment.close()
        self._publish()

    def _remove_record(self) -> None:
        self._end(Failure(cause="was stopped with its node"))
        if self.is_collected:
            super()._remove_record()

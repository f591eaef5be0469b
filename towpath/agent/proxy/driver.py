"""The loop that keeps the proxy in step with the routes, and knows what it really has."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import structlog

from towpath.agent.link.view import View
from towpath.agent.proxy import sample_interval
from towpath.agent.proxy.frozen import killing_if_frozen
from towpath.agent.proxy.traffic import Traffic
from towpath.agent.wakeup import Trouble, Wakeup
from towpath.wire.proxy import Proxy, ProxyError, ProxyOptions, Sample
from towpath.wire.report import ProxyReport

log = structlog.get_logger()

MAINTAIN_S = 1.0
IDLE_AFTER_S = 0.5
FIRST_RETRY_S, LONGEST_RETRY_S = 0.02, 2.0
FAILED_SAMPLES_TO_DOUBT = 2

Job = Callable[[], Awaitable[None]]


class Driver:
    def __init__(
        self,
        proxy: Proxy,
        view: View,
        traffic: Traffic,
        *,
        answers: Callable[[], Awaitable[bool]],
        on_news: Callable[[], None],
    ) -> None:
        self.proxy = proxy
        self.wakeup = Wakeup()
        self.started = asyncio.Event()
        self.applied: str | None = None
        self.report = ProxyReport(pid=proxy.pid, idle=proxy.pid is None)
        """Always true of `applied`: the two change together."""
        self.trouble = Trouble("proxy failed", "proxy works again")
        self._view, self._traffic = view, traffic
        self._answers, self._on_news = answers, on_news
        self._lock = asyncio.Lock()
        self._halted = False
        self._restarts = view.assignment.proxy_restarts if view.assignment else None
        self._to_cut: set[str] = set()
        # What the proxy has, and what it has yet to be given.
        self._options: ProxyOptions | None = None
        self._cursor: str | None = None
        self._changed: set[str] | None = None
        self._sample = Sample()
        self._sample_outdated = True
        self._failed_samples = 0
        self._failed_job: Job | None = None
        self._retry_s = FIRST_RETRY_S
        self._sync_at = self._sample_at = self._maintain_at = 0.0
        self._sampled_at = self._told_at = 0.0
        self._let_go_at = self._active_at = time.monotonic()

    @property
    def wanted(self) -> bool:
        assignment = self._view.assignment
        return not self._halted and (assignment is None or assignment.proxy != "off")

    def look(self) -> None:
        """The proxy has exited, or holds a request."""
        self._sample_at = min(self._sample_at, self._sampled_at + 2 * sample_interval.QUICKEST_S)
        self.wakeup.set()

    def cut(self, ip: str) -> None:
        self._to_cut.add(ip)
        self.wakeup.set()

    async def halt(self) -> None:
        """Stop the proxy, whatever the orders are."""
        self._halted = True
        async with self.turn():
            await self._stop()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[Proxy]:
        """Sole use of the proxy. A turn that drags on is checked for a frozen process."""
        async with self._lock:
            with killing_if_frozen(self.proxy):
                yield self.proxy

    async def run(self) -> None:
        self.started.set()
        while True:
            async with self.turn():
                try:
                    await self._step()
                except ProxyError as error:
                    self._fail(str(error))
                except Exception as error:
                    log.exception("unexpected fault in driving the proxy")
                    self._fail(f"Unexpected {type(error).__name__}; see the agent's log.")
                self._publish()
            await self.wakeup.rest(self._rest_s())

    def _rest_s(self) -> float | None:
        due = [self._sync_at] if self._sync_at else []
        if self._options and self.proxy.pid is not None:
            due += [self._sample_at, self._maintain_at]
        return max(0.001, min(due) - time.monotonic()) if due else None

    def _fail(self, sentence: str) -> None:
        self.trouble.note(sentence)
        # After a fault in anything but a sync or a stop, a sync may be the cure.
        held_back = self._failed_job in (self._obey, self._stop)
        self._sync_at = time.monotonic() + (self._retry_s if held_back else 0)
        self._retry_s = min(2 * self._retry_s, LONGEST_RETRY_S)

    async def _step(self) -> None:
        if not self.wanted:
            await self._do(self._stop)
            return
        if time.monotonic() >= self._sync_at:
            self._sync_at = 0
            await self._do(self._obey)
        if self._options is None or self.proxy.pid is None:
            return
        await self._do(self._cut)
        if time.monotonic() >= self._sample_at:
            await self._do(self._measure)
        change_waits = self._view.routing.stale and not self._sync_at
        if time.monotonic() >= self._maintain_at and not change_waits:
            self._publish()
            self._maintain_at = time.monotonic() + MAINTAIN_S
            await self._do(self.proxy.maintain)

    async def _do(self, job: Job) -> None:
        """A fault is over when the job that had it succeeds, not when any other does."""
        try:
            await job()
        except Exception:
            self._failed_job = job
            raise
        if job == self._failed_job:
            self._recover()

    def _recover(self) -> None:
        self._failed_job, self._retry_s = None, FIRST_RETRY_S
        self.trouble.clear()

    async def _cut(self) -> None:
        while self._to_cut:
            await self.proxy.cut(self._to_cut.pop())

    async def sync(self) -> None:
        """Give the proxy what has changed. The caller has the turn."""
        if self.wanted:
            await self._sync()
        if not self.wanted or self._options is None:
            raise ProxyError("This node has no proxy that takes changes now.")

    async def _sync(self) -> None:
        cursor, options = self._view.cursor, self._wanted_options()
        self._refresh()
        running = self.proxy.pid is not None
        if running and self._options is None and (self._view.behind or not options.synced):
            return  # An adopted proxy knows more than this agent does.
        if not running or options != self._options:
            self._changed = None
        if self._changed is None:
            self._outdate_sample()
        if self._changed is None or self._changed:
            await self.proxy.sync(options, dict(self._view.routing.routes), self._changed)
            if not running:
                self._recover()
            if self._sample_outdated:
                self._sample_at = 0
                self.wakeup.set()
        self._options, self._changed = options, set()
        self._cursor = cursor if options.synced else None

    def _wanted_options(self) -> ProxyOptions:
        view = self._view
        return ProxyOptions(
            view.settings,
            view.keys,
            synced=view.assignment is not None and view.cursor is not None,
            draining=view.assignment is not None and view.assignment.proxy == "drain",
        )

    def _refresh(self) -> None:
        refresh = self._view.routing.refresh()
        if self._changed is not None:
            self._changed |= refresh.changed
        self._traffic.retire(refresh.departed)
        for key in refresh.changed:
            if key not in self._view.routing.groups:
                self._traffic.forget(key)
        if refresh.let_go:
            self._outdate_sample()

    def _outdate_sample(self) -> None:
        """A change that only adds leaves `busy` and `known` true, and is confirmed without one."""
        self._sample_outdated, self._sample_at = True, 0
        self._let_go_at = time.monotonic()

    async def _measure(self) -> None:
        began = time.monotonic()
        self._sampled_at, self._sample_at = began, math.inf
        try:
            sample = await self.proxy.sample()
        except Exception:
            self._sample_at = time.monotonic() + self._retry_s
            self._failed_samples += 1
            if self._failed_samples >= FAILED_SAMPLES_TO_DOUBT and not await self._answers():
                await self._kill("it answers neither its admin socket nor its port")
            raise
        now = time.monotonic()
        self._failed_samples = 0
        self._take(sample, now)
        self._sample_outdated = self._changed != set()  # The last sync failed.
        interval_s = sample_interval.sample_interval_s(
            sample,
            draining=self._options is not None and self._options.draining,
            since_let_go_s=now - self._let_go_at,
            resting_s=self._view.settings.report_interval,
        )
        # Sampling a large proxy takes a fifth of the clock at most, unless a `look` came meanwhile.
        self._sample_at = min(self._sample_at, now + max(interval_s, min(4 * (now - began), 1)))

    def _take(self, sample: Sample, now: float) -> None:
        waited, had_traffic = self._traffic.waiting_apps, bool(self._sample.groups)
        self._sample, self._sampled_at = sample, now
        self._traffic.add(sample, self._view.routing.groups)
        if sample.active or sample.arrived:
            self._active_at = now
        if (
            self._traffic.waiting_apps - waited
            or bool(sample.groups) != had_traffic
            or (sample.groups and now - self._told_at >= sample_interval.BUSY_S)
        ):
            self._told_at = now
            self._on_news()

    def _publish(self) -> None:
        applied, report = self.applied, self.report
        if self.proxy.pid is None:
            # Nothing is held, and a proxy that starts later starts from what was received.
            self._take(Sample(), time.monotonic())
            applied, report = self._view.cursor, ProxyReport()
        elif self._options and not self._sample_outdated:
            applied = self._cursor
            report = ProxyReport(
                draining=self._options.draining,
                idle=self._sampled_at - self._active_at >= IDLE_AFTER_S,
                busy=sorted(self._sample.busy),
                known=sorted(self._sample.known),
            )
        report = report.model_copy(
            update={
                "pid": self.proxy.pid,
                "reloads": sum(self.proxy.reloads.values()),
                "error": self.trouble.sentence or self.proxy.warning,
            }
        )
        if (applied, report) != (self.applied, self.report):
            self.applied, self.report = applied, report
            self._on_news()

    async def _obey(self) -> None:
        if assignment := self._view.assignment:
            before, self._restarts = self._restarts, assignment.proxy_restarts
            if before is not None and self._restarts > before and self.proxy.pid is not None:
                await self._restart()
        await self._sync()

    async def _restart(self) -> None:
        if await self._answers():
            await self.sync()
            self._outdate_sample()
            await self.proxy.reload("requested")
        else:
            await self._kill("the controller asked for a restart, and it does not answer")

    async def _kill(self, reason: str) -> None:
        log.warning("killing the proxy", reason=reason)
        self._failed_samples = 0
        await self.proxy.stop(kill=True)

    async def _stop(self) -> None:
        self._refresh()
        self._options, self._changed, self._sync_at = None, None, 0
        if self.proxy.pid is not None:
            await self.proxy.stop()
            log.info("proxy stopped")
        self._recover()

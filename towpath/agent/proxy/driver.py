"""The loop that applies the routes to the proxy, samples its traffic, and restarts it."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import structlog

from towpath.agent.link.view import View
from towpath.agent.peers.probes import OwnProxyProbe
from towpath.agent.proxy.frozen import killing_if_frozen
from towpath.agent.proxy.sampling import Sampling
from towpath.agent.proxy.sync_state import SyncEvent, SyncPhase, SyncState
from towpath.agent.proxy.traffic import Traffic
from towpath.agent.wakeup import Trouble, Wakeup
from towpath.system.tls import is_loopback
from towpath.wire.proxy import Proxy, ProxyError, ProxyOptions, Sample, tls_report
from towpath.wire.report import ProxyReport
from towpath.wire.security import Https, TlsReport

log = structlog.get_logger()

MAINTAIN_S = 1.0
FIRST_RETRY_S, LONGEST_RETRY_S = 0.02, 2.0
FAILED_SAMPLES_BEFORE_PROBE = 2

Job = Callable[[], Awaitable[None]]


class _Retries:
    """Remembers the job that failed last. Its fault is over only when that same job succeeds."""

    def __init__(self) -> None:
        self.trouble = Trouble("proxy failed", "proxy works again")
        self.failed_job: Job | None = None
        self.delay_s = FIRST_RETRY_S

    async def run(self, job: Job) -> None:
        try:
            await job()
        except Exception:
            self.failed_job = job
            raise
        if job == self.failed_job:
            self.reset()

    def reset(self) -> None:
        self.failed_job, self.delay_s = None, FIRST_RETRY_S
        self.trouble.clear()


class Driver:
    def __init__(
        self, proxy: Proxy, view: View, traffic: Traffic, probe: OwnProxyProbe, report_due: Wakeup
    ) -> None:
        self.proxy = proxy
        self.wakeup = Wakeup()
        """Set this when the routes or the assignment have changed."""
        self.started = asyncio.Event()
        self.applied: str | None = None
        self.report = ProxyReport(pid=proxy.pid, idle=proxy.pid is None)
        """The report describes the proxy at the cursor in `applied`, so both change together."""
        self._view, self._traffic, self._probe, self._report_due = view, traffic, probe, report_due
        self._lock = asyncio.Lock()
        self._state = SyncState()
        self._sampling = Sampling(time.monotonic())
        self._retries = _Retries()
        self._halted = False
        self._restarts_ordered = view.assignment.proxy_restarts if view.assignment else None
        self._to_cut: dict[str, float] = {}
        """By the IP of an unreachable node: when to try to end the requests that wait for it."""
        self._retry_at = self._maintain_at = 0.0

    @property
    def wanted(self) -> bool:
        view = self._view
        return not self._halted and (self._public or bool(view.guarded) or view.uses_links)

    @property
    def _public(self) -> bool:
        return self._view.assignment is None or self._view.assignment.proxy != "off"

    @property
    def _serving(self) -> bool:
        return self._state.phase is not SyncPhase.UNCONFIGURED and self.proxy.pid is not None

    def sample_soon(self) -> None:
        """Call this when the proxy has exited, or has begun to hold a request."""
        self._sampling.hurry()
        self.wakeup.set()

    def cut(self, ip: str) -> None:
        """End the requests that wait for a node which has gone."""
        self._to_cut[ip] = 0
        self.wakeup.set()

    async def halt(self) -> None:
        """Stop the proxy and keep it stopped, whatever the assignment says."""
        self._halted = True
        async with self.exclusive():
            await self._stop()

    @asynccontextmanager
    async def exclusive(self) -> AsyncIterator[Proxy]:
        """Lock the proxy for the caller. If a call hangs because it is frozen, it is killed."""
        async with self._lock:
            with killing_if_frozen(self.proxy):
                yield self.proxy

    async def sync(self) -> None:
        """Give the proxy what has changed. The caller must be inside `exclusive`."""
        if self.wanted:
            await self._sync()
        if not self.wanted or self._state.phase is SyncPhase.UNCONFIGURED:
            raise ProxyError("This node has no proxy that takes changes now.")

    async def run(self) -> None:
        self.started.set()
        while True:
            async with self.exclusive():
                try:
                    await self._step()
                except ProxyError as error:
                    self._fail(str(error))
                except Exception as error:
                    log.exception("unexpected fault in driving the proxy")
                    self._fail(f"Unexpected {type(error).__name__}; see the agent's log.")
                self._update_report()
            await self.wakeup.rest(self._rest_s())

    def _rest_s(self) -> float | None:
        due = [self._retry_at] if self._retry_at else []
        if self._serving:
            due += [self._sampling.due_at, self._maintain_at, *self._to_cut.values()]
        return max(0.001, min(due) - time.monotonic()) if due else None

    def _fail(self, sentence: str) -> None:
        retries = self._retries
        retries.trouble.note(sentence)
        # A failed sync or stop is retried after a delay. After any other failure a sync comes at
        # once, because it restarts or repairs the proxy.
        delayed = retries.failed_job in (self._apply_assignment, self._stop)
        self._retry_at = time.monotonic() + (retries.delay_s if delayed else 0)
        retries.delay_s = min(2 * retries.delay_s, LONGEST_RETRY_S)

    async def _step(self) -> None:
        run = self._retries.run
        if not self.wanted:
            await run(self._stop)
            return
        if time.monotonic() >= self._retry_at:
            self._retry_at = 0
            await run(self._apply_assignment)
        if not self._serving:
            return
        if any(time.monotonic() >= due_at for due_at in self._to_cut.values()):
            await run(self._cut)
        if time.monotonic() >= self._sampling.due_at:
            await run(self._sample)
        # Maintenance can be slow, so route changes and the report go first.
        change_waits = self._view.routing.stale and not self._retry_at
        if time.monotonic() >= self._maintain_at and not change_waits:
            self._update_report()
            self._maintain_at = time.monotonic() + MAINTAIN_S
            await run(self.proxy.maintain)

    async def _apply_assignment(self) -> None:
        if assignment := self._view.assignment:
            before, self._restarts_ordered = self._restarts_ordered, assignment.proxy_restarts
            ordered = before is not None and self._restarts_ordered > before
            if ordered and self.proxy.pid is not None:
                await self._restart()
        await self._sync()

    async def _sync(self) -> None:
        state, cursor, options = self._state, self._view.cursor, self._wanted_options()
        self._refresh_routes()
        running = self.proxy.pid is not None
        adopted = running and state.phase is SyncPhase.UNCONFIGURED
        if adopted and (self._view.behind or not options.synced):
            return  # The adopted proxy may have newer routes than this agent, so it keeps them.
        if not running or options != state.options:
            state.pending = None
        if state.pending is None:
            self._note_removal(SyncEvent.OUTDATED)
        ports_changed = state.options is not None and options.guarded != state.options.guarded
        if state.pending is None or state.pending or ports_changed:
            try:
                await self.proxy.sync(options, dict(self._view.routing.routes), state.pending)
            except Exception:
                state.advance(SyncEvent.OUTDATED)
                raise
            if not running:
                self._retries.reset()
            if state.phase is not SyncPhase.CONFIRMED:
                self._sampling.due_at = 0
                self.wakeup.set()
        state.synced(options, cursor)

    def _wanted_options(self) -> ProxyOptions:
        view, assignment = self._view, self._view.assignment
        # A node on loopback never uses TLS, so it need not follow the stages of an upgrade.
        on_loopback = is_loopback(self._probe.ip)
        encryption = view.encryption if view.credentials else "off"
        return ProxyOptions(
            view.settings,
            view.keys,
            synced=assignment is not None and view.cursor is not None,
            draining=assignment is not None and assignment.proxy == "drain",
            public=self._public,
            credentials=None if on_loopback else view.credentials,
            encryption="required" if on_loopback else encryption,
            revoked_nodes=frozenset(assignment.revoked_nodes if assignment else ()),
            https=assignment.https if assignment else Https(),
            wildcards=bool(view.routing.with_wildcards),
            links=view.links,
            guarded=view.guarded,
        )

    def _refresh_routes(self) -> None:
        refresh = self._view.routing.refresh()
        self._state.add_pending(refresh.changed)
        self._traffic.retire(refresh.departed)
        for key in refresh.changed:
            if key not in self._view.routing.groups:
                self._traffic.forget(key)
        if refresh.address_removed:
            self._note_removal(SyncEvent.OUTDATED)

    def _note_removal(self, event: SyncEvent) -> None:
        """Addresses may be leaving the proxy, so `busy` and `known` must be measured again."""
        self._state.advance(event)
        self._sampling.note_removal(time.monotonic())

    async def _sample(self) -> None:
        sampling, began = self._sampling, time.monotonic()
        sampling.begin(began)
        try:
            sample = await self.proxy.sample()
        except Exception:
            sampling.failed(retry_at=time.monotonic() + self._retries.delay_s)
            if sampling.failures >= FAILED_SAMPLES_BEFORE_PROBE and not await self._answers():
                await self._kill("it answers neither its admin socket nor its port")
            raise
        now, options = time.monotonic(), self._state.options
        self._take(sample, now)
        self._state.advance(SyncEvent.SAMPLED)
        sampling.schedule(
            now,
            took_s=now - began,
            draining=options is not None and options.draining,
            resting_s=self._view.settings.report_interval,
        )

    def _take(self, sample: Sample, now: float) -> None:
        self._traffic.add(sample, self._view.routing.groups)
        if self._sampling.take(sample, now):
            self._report_due.set()

    def _update_report(self) -> None:
        applied, report, state = self.applied, self.report, self._state
        if (pid := self.proxy.pid) is None:
            # A stopped proxy has no requests, and would start with the routes received so far.
            self._take(Sample(), time.monotonic())
            tls = TlsReport() if self.wanted else tls_report(self._wanted_options())
            applied, report = self._view.cursor, ProxyReport(tls=tls)
        elif state.phase is SyncPhase.CONFIRMED and state.options:
            applied = state.cursor
            report = ProxyReport(
                draining=state.options.draining,
                peer_only=not state.options.public,
                tls=self.proxy.tls or report.tls,
                idle=self._sampling.idle,
                busy=sorted(self._sampling.last.busy),
                only_websockets=sorted(self._sampling.last.busy - self._sampling.last.requested),
                known=sorted(self._sampling.last.known),
            )
        report = report.model_copy(
            update={
                "pid": pid,
                "reloads": sum(self.proxy.reloads.values()),
                "error": self._retries.trouble.sentence or self.proxy.warning,
            }
        )
        if (applied, report) != (self.applied, self.report):
            self.applied, self.report = applied, report
            self._report_due.set()

    async def _cut(self) -> None:
        retry_at = time.monotonic() + self._retries.delay_s
        self._to_cut = dict.fromkeys(self._to_cut, retry_at)
        for ip in list(self._to_cut):
            if self._view.is_down(ip):  # The node may have returned since the first try.
                await self.proxy.cut(ip)
            del self._to_cut[ip]

    async def _answers(self) -> bool:
        return await self._probe.answers(self._view.settings.proxy_check_interval)

    async def _takes_commands(self) -> bool:
        try:
            sample = await self.proxy.sample()
        except ProxyError:
            return False
        self._take(sample, time.monotonic())
        return True

    async def _restart(self) -> None:
        # A proxy that is merely full does not answer on its port, and killing it would cut streams.
        if await self._answers() or await self._takes_commands():
            await self.sync()
            self._note_removal(SyncEvent.RELOADED)
            await self.proxy.reload("requested")
        else:
            await self._kill("the controller asked for a restart, and it does not answer")

    async def _kill(self, reason: str) -> None:
        log.warning("killing the proxy", reason=reason)
        self._sampling.failures = 0
        await self.proxy.stop(kill=True)

    async def _stop(self) -> None:
        self._refresh_routes()
        self._state, self._retry_at = SyncState(), 0
        if self.proxy.pid is not None:
            await self.proxy.stop()
            log.info("proxy stopped")
        self._retries.reset()

"""HAProxy behind the interface that an agent drives."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial

import structlog

from towpath.config.units import join_address
from towpath.haproxy import commands
from towpath.haproxy.admin import Admin, HoldListener, Unreachable
from towpath.haproxy.commands import Command
from towpath.haproxy.diff import Differ
from towpath.haproxy.entries import Site
from towpath.haproxy.files import Files
from towpath.haproxy.layout import FINGERPRINT, OWNERS, PINS, STATE, Layout
from towpath.haproxy.processes.process import Master
from towpath.haproxy.processes.program import check_ports, find_program
from towpath.haproxy.processes.workers import Workers
from towpath.haproxy.render import BaseConfig, listeners, render
from towpath.haproxy.replies import Processes
from towpath.haproxy.routes import Routes
from towpath.haproxy.upkeep import Upkeep
from towpath.wire.proxy import ProxyError, ProxyOptions, ProxySetup, Sample, ServedGroup
from towpath.wire.security import TlsReport

log = structlog.get_logger()

AUDIT_INTERVAL_S = 10.0
RELOAD_RETRY_S = 10.0
UPKEEP_SHARE = 0.003
"""The largest share of a core to spend on audits. Writing files may take ten times as much."""


class HAProxy:
    """See `towpath.wire.proxy.Proxy` for what each method promises."""

    def __init__(self, setup: ProxySetup) -> None:
        self._setup, self._files = setup, Files(setup)
        agent = setup.agent
        self._site = Site(agent.node, agent.zone, join_address(setup.address, setup.peer_port))
        self._admin = Admin(self._files.directory)
        self._master = Master(self._files.directory, self._admin, setup.notify)
        self._workers = Workers(self._admin, self._site.peer_address)
        self._hold_listener: HoldListener | None = None
        self._differ = Differ(Layout.spare(agent.spare_backends), self._site)
        self._layout_known = False
        """The worker is known to match the layout. If not, it is read before the next change."""
        self._options: ProxyOptions | None = None
        self._routes = Routes()
        self._reloads: Counter[str] = Counter()
        self._upkeep = Upkeep()
        self._unsaved = False
        """The layout has changed since the files were written."""

    @property
    def pid(self) -> int | None:
        return self._master.pid

    @property
    def reloads(self) -> Mapping[str, int]:
        return dict(self._reloads)

    @property
    def warning(self) -> str | None:
        return " ".join([*self._upkeep.faults.values(), *self._files.faults]) or None

    @property
    def tls(self) -> TlsReport | None:
        return self._wanted_base_config.tls if self._options and not self._outdated else None

    async def adopt(self) -> dict[str, tuple[str, str]]:
        if not self._master.adopt():
            return {}
        self._listen_for_holds()
        await self._reread()
        await self._workers.skip_history()
        withdrawn = set(self._differ.withdrawn_pins())
        pins = {pin: value.split("|") for pin, value in self._differ.layout.maps[PINS].items()}
        return {pin: (fields[0], fields[1]) for pin, fields in pins.items() if pin not in withdrawn}

    def preflight(self) -> None:
        _ = self._program
        if self.pid is None:
            self._files.prepare_certificates()
            check_ports(listeners(self._setup, self._options))

    async def sync(
        self, options: ProxyOptions, routes: Mapping[str, ServedGroup], changed: set[str] | None
    ) -> None:
        if not options.synced:
            routes, changed = {}, None
        if options != self._options:
            changed = None
        self._options = options
        self._routes.update(routes, changed)
        if self.pid is None:
            await self._start()
        else:
            await self._converge(changed)

    async def sample(self) -> Sample:
        if self.pid is None:
            return Sample()
        await self._follow()
        differ = self._differ
        sample, readings = await self._workers.measure(differ, self._routes.by_group)
        with self._changing():
            cleanup = await self._workers.count_pins(differ, sample)
            owners = {differ.layout.maps[OWNERS].get(backend) for backend in differ.leaving}
            for backend in sorted(differ.leaving & readings.keys()):
                cleanup += differ.reap(backend, readings[backend])
            await self._send(cleanup)
            await self._send(await self._workers.delete_servers(differ, readings))
        if cleanup:  # A target may have been waiting for its requests in another backend to end.
            await self._converge({key for key in owners if key in self._routes.by_group})
        for backend in self._differ.leaving:
            servers = self._differ.layout.backends[backend].values()
            sample.known.update(server.address for server in servers if server.state != "maint")
        sample.busy = self._routes.former(sample.busy)
        sample.known = self._routes.former(sample.known) | sample.busy
        return sample

    async def maintain(self) -> None:
        if self.pid is None or self._options is None:
            return
        with self._upkeep.noting("logs"):
            limit = self._options.settings.log_file_size
            if await self._files.rotate_logs(limit):
                await self._admin.ask(["rewind log"])
        with self._upkeep.noting("full disk"):
            self._files.move_to_disk()
        with self._upkeep.noting("certificates"):
            if not self._outdated and await self._files.renew_certificates(self._admin):
                await self.reload("certificate")
        if self._upkeep.due("audit"):
            with self._upkeep.paced("audit", UPKEEP_SHARE, AUDIT_INTERVAL_S):
                await self._audit()
        if self._outdated:
            await self._converge(set())
        elif self._unsaved and self._layout_known and self._upkeep.due("save"):
            with self._upkeep.paced("save", UPKEEP_SHARE * 10), self._upkeep.noting("files"):
                self._files.write(render(self._wanted_base_config, self._differ.layout))
                self._unsaved = False

    async def running_on(self, group: str, target: str) -> int:
        return await self._workers.running_on(group, target) if self.pid else 0

    async def dispatching(self, pin: str) -> bool:
        if self.pid is None:
            return False
        return (await self._workers.used_pins(commands.name(pin))).get(pin, False)

    async def cut(self, ip: str) -> None:
        if self.pid:
            await self._workers.cut(ip)

    async def reload(self, reason: str) -> None:
        if self.pid is None or self._options is None:
            raise ProxyError("HAProxy is not running yet, so there is nothing to reload.")
        await self._check_new_ports()
        self._files.prepare_certificates()
        await self._files.write_checked(self._rebuild(), partial(self._master.check, self._program))
        # The new worker must refuse pins that have been used. They are read before the reload too,
        # because a worker that is stopping forgets those whose requests have ended.
        spent = await self._workers.used_pins() if self._differ.layout.maps[PINS] else {}
        await self._master.reload()
        self._reloads[reason] += 1
        log.info("proxy reloaded", reason=reason)
        await self._worker_started()
        if self._differ.layout.maps[PINS]:
            spent |= await self._workers.used_pins()
            await self._admin.run([Command(f"set table pins key {p} data.gpc0 1") for p in spent])

    async def stop(self, *, kill: bool = False) -> None:
        if self.pid and not kill:
            # Tell the worker to serve its remaining requests itself, since it gets no successor.
            with suppress(ProxyError):
                await self._admin.run([commands.put_entry(STATE, "last", "yes", exists=False)])
            await self._master.stop()
        await self._master.kill()
        await self.detach()

    async def detach(self) -> None:
        self._save_now()
        self._files.close()
        self._master.detach()
        if self._hold_listener:
            self._hold_listener.close()
            self._hold_listener = None

    def _save_now(self) -> None:
        if self.pid and self._unsaved and self._layout_known and not self._outdated:
            with self._upkeep.noting("files"):
                self._files.write(render(self._wanted_base_config, self._differ.layout))

    async def _start(self) -> None:
        await self._master.kill()
        self.preflight()
        self._files.write(self._rebuild())
        self._listen_for_holds()
        self._workers = Workers(self._admin, self._site.peer_address)
        self._reloads.clear()
        with self._files.writing():
            await self._master.start(self._program)
        await self._worker_started()
        log.info("proxy started", pid=self.pid, groups=len(self._routes.by_group))

    def _rebuild(self) -> dict[str, str]:
        """Bring the layout to what a new worker should have, and return that worker's files."""
        assert self._options is not None
        self._layout_known, self._unsaved = False, True
        layout, base = self._differ.layout, self._wanted_base_config
        layout.maps[STATE][FINGERPRINT] = base.fingerprint
        self._differ = Differ(layout, self._site)
        # The second round adds the targets that had to wait for a leaving server to be dropped.
        for _ in range(2):
            self._differ.update(self._options, self._routes.by_group, None)
            if not self._differ.leaving:
                break
            self._differ.drop_leaving()
        return render(base, layout)

    async def _worker_started(self) -> None:
        await self._workers.follow(await self._master.processes())
        self._workers.current.layout = self._differ.layout
        self._differ.layout.outgrown = self._unsaved = False
        self._layout_known = True
        self._upkeep.faults.pop("reload", None)
        with self._upkeep.noting("files"):
            self._files.remove_unused_certificates(self._wanted_base_config)
        self._upkeep.postpone("audit", AUDIT_INTERVAL_S)

    async def _converge(self, changed: set[str] | None) -> None:
        """Make the running worker serve the routes: by commands if possible, else by a reload."""
        if self._options is None:
            return None
        if not self._layout_known:
            await self._reread()
            changed = None
        if self._differ.layout.outgrown:
            return await self.reload("upgrade")
        if self._outdated and self._upkeep.due("reload"):
            # If this reload fails, routes must still change, under the old settings.
            with self._upkeep.noting("reload"):
                return await self.reload("settings")
            self._upkeep.postpone("reload", RELOAD_RETRY_S)
            return await self._converge(None)
        was_known, self._layout_known = changed is not None, False
        self._differ.edits.major_version = self._workers.current.major_version
        batch = self._differ.update(self._options, self._routes.by_group, changed)
        if self._differ.layout.outgrown:
            return await self.reload("pool")
        try:
            await self._send(batch)
        except Unreachable:
            raise
        except ProxyError as error:
            log.warning("proxy refused a change", cause=str(error))
            return await (self._converge(None) if was_known else self.reload("repair"))
        self._layout_known = True
        return None

    async def _send(self, batch: Sequence[Command]) -> None:
        self._unsaved |= bool(batch)
        await self._admin.run(batch)

    async def _processes(self) -> Processes:
        try:
            return await self._master.processes()
        except Unreachable:
            if self._master.stuck:
                self._save_now()
                # After one of these faults, the files that it would load may have old routes.
                if not self._upkeep.faults.keys() & {"reload", "files"}:
                    log.warning("the proxy's master does not answer; reloading")
                    self._master.unstick()
                    self._reloads["repair"] += 1
            raise

    async def _reread(self) -> None:
        await self._workers.follow(await self._processes())
        worker = self._workers.current
        worker.layout = await worker.read_layout() or Layout.spare(self._setup.agent.spare_backends)
        self._differ = Differ(worker.layout, self._site)

    async def _follow(self) -> None:
        """Catch up with a reload that someone else asked for, or a change that was interrupted."""
        if await self._workers.follow(await self._processes()):
            self._layout_known = False
        if not self._layout_known:
            await self._converge(None)

    async def _audit(self) -> None:
        """Undo changes that someone else has made through the admin socket."""
        await self._follow()
        if not await self._workers.current.has_layout():
            log.warning("proxy drifted from its routes; repairing")
            self._layout_known = False
            await self._converge(None)

    @cached_property
    def _program(self) -> str:
        return find_program(self._setup.agent.haproxy_binary).path

    @property
    def _wanted_base_config(self) -> BaseConfig:
        assert self._options is not None
        return self._files.base_config(self._options)

    @property
    def _outdated(self) -> bool:
        """Whether the worker was started with other settings, or by another release."""
        return (
            self._differ.layout.maps[STATE].get(FINGERPRINT) != self._wanted_base_config.fingerprint
        )

    def _listen_for_holds(self) -> None:
        if self._hold_listener is None:
            with self._files.writing():
                self._hold_listener = HoldListener(self._files.directory, self._setup.notify)

    async def _check_new_ports(self) -> None:
        """Try new ports first: while a reload fails to bind one, HAProxy closes all the others."""
        own = await self._workers.current.read_ports()
        wanted = listeners(self._setup, self._options)
        check_ports({name: end for name, end in wanted.items() if end[1] not in own})

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """If the block raises, the worker may have part of a change, and must be read again."""
        was_known, self._layout_known = self._layout_known, False
        yield
        self._layout_known = was_known

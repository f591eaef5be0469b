"""HAProxy behind the interface that an agent drives."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial

import structlog

from towpath.config.units import join_address
from towpath.haproxy import commands
from towpath.haproxy.admin import Admin, Doorbell, Unreachable
from towpath.haproxy.commands import Command
from towpath.haproxy.diff import Differ
from towpath.haproxy.entries import Site
from towpath.haproxy.files import Files
from towpath.haproxy.layout import OWNERS, PINS, STATE, Layout
from towpath.haproxy.process import Master
from towpath.haproxy.program import check_ports, find_program
from towpath.haproxy.render import Frame, listeners, render
from towpath.haproxy.routes import Routes
from towpath.haproxy.upkeep import Upkeep
from towpath.haproxy.workers import Workers
from towpath.wire.proxy import ProxyError, ProxyOptions, ProxySetup, Route, Sample

log = structlog.get_logger()

AUDIT_INTERVAL_S = 10.0
RELOAD_RETRY_S = 10.0
UPKEEP_SHARE = 0.003
"""The most of its time that the agent spends on audits, and ten times that on writing files."""


class HAProxy:
    """See `towpath.wire.proxy.Proxy` for what each method promises."""

    def __init__(self, setup: ProxySetup) -> None:
        self._setup, self._files = setup, Files(setup)
        agent = setup.agent
        self._site = Site(agent.node, agent.zone, join_address(setup.address, setup.peer_port))
        self._admin = Admin(self._files.directory)
        self._master = Master(self._files.directory, self._admin, setup.notify)
        self._workers = Workers(self._admin, self._site.peer_address)
        self._doorbell: Doorbell | None = None
        self._differ = Differ(Layout.spare(agent.spare_backends), self._site)
        self._trusted = False
        """The worker has just what the layout says. If not, it is read before the next change."""
        self._options: ProxyOptions | None = None
        self._routes = Routes()
        self._reloads: Counter[str] = Counter()
        self._upkeep = Upkeep()
        self._unsaved = False

    @property
    def pid(self) -> int | None:
        return self._master.pid

    @property
    def reloads(self) -> Mapping[str, int]:
        return dict(self._reloads)

    @property
    def warning(self) -> str | None:
        return " ".join([*self._upkeep.faults.values(), *self._files.faults]) or None

    async def adopt(self) -> dict[str, tuple[str, str]]:
        if not self._master.adopt():
            return {}
        self._listen()
        await self._reread()
        await self._workers.skip_history()
        withdrawn = set(self._differ.withdrawn_pins())
        pins = {pin: value.split("|") for pin, value in self._differ.layout.maps[PINS].items()}
        return {pin: (fields[0], fields[1]) for pin, fields in pins.items() if pin not in withdrawn}

    def preflight(self) -> None:
        _ = self._program
        if self.pid is None:
            self._files.prepare_certificates()
            check_ports(listeners(self._setup))

    async def sync(
        self, options: ProxyOptions, routes: Mapping[str, Route], changed: set[str] | None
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
            if await asyncio.to_thread(self._files.rotate_logs, limit):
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
        elif self._unsaved and self._trusted and self._upkeep.due("save"):
            with self._upkeep.paced("save", UPKEEP_SHARE * 10), self._upkeep.noting("files"):
                self._files.write(render(self._wanted_frame, self._differ.layout))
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
        # A worker that is stopping forgets the pins whose requests have ended.
        spent = await self._workers.used_pins() if self._differ.layout.maps[PINS] else {}
        await self._master.reload()
        self._reloads[reason] += 1
        log.info("proxy reloaded", reason=reason)
        await self._began()
        if self._differ.layout.maps[PINS]:
            spent |= await self._workers.used_pins()
            await self._admin.run([Command(f"set table pins key {p} data.gpc0 1") for p in spent])

    async def stop(self, *, kill: bool = False) -> None:
        if self.pid and not kill:
            with suppress(ProxyError):  # There will be no successor to hand requests to.
                await self._admin.run([commands.put_entry(STATE, "last", "yes", exists=False)])
            await self._master.stop()
        await self._master.kill()
        await self.detach()

    async def detach(self) -> None:
        if self.pid and self._unsaved and self._trusted and not self._outdated:
            with self._upkeep.noting("files"):
                self._files.write(render(self._wanted_frame, self._differ.layout))
        self._files.close()
        self._master.detach()
        if self._doorbell:
            self._doorbell.close()
            self._doorbell = None

    async def _start(self) -> None:
        await self._master.kill()
        self.preflight()
        self._files.write(self._rebuild())
        self._listen()
        self._workers = Workers(self._admin, self._site.peer_address)
        self._reloads.clear()
        with self._files.writing():
            await self._master.start(self._program)
        await self._began()
        log.info("proxy started", pid=self.pid, groups=len(self._routes.by_group))

    def _rebuild(self) -> dict[str, str]:
        """Make the layout that of a new worker, and return the files for one."""
        assert self._options is not None
        self._trusted, self._unsaved = False, True
        layout, frame = self._differ.layout, self._wanted_frame
        layout.maps[STATE]["frame"] = frame.fingerprint
        self._differ = Differ(layout, self._site)
        # Again, since dropping what is leaving lets in the targets that waited for it.
        for _ in range(2):
            self._differ.update(self._options, self._routes.by_group, None)
            if not self._differ.leaving:
                break
            self._differ.settle()
        return render(frame, layout)

    async def _began(self) -> None:
        await self._workers.follow(await self._master.processes())
        self._workers.current.layout = self._differ.layout
        self._differ.layout.outgrown = self._unsaved = False
        self._trusted = True
        self._upkeep.faults.pop("reload", None)
        self._upkeep.postpone("audit", AUDIT_INTERVAL_S)

    async def _converge(self, changed: set[str] | None) -> None:
        """Bring the running worker to the routes, by commands if they can do it."""
        if self._options is None:
            return None
        if not self._trusted:
            await self._reread()
            changed = None
        if self._differ.layout.outgrown:
            return await self.reload("upgrade")
        if self._outdated and self._upkeep.due("reload"):
            # The old settings are better than none, so routes go on changing if this fails.
            with self._upkeep.noting("reload"):
                return await self.reload("settings")
            self._upkeep.postpone("reload", RELOAD_RETRY_S)
            return await self._converge(None)
        trusted, self._trusted = changed is not None, False
        self._differ.major_version = self._workers.current.major_version
        batch = self._differ.update(self._options, self._routes.by_group, changed)
        if self._differ.layout.outgrown:
            return await self.reload("pool")
        try:
            await self._send(batch)
        except Unreachable:
            raise
        except ProxyError as error:
            log.warning("proxy refused a change", cause=str(error))
            return await (self._converge(None) if trusted else self.reload("repair"))
        self._trusted = True
        return None

    async def _send(self, batch: Sequence[Command]) -> None:
        self._unsaved |= bool(batch)
        await self._admin.run(batch)

    async def _reread(self) -> None:
        await self._workers.follow(await self._master.processes())
        worker = self._workers.current
        worker.layout = await worker.read_layout() or Layout.spare(self._setup.agent.spare_backends)
        self._differ = Differ(worker.layout, self._site)

    async def _follow(self) -> None:
        """Catch up with a reload that someone else asked for, or a change that was cut short."""
        if await self._workers.follow(await self._master.processes()):
            self._trusted = False
        if not self._trusted:
            await self._converge(None)

    async def _audit(self) -> None:
        await self._follow()
        if not await self._workers.current.has_layout():
            log.warning("proxy drifted from its routes; repairing")
            self._trusted = False
            await self._converge(None)

    @cached_property
    def _program(self) -> str:
        return find_program(self._setup.agent.haproxy_binary).path

    @property
    def _wanted_frame(self) -> Frame:
        assert self._options is not None
        return self._files.frame(self._options.settings)

    @property
    def _outdated(self) -> bool:
        return self._differ.layout.maps[STATE].get("frame") != self._wanted_frame.fingerprint

    def _listen(self) -> None:
        if self._doorbell is None:
            with self._files.writing():
                self._doorbell = Doorbell(self._files.directory, self._setup.notify)

    async def _check_new_ports(self) -> None:
        """A reload that cannot bind a new port closes the existing ones while it tries."""
        own = await self._workers.current.read_ports()
        wanted = listeners(self._setup)
        check_ports({name: end for name, end in wanted.items() if end[1] not in own})

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """If the block is cut short, the worker may have only some of the change."""
        trusted, self._trusted = self._trusted, False
        yield
        self._trusted = trusted

"""Treats the current worker and the replaced ones, which still finish requests, as one proxy."""

import asyncio
import signal
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Mapping
from functools import partial
from typing import TypeVar

from towpath.config.units import join_address
from towpath.haproxy import commands, traffic
from towpath.haproxy.admin import Admin, Unreachable
from towpath.haproxy.commands import Command
from towpath.haproxy.diff import Differ
from towpath.haproxy.layout import PINS, Layout, pool_of
from towpath.haproxy.processes.worker import HAProxyWorker
from towpath.haproxy.replies import BackendRows, Held, Processes
from towpath.system.process import ProcessId
from towpath.wire.proxy import GroupSample, ProxyError, Sample, Tally

T = TypeVar("T")

# A request whose client is slow to take the reply has left its server, but still points to it.
# HAProxy 2.6 would free that server anyway. So a server that is switched off is deleted only when
# its backend has no such request, or else after a long time.
DELETE_AFTER_S = 1.0
DELETE_REGARDLESS_S = 300.0


class Workers:
    def __init__(self, admin: Admin, own_address: str) -> None:
        self._admin, self._own_address = admin, own_address
        self._current: HAProxyWorker | None = None
        self._old: dict[int, HAProxyWorker] = {}
        self._off_since: dict[tuple[str, str], float] = {}

    @property
    def current(self) -> HAProxyWorker:
        if self._current is None:
            raise Unreachable("HAProxy has no worker; see haproxy.log in its directory.")
        return self._current

    async def follow(self, processes: Processes) -> bool:
        """Learn which workers there are. True if the current one is new."""
        known = dict(self._old)
        if self._current:
            known[self._current.pid] = self._current
        old = {pid: known.get(pid) or self._worker(pid) for pid in processes.old}
        for pid, worker in old.items():
            if pid not in self._old:
                worker.old = True
                await self._unless_gone(worker, HAProxyWorker.read_constants)
                layout = await self._unless_gone(worker, HAProxyWorker.read_layout)
                worker.layout = layout or Layout()
        self._old = old
        if processes.current is None:
            raise Unreachable("HAProxy is between two workers; try again in a moment.")
        if self._current and self._current.pid == processes.current:
            return False
        worker = self._worker(processes.current)
        await worker.read_constants()
        self._current = worker
        self._off_since.clear()
        return True

    async def skip_history(self) -> None:
        """Count only from now on, because the previous agent has reported the earlier requests."""
        async for worker, rows in self._each(HAProxyWorker.read_history):
            worker.deltas.skip(rows)
            await self._unless_gone(worker, HAProxyWorker.read_held)

    async def measure(
        self, differ: Differ, groups: Container[str]
    ) -> tuple[Sample, dict[str, BackendRows]]:
        """Returns a sample of all workers, and the rows of the current one.

        The caller must remove current targets from the sample's `busy` and `known`.
        """
        sample = Sample()
        # The order of reading is the order in which a request can move: from an old worker to the
        # current one, and from a frontend to a backend. So it may be seen twice, but is not missed.
        relayed = 0
        for worker in list(self._old.values()):
            relayed += await self._unless_gone(worker, partial(_measure_old, sample, groups)) or 0
        await _measure_waiting(sample, groups, self.current)
        readings = await self.current.read_traffic(differ.leaving)
        relayed += self.current.deltas.add(sample, differ.layout, readings)
        relayed += await self.current.read_relayed()
        websockets = await self.current.read_websockets() if differ.leaving else Counter()
        traffic.add_busy(sample, differ.layout, readings, websockets)
        # A request that passes this proxy twice is counted at its second pass. But the first pass
        # lasts longer if the client is slow to take the reply, and the proxy is not idle till then.
        if relayed and not sample.active:
            sample.active = 1
        return sample, readings

    async def count_pins(self, differ: Differ, sample: Sample) -> list[Command]:
        """Add reservations to the sample, and drop those that are withdrawn and finished."""
        pins = differ.layout.maps[PINS]
        used, withdrawn = await self.used_pins() if pins else {}, set(differ.withdrawn_pins())
        cleanup = []
        for pin, value in list(pins.items()):
            key, target, ip, port, *_ = value.split("|")
            finished = pin in withdrawn and not used.get(pin)
            if finished:
                cleanup += differ.forget_pin(pin)
                if pin not in used:
                    continue
                cleanup.append(Command(f"clear table pins key {pin}", r".*"))
            group = sample.groups.setdefault(key, GroupSample())
            tally = group.targets.setdefault(target, Tally())
            if finished:
                tally.requests += 1
                group.requests += 1
                sample.arrived += 1
            else:
                tally.running += 1
                sample.active += 1
                sample.busy.add(address := join_address(ip, int(port)))
                sample.requested.add(address)
        return cleanup

    async def used_pins(self, only: str | None = None) -> dict[str, bool]:
        """For each pin that any worker has seen, whether its request is still running."""
        used: dict[str, bool] = {}
        async for _, pins in self._each(lambda worker: worker.read_pins(only)):
            used |= {pin: running or used.get(pin, False) for pin, running in pins.items()}
        return used

    async def delete_servers(
        self, differ: Differ, readings: Mapping[str, BackendRows]
    ) -> list[Command]:
        now, due, off_since = time.monotonic(), [], {}
        for backend in differ.leaving & readings.keys():
            if pool_of(backend).placeholders:
                continue
            rows = readings[backend]
            placed = sum(row.running + row.queued for row in rows.servers.values())
            lingering = rows.total.running > placed + rows.total.queued
            for name, server in differ.layout.backends[backend].items():
                if server.state == "maint":
                    since = off_since[backend, name] = self._off_since.get((backend, name), now)
                    if now - since >= (DELETE_REGARDLESS_S if lingering else DELETE_AFTER_S):
                        due.append((backend, name))
        self._off_since = off_since
        deletions = [commands.delete_server(f"{backend}/{name}") for backend, name in due]
        replies = await self._admin.ask([command.line for command in deletions])
        cleanup = []
        for place, command, reply in zip(due, deletions, replies, strict=True):
            if command.succeeded(reply):  # HAProxy refuses while there are idle connections.
                cleanup += differ.deleted(*place)
                self.current.deltas.forget(*place)
                del self._off_since[place]
        return cleanup

    async def running_on(self, group: str, target: str) -> int:
        async def count(worker: HAProxyWorker) -> int:
            layout = worker.layout
            backends = [b for role, b in layout.backends_of(group).items() if role != "home"]
            return sum(
                row.running + row.queued
                for backend, rows in (await worker.read_backends(backends)).items()
                for name, row in rows.servers.items()
                if (server := layout.backends[backend].get(name)) and server.target == target
            )

        return sum([running async for _, running in self._each(count)])

    async def cut(self, ip: str) -> None:
        """End the requests that any worker has sent to this IP."""
        for worker in list(self._old.values()):
            await self._unless_gone(worker, lambda old: old.cut(ip))
        await self.current.cut(ip)

    async def _each(
        self, read: Callable[[HAProxyWorker], Awaitable[T]]
    ) -> AsyncIterator[tuple[HAProxyWorker, T]]:
        for worker in list(self._old.values()):
            if (result := await self._unless_gone(worker, read)) is not None:
                yield worker, result
        yield self.current, await read(self.current)

    async def _unless_gone(
        self, worker: HAProxyWorker, read: Callable[[HAProxyWorker], Awaitable[T]]
    ) -> T | None:
        """Read an old worker, or return None if it has exited. Raises if it lives but is silent."""
        try:
            return await read(worker)
        except ProxyError:
            if process := ProcessId.of(worker.pid):
                if process.frozen:
                    process.send(signal.SIGCONT)
                try:
                    async with asyncio.timeout(1):
                        await process.exited()
                except TimeoutError:
                    return await read(worker)
            self._old.pop(worker.pid, None)
            return None

    def _worker(self, pid: int) -> HAProxyWorker:
        return HAProxyWorker(pid, self._admin, traffic.CounterDeltas(self._own_address))


async def _measure_waiting(sample: Sample, groups: Container[str], worker: HAProxyWorker) -> bool:
    """Add the requests that are not in a backend yet. Returns whether there are any."""
    uploads = {group: Held(count, 0) for group, count in (await worker.read_uploads()).items()}
    held = await worker.read_held()
    traffic.add_waiting(sample, uploads, groups)
    traffic.add_waiting(sample, held, groups)
    return bool(uploads or held)


async def _measure_old(sample: Sample, groups: Container[str], worker: HAProxyWorker) -> int:
    """Add an old worker's requests. Returns those that it is passing to another worker."""
    relayed = 0
    if not worker.finished:
        waiting = await _measure_waiting(sample, groups, worker)
        rows = await worker.read_traffic()
        relayed = worker.deltas.add(sample, worker.layout, rows)
        traffic.add_busy(sample, worker.layout, rows, await worker.read_websockets())
        if any(each.total.running for each in rows.values()):
            sample.known |= worker.addresses
        worker.finished = not waiting and not rows
    return relayed + await worker.read_relayed()

"""Polls the driver, and keeps the list of offered GPUs and their use current."""

import asyncio
import os
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Set
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from towpath.agent.gpus.accounting import Account
from towpath.agent.gpus.devices import Reading, describe, find, visible_ids
from towpath.agent.gpus.nvidia import CONTROL_DEVICE, DriverError, Nvidia
from towpath.agent.gpus.turns import Turns
from towpath.agent.wakeup import Trouble, Wakeup
from towpath.config.gpus import gpu_sizes
from towpath.config.settings import AgentSettings
from towpath.wire.gpus import Gpu, GpuUse

AMD_DEVICE = Path("/dev/kfd")
POLL_S = 1.0
NO_DEVICES_POLL_S = 15.0
DEADLINE_S = 10.0


@dataclass(frozen=True)
class Occupant:
    """A replica that has a process on some devices."""

    devices: Collection[str]
    declared: int | None
    """What it says that it uses on each device now, which is less while it is asleep."""
    asleep: bool
    find_pids: Callable[[], Awaitable[Set[int]]]
    evict: Callable[[], None]
    """Makes a sleeping replica stop."""


class GpuMonitor:
    def __init__(self, settings: AgentSettings, report_due: Wakeup) -> None:
        named = None if settings.gpus is None else gpu_sizes(settings.gpus)
        amd_only = AMD_DEVICE.exists() and not CONTROL_DEVICE.exists()
        self.vendor = settings.gpu_vendor or ("amd" if amd_only else "nvidia")
        self.devices = {gpu: Gpu(memory=size) for gpu, size in (named or {}).items()}
        """The devices that this node offers. A failed query leaves them as they were."""
        self.accounts: dict[str, Account] = {}
        """By id, for the offered devices that the last query measured."""
        self.missing: list[str] = []
        """Ids from --gpus that the driver does not know, although it has other devices."""
        self.occupants: dict[str, Occupant] = {}
        """By replica id. Each replica keeps its own entry current."""
        self.turns = Turns()
        self.error: str | None = None
        """Why the last query failed, or which devices are lost."""
        self.lost = False
        """Some device is no longer offered, because the driver cannot reach it."""
        self._readings: list[Reading] = []
        self._named, self._report_due = named, report_due
        self._driver = Nvidia()
        self._query: Future[list[Reading]] | None = None
        self._refreshing = asyncio.Lock()
        self._owners: dict[int, str | None] = {}
        """For each pid that the driver lists, the replica that it belongs to, if any."""

    @property
    def use(self) -> dict[str, GpuUse]:
        return {gpu: account.use for gpu, account in self.accounts.items()}

    def cuda_ids(self, gpus: list[str]) -> list[str]:
        """CUDA may leave a lost device out of its numbering, so only UUIDs are safe beside one."""
        if not any(reading.fault for reading in self._readings):
            return gpus
        return [found.uuid if (found := find(self._readings, gpu)) else gpu for gpu in gpus]

    def sizes_of(self, gpu: str) -> tuple[int | None, int | None]:
        """The memory that is offered and that of the whole device, which --gpus can make differ."""
        offered, reading = self.devices.get(gpu, Gpu()).memory, find(self._readings, gpu)
        return offered, (reading.total if reading else None) or offered

    async def run(self) -> None:
        trouble = Trouble("GPU driver failed", "GPU driver works again")
        while True:
            if self.error:
                trouble.note(self.error)
            else:
                trouble.clear()
            await asyncio.sleep(POLL_S if self.accounts or self.error else NO_DEVICES_POLL_S)
            await self.refresh()

    async def refresh(self) -> None:
        if self.vendor != "nvidia" or self._named == {}:
            return
        async with self._refreshing:
            before = self._urgent_facts()
            occupants = dict(self.occupants)
            try:
                readings = await self._read()
            except DriverError as error:
                self.accounts = {}
                self.error = f"the GPU driver cannot be queried ({error})"
            else:
                self.error, self._readings = None, readings
                await self._find_owners(readings)
                # A replica that started or left during the query may be in its figures.
                self._take(readings, self.occupants | occupants)
            if self._urgent_facts() != before:
                self._report_due.set()

    def _urgent_facts(self) -> object:
        """What placement depends on. Other figures can wait for the next heartbeat."""
        foreign = {gpu: use.foreign for gpu, use in self.use.items()}
        return self.devices, foreign, self.error

    async def _read(self) -> list[Reading]:
        # A call into a broken driver may never return. So it runs in a daemon thread, which does
        # not keep the agent from exiting, and no second call is made until it has returned.
        if self._query is None or self._query.done():
            self._query = Future()
            self._query.set_running_or_notify_cancel()
            threading.Thread(target=self._read_into, args=[self._query], daemon=True).start()
        try:
            async with asyncio.timeout(DEADLINE_S):
                return await asyncio.wrap_future(self._query)
        except TimeoutError:
            raise DriverError(f"no answer in {DEADLINE_S:g}s") from None

    def _read_into(self, query: Future[list[Reading]]) -> None:
        try:
            query.set_result(self._driver.read())
        except Exception as error:
            query.set_exception(DriverError(str(error)))

    async def _find_owners(self, readings: list[Reading]) -> None:
        """Listing the machine's processes is slow, so it is done only when a new pid appears."""
        pids = {pid for reading in readings for pid in reading.processes}
        owners = self._owners
        if not pids <= owners.keys():
            occupants = dict(self.occupants)
            found = await asyncio.gather(*(each.find_pids() for each in occupants.values()))
            owners |= {pid: name for name, own in zip(occupants, found, strict=True) for pid in own}
        self._owners = {pid: owners.get(pid) for pid in pids}

    def _take(self, readings: list[Reading], occupants: Mapping[str, Occupant]) -> None:
        sizes = self._named
        if sizes is None:
            sizes = dict.fromkeys(visible_ids(readings, os.environ.get("CUDA_VISIBLE_DEVICES")))
        found = {gpu: find(readings, gpu) for gpu in sizes}
        faults = ", ".join(f"GPU {each.id} ({each.fault})" for each in readings if each.fault)
        if faults:  # A lost device tells no UUID, so a name that matches nothing may be its name.
            found = {gpu: each for gpu, each in found.items() if each and not each.fault}
        self.lost = len(found) < len(sizes)
        if self.lost:
            self.error = f"the driver cannot reach {faults}, so no replica is placed there"
        self.devices = {gpu: describe(reading, sizes[gpu]) for gpu, reading in found.items()}
        self.missing = [gpu for gpu in found if readings and not found[gpu] and "MIG-" not in gpu]
        accounts = {}
        for gpu, reading in found.items():
            if reading is None or reading.total is None or reading.used is None:
                continue
            here = {name: each for name, each in occupants.items() if gpu in each.devices}
            measured: dict[str, int] = {}
            for pid, size in reading.processes.items():
                if (owner := self._owners[pid]) and owner in here:
                    measured[owner] = measured.get(owner, 0) + size
            accounts[gpu] = self.accounts.get(gpu) or Account()
            accounts[gpu].update(
                total=reading.total,
                offered=sizes[gpu] or reading.total,
                used=reading.used,
                measured=measured,
                declared={name: each.declared for name, each in here.items()},
                awake={name for name, each in here.items() if not each.asleep},
                now=time.monotonic(),
            )
        self.accounts = accounts

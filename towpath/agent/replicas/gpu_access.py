"""Makes one replica wait for its turn on its GPUs (see `gpus/turns.py`) and for free memory.

The controller places replicas by their declared sizes. This is the check against what the driver
shows, because memory can come back late, and other programs can take it.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from towpath.agent.gpus.accounting import RELEASE_S
from towpath.agent.gpus.booking import booked_memory
from towpath.agent.gpus.monitor import Occupant
from towpath.agent.processes.context import NodeContext
from towpath.agent.replicas.saved import SavedReplica
from towpath.config.units import format_size
from towpath.spec.units import format_duration
from towpath.wire.gpus import STEP
from towpath.wire.report import Failure

QUICK_POLL_S, SLOW_POLL_S = 0.02, 0.5
EVICT_SLEEPERS_AFTER_S = 2.0


class GpuAccess:
    def __init__(
        self,
        replica_id: str,
        saved: SavedReplica,
        context: NodeContext,
        changed: Callable[[], None],
    ) -> None:
        self.waiting_for: str | None = None
        self._id, self._saved, self._context, self._changed = replica_id, saved, context, changed
        self._gpus = context.gpus
        self._evicted = asyncio.Event()

    def register(self) -> None:
        """Tell the GPU monitor what the replica is expected to use now."""
        saved, run = self._saved, self._saved.order.run
        if saved.process is None or not saved.order.gpus:
            self._gpus.occupants.pop(self._id, None)
            return
        asleep = saved.sleep_state == "asleep"
        # Until its wake begins, its full size would hide what other programs have taken.
        small = asleep or (saved.sleep_state == "waking" and self.waiting_for)
        declared = run.sleep.gpu_memory if small and run.sleep else run.gpu_memory or None
        self._gpus.occupants[self._id] = Occupant(
            saved.order.gpus, declared, asleep, self._find_pids, self._evicted.set
        )

    async def _find_pids(self) -> set[int]:
        entries = await self._context.lister.snapshot()
        return {each.pid for each in self._saved.tree.members(entries, self._saved.process)}

    def try_take_turn(self) -> tuple[str, str] | None:
        """Only replicas that share a device by size, or that sleep, take turns."""
        order = self._saved.order
        takes_turns = order.run.gpu_memory or order.run.sleep
        return self._gpus.turns.try_take(self._id, order.gpus if takes_turns else ())

    async def take_turn(self) -> None:
        with self._waiting():
            await self._wait_for_turn()

    def end_turn(self) -> None:
        self._gpus.turns.end(self._id)

    async def measure(self) -> None:
        if self._gpus.accounts.keys() & self._saved.order.gpus:
            await self._gpus.refresh()

    async def wait_for_room(self) -> Failure | None:
        """Wait until the replica has the turn and its memory is free, or return why it is not."""
        short_for_s, limit_s = 0.0, self._saved.order.start_timeout_s
        with self._waiting():
            while True:
                await self._wait_for_turn()
                began_s = time.monotonic()
                await self.measure()
                if not (shortage := self._shortage()):
                    return None
                # The memory may be that of a replica which needs the turn in order to stop.
                self.end_turn()
                device, description = shortage
                if short_for_s >= limit_s:
                    return Failure(
                        cause=f"waited {format_duration(limit_s)} for {description}",
                        remedy="`towpath status` shows what uses that device",
                    )
                self._wait_for(description)
                if short_for_s >= EVICT_SLEEPERS_AFTER_S and (suspect := self._suspect(device)):
                    suspect.evict()
                await asyncio.sleep(QUICK_POLL_S if short_for_s < RELEASE_S else SLOW_POLL_S)
                short_for_s += time.monotonic() - began_s

    async def until_evicted(self) -> Failure:
        """Return when this sleeper must stop, because a neighbour needs its memory."""
        self._evicted.clear()
        await self._evicted.wait()
        return Failure(
            cause="kept GPU memory while asleep that another replica needed",
            remedy="set sleep.gpu_memory to what it really keeps",
        )

    async def _wait_for_turn(self) -> None:
        while busy := self.try_take_turn():
            self._wait_for(f"its turn on GPU {busy[0]}, after {busy[1]}")
            await self._gpus.turns.next_end()

    def _shortage(self) -> tuple[str, str] | None:
        """A device that lacks room, and a description of the shortage for status."""
        run = self._saved.order.run
        for device in self._saved.order.gpus:
            if (account := self._gpus.accounts.get(device)) is None:
                continue
            if not run.gpu_memory and account.releasing:
                return device, f"GPU {device} to free the memory of its last replica"
            free, needed = self._available(device), 0
            # Only a replica with `gpu_memory` waits for memory that other programs use.
            if run.gpu_memory or self._suspect(device):
                needed = booked_memory(run, self._gpus.devices[device].memory or 0)
            if free + STEP < needed:
                sizes = format_size(needed), format_size(free // STEP * STEP)
                return device, f"{sizes[0]} on GPU {device}, where {sizes[1]} is free"
        return None

    def _available(self, device: str) -> int:
        """The free memory of a device, with what this replica itself has there."""
        account, sleep = self._gpus.accounts[device], self._saved.order.run.sleep
        kept = sleep.gpu_memory if sleep and self._saved.process else 0
        return account.free + account.use.replicas.get(self._id, kept)

    def measured_use(self) -> dict[str, int]:
        """By device, for those on which the driver names this replica's processes."""
        uses = self._gpus.use.items()
        return {gpu: use.replicas[self._id] for gpu, use in uses if self._id in use.replicas}

    def why_not_wake(self) -> Failure | None:
        """A server takes back all that it had before its sleep, which may be more than is booked.

        A wake that runs out of memory can leave a broken server that passes its check. A new start
        measures the device again.
        """
        for device, size in self._saved.awake_gpu_use.items():
            if device in self._gpus.accounts and self._available(device) + STEP < size:
                return Failure(
                    cause=f"cannot wake, as the {format_size(size)} that it had taken "
                    f"of GPU {device} are not free",
                    remedy="limit the server to $TOWPATH_GPU_SHARE",
                )
        return None

    def _suspect(self, device: str) -> Occupant | None:
        """A sleeper that keeps more than it declared, or whose use cannot be measured.

        The controller counts only declared sizes, so it would never stop that one. A replica
        without `gpu_memory` may need less than its share, so it suspects only measured ones.
        """
        if (account := self._gpus.accounts[device]).releasing:
            return None  # The missing memory is probably that of a replica which has just left.
        measured, sized = account.use.replicas, self._saved.order.run.gpu_memory > 0
        suspects = {
            name: each
            for name, each in self._gpus.occupants.items()
            if each.asleep and device in each.devices
            if (measured[name] > (each.declared or 0) if name in measured else sized)
        }
        if not suspects:
            return None
        return suspects[max(suspects, key=lambda name: measured.get(name, 0))]

    def _wait_for(self, description: str | None) -> None:
        if description != self.waiting_for:
            self.waiting_for = description
            self._changed()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._wait_for(None)

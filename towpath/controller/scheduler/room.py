"""The arithmetic of one node's GPUs, CPUs, memory and fixed ports."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from towpath.wire.gpus import SLEEPERS_SHARE

_UNSIZED_REMAINDER = 0.01
"""On a device of unknown size, a sleeping replica is taken to use this fraction."""
_MINOR_FOREIGN = 0.1
"""A device still counts as free while other programs, such as a desktop, use this fraction."""
_ROUNDING = 1e-9


class Footprint(NamedTuple):
    """What a replica takes. Its GPU figures apply to each of its devices."""

    devices: int = 0
    gpu_share: float = 0
    gpu_memory: int = 0
    cpus: float = 0
    memory: int = 0
    can_sleep: bool = False
    asleep: bool = False
    ports: tuple[int, ...] = ()
    """The ports that a replica has, or the fixed port that a new one needs."""

    @property
    def empty(self) -> bool:
        return not (self.devices or self.cpus or self.memory or self.ports)

    @property
    def shares_devices(self) -> bool:
        return self.devices > 0 and self.gpu_share < 1

    def sleeping(self, gpu_memory: int) -> "Footprint":
        """What the same replica takes while it sleeps."""
        return self._replace(gpu_share=0, gpu_memory=gpu_memory, cpus=0, asleep=True)


class Device(NamedTuple):
    """A GPU, and the parts of it that are taken. A part is a fraction of the whole device."""

    size: int | None = None
    unified: bool = False
    """The device uses the machine's memory."""
    foreign: float = 0
    """The part that other programs use."""
    awake: float = 0
    asleep: float = 0
    left_to_sleepers: float = 0

    def taken_with(self, footprint: Footprint) -> float:
        """The part that would be taken with one more awake replica. Above 1, it does not fit."""
        size, _, foreign, awake, asleep, left_to_sleepers = self
        if footprint.gpu_memory:
            return awake + asleep + foreign + footprint.gpu_memory / size if size else float("inf")
        if footprint.can_sleep and footprint.gpu_share == 1:
            left_to_sleepers = SLEEPERS_SHARE
        return awake + footprint.gpu_share + max(asleep - left_to_sleepers, 0)

    def is_crowded_for(self, footprint: Footprint) -> bool:
        """Whether other programs use some of the share that a replica without a size would get."""
        if self.foreign <= _MINOR_FOREIGN or footprint.gpu_memory:
            return False
        return self.taken_with(footprint) + self.foreign > 1 + _ROUNDING

    def plus(self, footprint: Footprint, sign: int) -> "Device":
        size, unified, foreign, awake, asleep, left_to_sleepers = self
        part = footprint.gpu_share
        if footprint.gpu_memory:
            unsized = _UNSIZED_REMAINDER if footprint.asleep else 1
            part = footprint.gpu_memory / size if size else unsized
        if footprint.asleep:
            asleep += sign * part
        else:
            awake += sign * part
        if footprint.can_sleep and footprint.gpu_share == 1:
            left_to_sleepers += sign * SLEEPERS_SHARE
        return Device(size, unified, foreign, awake, asleep, left_to_sleepers)


@dataclass(slots=True)
class Room:
    """What is free on a node."""

    cpus: float = 0
    memory: int = 0
    devices: dict[str, Device] = field(default_factory=dict)
    taken_ports: Counter[int] = field(default_factory=Counter)

    def copy(self) -> "Room":
        return Room(self.cpus, self.memory, self.devices.copy(), self.taken_ports.copy())

    def take(self, footprint: Footprint, gpus: Iterable[str], sign: int = 1) -> None:
        self.cpus -= sign * footprint.cpus
        self.memory -= sign * footprint.memory
        for port in footprint.ports:
            self.taken_ports[port] += sign
        for gpu in gpus:
            if device := self.devices.get(gpu):
                self.devices[gpu] = device.plus(footprint, sign)
                self.memory -= sign * footprint.gpu_memory * device.unified

    def give_back(self, footprint: Footprint, gpus: Iterable[str]) -> None:
        self.take(footprint, gpus, -1)

    def fit(self, footprint: Footprint, among: Collection[str] | None = None) -> list[str] | None:
        """The devices for a new replica, or None if it does not fit.

        The fullest devices are chosen, so that the others stay free for larger replicas. Those
        that other programs crowd come last.
        """
        if footprint.cpus and footprint.cpus > self.cpus + _ROUNDING:
            return None
        if footprint.ports and any(self.taken_ports[port] for port in footprint.ports):
            return None
        gpus: list[str] = []
        if footprint.devices:
            taken = self._fitting_devices(footprint, among)
            if len(taken) < footprint.devices:
                return None
            gpus = sorted(
                taken, key=lambda gpu: (self.devices[gpu].is_crowded_for(footprint), -taken[gpu])
            )[: footprint.devices]
        memory = self._memory_for(footprint, gpus)
        return None if memory and memory > self.memory else gpus

    def devices_lacking(self, footprint: Footprint) -> int:
        """At least this many must be freed. It is quick, as it counts only awake replicas."""
        lacking, share, memory = footprint.devices, footprint.gpu_share, footprint.gpu_memory
        for device in self.devices.values():
            part = memory / device.size if memory and device.size else share
            if device.awake + part <= 1 + 2 * _ROUNDING:
                lacking -= 1
        return lacking

    def is_crowded(self, footprint: Footprint, gpus: Iterable[str]) -> bool:
        return any(self.devices[gpu].is_crowded_for(footprint) for gpu in gpus)

    def looseness(self, footprint: Footprint, gpus: Collection[str]) -> tuple[int, float]:
        """How badly a replica packs on these devices: the free ones that it opens, and the part
        of them that it leaves over."""
        devices = [self.devices[gpu] for gpu in gpus]
        opened = sum(device.awake < _ROUNDING for device in devices)
        return opened, round(sum(1 - device.taken_with(footprint) for device in devices), 6)

    def shortage(self, footprint: Footprint) -> str:
        """Why a replica does not fit, in words that follow the node's name."""
        fitting = self._fitting_devices(footprint, None)
        if len(fitting) < footprint.devices:
            if footprint.devices > 1 and any(map(_is_mig, self.devices)):
                return (
                    f"is short of whole GPUs (needs {footprint.devices}, {len(fitting)} free; "
                    "a replica cannot span MIG instances)"
                )
            if footprint.gpu_memory and self.devices:
                return self._gpu_memory_shortage(footprint)
            needs = footprint.devices * (footprint.gpu_share or 1)
            return f"is short of GPUs (needs {needs:g}, {len(fitting)} of {len(self.devices)} free)"
        if footprint.cpus > max(self.cpus, 0) + _ROUNDING:
            return f"is short of CPUs (needs {footprint.cpus:g}, {max(self.cpus, 0):g} free)"
        memory = self._memory_for(footprint, list(fitting)[: footprint.devices])
        return f"is short of memory (needs {_gib(memory)}, {_gib(self.memory)} free)"

    def _gpu_memory_shortage(self, footprint: Footprint) -> str:
        sized = [device for device in self.devices.values() if device.size]
        if not sized:
            return "does not know the size of its GPUs (give its agent --gpus 0=24GiB)"
        free = [(d.size or 0) * (1 - d.awake - d.asleep - d.foreign) for d in sized]
        most = ", ".join(map(_gib, sorted(free, reverse=True)[: footprint.devices]))
        each = f" on each of {footprint.devices} GPUs" if footprint.devices > 1 else ""
        others = "; other programs use some" if any(device.foreign for device in sized) else ""
        needs = _gib(footprint.gpu_memory)
        return f"is short of GPU memory (needs {needs}{each}, {most} free{others})"

    def _fitting_devices(
        self, footprint: Footprint, among: Collection[str] | None
    ) -> Mapping[str, float]:
        return {
            gpu: taken
            for gpu, device in self.devices.items()
            if (taken := device.taken_with(footprint)) <= 1 + _ROUNDING
            and (among is None or gpu in among)
            # NCCL cannot join MIG instances, so a replica on several devices needs whole ones.
            and not (footprint.devices > 1 and _is_mig(gpu))
        }

    def _memory_for(self, footprint: Footprint, gpus: Iterable[str]) -> int:
        unified = sum(self.devices[gpu].unified for gpu in gpus)
        return footprint.memory + unified * footprint.gpu_memory


def _is_mig(gpu: str) -> bool:
    return gpu.startswith("MIG-")


def _gib(size: float) -> str:
    return f"{round(max(size, 0) / 2**30, 3):g}GiB"

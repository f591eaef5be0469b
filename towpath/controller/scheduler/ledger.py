"""The inventory as it would be after the decisions made so far in one plan."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from towpath.controller.scheduler.inputs import Demand, Inventory, NodeRoom, Occupant
from towpath.controller.scheduler.outputs import Placement
from towpath.controller.scheduler.room import Footprint, Room
from towpath.spec.run import Protocol

_REMEMBERED_FOOTPRINTS = 32


class Fit(NamedTuple):
    gpus: list[str]
    looseness: tuple[int, float]
    crowded: bool = False


_Fits = tuple[Fit | None, Fit | None]
"""How a replica fits on a node now, and once leaving replicas have gone."""


class Ledger:
    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.spoken_for: set[str] = set()
        """Replicas that the plan already evicts, wakes, or keeps for an app that waits."""
        self.earmarks: dict[str, set[str] | None] = {}
        """By node, the devices that are kept for an app that waits. None is the whole node."""
        self._rooms: dict[str, NodeRoom] = {}
        self._fits: dict[Footprint, dict[str, _Fits]] = {}
        self._added: Counter[str] = Counter()
        self._ports: defaultdict[str, set[int]] = defaultdict(set)

    def room(self, node: str) -> NodeRoom:
        return self._rooms.get(node) or self.inventory.room(node)

    def replica_count(self, node: str) -> int:
        return self.inventory.replica_count(node) + self._added.get(node, 0)

    def usable_devices(self, node: str, room: Room) -> Collection[str] | None:
        """The devices that are not earmarked, or None if the whole node is."""
        earmarked = self.earmarks.get(node, ())
        if earmarked is None:
            return None
        return room.devices.keys() - earmarked if earmarked else room.devices

    def fits(self, footprint: Footprint) -> Callable[[str], _Fits]:
        """A lookup by node. Its answers are remembered, since many apps have the same footprint."""
        if footprint not in self._fits and len(self._fits) >= _REMEMBERED_FOOTPRINTS:
            self._fits.clear()
        known = self._fits.setdefault(footprint, {})
        return lambda node: known.get(node) or known.setdefault(node, self._fit(node, footprint))

    def _fit(self, node: str, footprint: Footprint) -> _Fits:
        room = self.room(node)
        if room.soon.devices_lacking(footprint) > 0:
            return None, None
        usable = self.usable_devices(node, room.soon)
        if usable is None or (soon := room.soon.fit(footprint, usable)) is None:
            return None, None
        now = soon if room.now is room.soon else room.now.fit(footprint, usable)
        fits = [
            None
            if gpus is None
            else Fit(
                gpus, room.soon.looseness(footprint, gpus), room.soon.is_crowded(footprint, gpus)
            )
            for gpus in (now, soon)
        ]
        return fits[0], fits[1]

    def _forget_fits(self, node: str) -> None:
        for known in self._fits.values():
            known.pop(node, None)

    def free_ports(self, node: str, demand: Demand) -> dict[Protocol, int] | Protocol:
        """A port for each of the demand's protocols, or the protocol that has none.

        Whether a fixed port is free is not asked here. It is part of the replica's room.
        """
        ports: dict[Protocol, int] = {}
        for protocol in demand.protocols:
            if (port := demand.fixed_port(protocol)) is None:
                port = self.inventory.free_port(node, demand.app, protocol, self._ports[node])
            elif self.inventory.why_never_port(node, demand.app, port):
                port = None
            if port is None:
                return protocol
            ports[protocol] = port
        return ports

    def why_no_port(self, node: str, demand: Demand, protocol: Protocol) -> tuple[str, bool]:
        """The explanation, and whether a port will come free by itself."""
        if (port := demand.fixed_port(protocol)) is None:
            return self.inventory.why_no_port(node, protocol)
        return self.inventory.why_never_port(node, demand.app, port) or "", False

    def book(
        self, demand: Demand, placement: Placement, victims: Mapping[str, Occupant] = {}
    ) -> None:
        node = placement.node
        self._ports[node].update(placement.ports.values())
        self._added[node] += placement.wakes is None
        sleeper = next((each for each in demand.sleepers if each.id == placement.wakes), None)
        if sleeper:
            self.spoken_for.add(sleeper.id)
        if demand.footprint.empty:
            return
        self._forget_fits(node)
        if node not in self._rooms:
            room = self.inventory.room(node)
            self._rooms[node] = NodeRoom(room.now.copy(), room.soon.copy())
        room = self._rooms[node]
        for each in (room.now, room.soon):
            each.take(demand.footprint, placement.gpus)
            if sleeper:
                each.give_back(sleeper.footprint, sleeper.gpus)
        for replica, sleep in placement.evictions:
            victim = victims[replica]
            self.spoken_for.add(replica)
            room.soon.give_back(victim.footprint, victim.gpus)
            if sleep:
                room.soon.take(
                    victim.footprint.sleeping(victim.asleep_gpu_memory or 0), victim.gpus
                )

    def earmark(self, node: str, gpus: Collection[str], victims: Iterable[str]) -> None:
        """Keep room that cannot be vacated yet from the apps that began to wait later.

        Without this, small apps that take turns on a device could starve one that needs all of it.
        """
        self.spoken_for.update(victims)
        self._forget_fits(node)
        self.earmarks[node] = {*(self.earmarks.get(node) or ()), *gpus} if gpus else None

"""The inventory as it would be after the decisions made so far in one plan."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping

from towpath.config.app import Protocol
from towpath.controller.scheduler.inputs import Demand, Inventory, NodeRoom, Occupant
from towpath.controller.scheduler.outputs import Placement
from towpath.controller.scheduler.room import Room


class Ledger:
    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.spoken_for: set[str] = set()
        """Replicas that the plan already evicts, wakes, or keeps for an app that waits."""
        self.earmarks: dict[str, set[str] | None] = {}
        """By node, the devices that are kept for an app that waits. None is the whole node."""
        self._rooms: dict[str, NodeRoom] = {}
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

    def free_ports(self, node: str, demand: Demand) -> dict[Protocol, int] | Protocol:
        """A port for each of the demand's protocols, or the protocol that has none."""
        ports: dict[Protocol, int] = {}
        for protocol in demand.protocols:
            if (port := demand.fixed_port(protocol)) is None:
                port = self.inventory.free_port(node, demand.app, protocol, self._ports[node])
            elif port in self._ports[node] or self.inventory.why_not_port(node, demand.app, port):
                port = None
            if port is None:
                return protocol
            ports[protocol] = port
        return ports

    def why_no_port(self, node: str, demand: Demand, protocol: Protocol) -> tuple[str, bool]:
        """The explanation, and whether a port will come free by itself."""
        if (port := demand.fixed_port(protocol)) is None:
            return self.inventory.why_no_port(node, protocol)
        reason = self.inventory.why_not_port(node, demand.app, port)
        # If only this plan takes the port, the next plan can say who has it.
        return reason or (f"gives port {port} to another replica", True)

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
        self.earmarks[node] = {*(self.earmarks.get(node) or ()), *gpus} if gpus else None

"""Finds free room for an app's replicas. It spreads them over zones and nodes, then packs GPUs."""

import heapq
from collections import Counter
from collections.abc import Iterable

from towpath.controller.scheduler.inputs import Demand, Location
from towpath.controller.scheduler.ledger import Fit, Ledger
from towpath.controller.scheduler.outputs import Outlook, Placement, Unmet

_NAMED_NODES = 3

_Rank = tuple[int, bool, bool, tuple[int, float], int, str]
"""A node's replicas of this app, whether other programs crowd its devices, whether it is not
preferred, how loosely the replica would pack, its replicas of all apps, and its name. The lowest
wins."""


class Spread:
    """How many replicas of one app each zone and node has."""

    def __init__(self, locations: Iterable[Location]) -> None:
        self.in_zone: Counter[str] = Counter()
        self.on_node: Counter[str] = Counter()
        for location in locations:
            self.add(location)

    def add(self, location: Location, count: int = 1) -> None:
        self.in_zone[location.zone] += count
        self.on_node[location.node] += count

    def at(self, location: Location) -> tuple[int, int]:
        return self.in_zone[location.zone], self.on_node[location.node]


class FreeRoom:
    """Searches for one demand. With `soon`, the room of replicas that are leaving counts too."""

    def __init__(
        self, ledger: Ledger, demand: Demand, spread: Spread, *, soon: bool = False
    ) -> None:
        self._ledger, self._demand, self._spread, self._soon = ledger, demand, spread, soon
        self._fits = ledger.fits(demand.footprint)
        # A demand without GPUs mostly fits on the first node, so the others are not examined.
        eager = demand.footprint.devices > 0
        self._zones = {
            zone: [self._rank(node) for node in nodes if not eager or self._fit(node)]
            for zone, nodes in ledger.inventory.open_nodes(demand.nodes).items()
        }
        for heap in self._zones.values():
            heapq.heapify(heap)

    def best(self) -> Placement | None:
        """The caller may book the result, add it to the spread, and ask again."""
        while open_zones := [zone for zone, heap in self._zones.items() if heap]:
            zone = min(open_zones, key=lambda z: (self._spread.in_zone[z], self._zones[z][0]))
            heap = self._zones[zone]
            node = heap[0][-1]
            if (rank := self._rank(node)) != heap[0]:
                heapq.heapreplace(heap, rank)
            elif (fit := self._fit(node)) and isinstance(
                ports := self._ledger.free_ports(node, self._demand), dict
            ):
                return Placement(self._demand.revision, node, fit.gpus, ports)
            else:
                heapq.heappop(heap)
        return None

    def _fit(self, node: str) -> Fit | None:
        if self._demand.footprint.empty:
            return Fit([], (0, 0))
        return self._fits(node)[self._soon]

    def _rank(self, node: str) -> _Rank:
        demand = self._demand
        fit = self._fit(node) if demand.footprint.devices else None
        return (
            self._spread.on_node.get(node, 0),
            bool(fit and fit.crowded),
            node not in demand.nodes.preferred,
            fit.looseness if fit and demand.footprint.shares_devices else (0, 0),
            self._ledger.replica_count(node),
            node,
        )


def why_no_room(ledger: Ledger, demand: Demand) -> Unmet:
    """Explain a demand that neither free room nor any eviction can meet."""
    inventory = ledger.inventory
    for node in inventory.late_nodes(demand.nodes):
        # Its agent may only be restarting, which is no reason to refuse the requests that wait.
        if inventory.empty_room(node).fit(demand.footprint) is not None:
            return Unmet(f"node {node} is silent", Outlook.WHEN_IDLE)
    nodes = sorted(node for zone in inventory.open_nodes(demand.nodes).values() for node in zone)
    if not nodes:
        return Unmet(inventory.why_no_node(demand.nodes), Outlook.NEVER)
    reasons, outlook = [], Outlook.NEVER
    for node in nodes:
        if isinstance(protocol := ledger.free_ports(node, demand), str):
            reason, passing = ledger.why_no_port(node, demand, protocol)
            outlook = Outlook.SOON if passing else outlook
            reasons.append(f"{node} {reason}")
        elif port := next(
            filter(ledger.room(node).soon.taken_ports.get, demand.footprint.ports), 0
        ):
            holder = inventory.why_not_port(node, demand.app, port)
            # If only this plan takes the port, the next plan can say who has it.
            outlook = outlook if holder else Outlook.SOON
            reasons.append(f"{node} {holder or f'gives port {port} to another replica'}")
        elif len(reasons) < _NAMED_NODES:
            reasons.append(f"{node} {_shortage(ledger, node, demand)}")
    more = f"; and {len(nodes) - _NAMED_NODES} more" if len(nodes) > _NAMED_NODES else ""
    return Unmet("; ".join(reasons[:_NAMED_NODES]) + more, outlook)


def _shortage(ledger: Ledger, node: str, demand: Demand) -> str:
    """If the node is too small, say so, or the user would try to free room in vain."""
    room, empty = ledger.room(node).soon, ledger.inventory.empty_room(node)
    if room != empty and empty.fit(demand.footprint) is None:
        return f"{empty.shortage(demand.footprint)} even if all else leaves it"
    return room.shortage(demand.footprint)

"""Finds the node where making room for a replica costs least, and who must leave it.

Candidates are given up one by one, in the order of `victims.py`, until the replica fits on some
node. So no other node could do with a less valuable last victim. Then each victim that the
replica can do without is spared, beginning with the most valuable.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from towpath.controller.scheduler.inputs import Demand, Occupant
from towpath.controller.scheduler.ledger import Ledger
from towpath.controller.scheduler.outputs import Eviction, Outlook
from towpath.controller.scheduler.room import Room
from towpath.controller.scheduler.victims import Candidate


@dataclass(frozen=True)
class Vacancy:
    """Room that evictions would make."""

    node: str
    gpus: list[str]
    wakes: str | None
    victims: list[Candidate]
    """The most valuable first."""
    evictions: tuple[Eviction, ...]
    outlook: Outlook

    @property
    def cost(self) -> tuple[Outlook, int, bool]:
        worst = self.victims[0]
        return self.outlook, worst.priority, worst.in_use


class _Site:
    """One node, with the candidates on it that have been given up so far."""

    def __init__(
        self, demand: Demand, room: Room, usable: Collection[str], sleeper: Occupant | None
    ) -> None:
        self._footprint, self._sleeper = demand.footprint, sleeper
        self._room, self._usable = room.copy(), usable
        self._given_up: list[Candidate] = []
        if sleeper:
            self._room.give_back(sleeper.footprint, sleeper.gpus)
            self._usable = set(sleeper.gpus).intersection(usable)

    def give_up(self, candidate: Candidate) -> Vacancy | None:
        self._given_up.append(candidate)
        self._room.give_back(candidate.occupant.footprint, candidate.occupant.gpus)
        if self._room.fit(self._footprint, self._usable) is None:
            return None
        return self._fewest_victims(self._room.copy(), self._given_up, candidate.outlook)

    def _fewest_victims(
        self, vacated: Room, given_up: list[Candidate], outlook: Outlook
    ) -> Vacancy | None:
        room = vacated.copy()
        victims, evictions = [], []
        for candidate in reversed(given_up):
            if eviction := self._spare_if_possible(room, candidate.occupant):
                victims.append(candidate)
                evictions.append(eviction)
        if (gpus := room.fit(self._footprint, self._usable)) is None or not victims:
            return None
        if excess := _below_min(victims, outlook):
            vacated.take(excess.occupant.footprint, excess.occupant.gpus)
            others = [each for each in given_up if each is not excess]
            return self._fewest_victims(vacated, others, outlook)
        node, wakes = victims[0].occupant.node, self._sleeper.id if self._sleeper else None
        return Vacancy(node, gpus, wakes, victims, tuple(evictions), outlook)

    def _spare_if_possible(self, room: Room, occupant: Occupant) -> Eviction | None:
        """Put a replica back in the room: whole if the newcomer still fits, or else asleep."""
        if self._fits_beside(room, occupant):
            return None
        if occupant.asleep_gpu_memory is None:
            return Eviction(occupant.id, sleep=False)
        asleep = occupant._replace(
            footprint=occupant.footprint.sleeping(occupant.asleep_gpu_memory)
        )
        return Eviction(occupant.id, sleep=self._fits_beside(room, asleep))

    def _fits_beside(self, room: Room, occupant: Occupant) -> bool:
        room.take(occupant.footprint, occupant.gpus)
        fits = room.fit(self._footprint, self._usable) is not None
        if not fits:
            room.give_back(occupant.footprint, occupant.gpus)
        return fits


def _below_min(victims: list[Candidate], outlook: Outlook) -> Candidate | None:
    """A victim that would take its app below its `min`, together with the less valuable ones."""
    awake: Counter[str] = Counter()
    ready: Counter[str] = Counter()
    for victim in reversed(victims):
        condition = victim.occupant.condition
        if condition == "asleep":
            continue
        awake[victim.app] += 1
        if awake[victim.app] > victim.spare:
            return victim
        if condition == "ready" and outlook is Outlook.NOW:
            ready[victim.app] += 1
            if ready[victim.app] > victim.spare_ready:
                return victim
    return None


def cheapest_vacancy(
    ledger: Ledger,
    demand: Demand,
    ranked: Iterable[Candidate],
    nodes: Collection[str],
    sleeper: Occupant | None = None,
) -> Vacancy | None:
    """The best vacancy on these nodes for a new replica, or for waking `sleeper` where it is."""
    sites: dict[str, _Site | None] = {}
    for candidate in ranked:
        if (node := candidate.occupant.node) not in nodes or candidate.occupant == sleeper:
            continue
        if node not in sites:
            room = ledger.room(node).soon
            usable = ledger.usable_devices(node, room)
            sites[node] = None if usable is None else _Site(demand, room, usable, sleeper)
        if (site := sites[node]) and (vacancy := site.give_up(candidate)):
            if sleeper or isinstance(ledger.free_ports(node, demand), dict):
                return vacancy
            sites[node] = None
    return None

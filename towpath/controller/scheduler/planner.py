"""Makes one plan for all demands.

Demands are served by priority, then by urgency, then by how long they have waited. Each replica
gets the first of these that exists: room to wake one of its app's sleepers, free room, room that
leaving replicas will free, room that evictions make.
"""

from collections.abc import Iterable
from dataclasses import replace

from towpath.controller.scheduler.eviction import Vacancy, cheapest_vacancy
from towpath.controller.scheduler.free_room import FreeRoom, Spread, why_no_room
from towpath.controller.scheduler.inputs import Demand, Inventory, Location, Occupant, Urgency
from towpath.controller.scheduler.ledger import Ledger
from towpath.controller.scheduler.outputs import Decision, Outlook, Placement, Unmet
from towpath.controller.scheduler.victims import Policy

_NAMED_APPS = 3


def plan(inventory: Inventory, demands: Iterable[Demand]) -> dict[str, Decision]:
    """A decision for each app that has a demand, in the order in which they were made."""
    ledger = Ledger(inventory)
    decisions: dict[str, Decision] = {}
    spreads: dict[str, Spread] = {}
    for demand in sorted(demands, key=lambda each: (-each.priority, each.urgency, each.since)):
        if demand.app not in decisions:
            decisions[demand.app], spreads[demand.app] = Decision(), Spread(demand.staying)
        decision = decisions[demand.app]
        search = _Search(ledger, demand, spreads[demand.app])
        for _ in range(demand.count):
            found = search.place_one()
            if isinstance(found, Unmet):
                # An app is hopeless only if all its demands are. A canary gives it two.
                if not decision.unmet or found.outlook < decision.unmet.outlook == Outlook.NEVER:
                    decision.unmet = found
                break
            decision.placements.append(found)
    return decisions


def best_free_location(inventory: Inventory, demand: Demand) -> Location | None:
    """Where one new replica would go without waiting or evicting, if anywhere."""
    found = FreeRoom(Ledger(inventory), demand, Spread(demand.staying)).best()
    return Location(found.node, inventory.zone(found.node)) if found else None


def better_location(inventory: Inventory, demand: Demand, here: Location) -> Location | None:
    """A free location that spreads the app strictly better than its replica at `here` does."""
    others = list(demand.staying)
    others.remove(here)
    there, spread = (
        best_free_location(inventory, replace(demand, staying=tuple(others))),
        Spread(others),
    )
    return there if there and spread.at(there) < spread.at(here) else None


class _Search:
    """Places the replicas of one demand, one at a time, and books each in the ledger."""

    def __init__(self, ledger: Ledger, demand: Demand, spread: Spread) -> None:
        self._ledger, self._demand, self._spread = ledger, demand, spread
        self._free: dict[bool, FreeRoom] = {}

    def place_one(self) -> Placement | Unmet:
        for sleeper in self._sleepers():
            if placement := self._wake_in_free_room(sleeper):
                return self._book(placement)
        if self._demand.awaits_sleeper:
            return Unmet("its replica is falling asleep, and will be woken", Outlook.SOON)
        for soon in (False, True):
            if soon not in self._free:
                self._free[soon] = FreeRoom(self._ledger, self._demand, self._spread, soon=soon)
            if found := self._free[soon].best():
                return self._book(found)
        return self._make_room()

    def _sleepers(self) -> list[Occupant]:
        unclaimed = (s for s in self._demand.sleepers if s.id not in self._ledger.spoken_for)
        return sorted(unclaimed, key=lambda sleeper: self._spread.on_node[sleeper.node])

    def _wake_in_free_room(self, sleeper: Occupant) -> Placement | None:
        room = self._ledger.room(sleeper.node).soon.copy()
        room.give_back(sleeper.footprint, sleeper.gpus)
        usable = self._ledger.usable_devices(sleeper.node, room)
        if usable is None or room.fit(self._demand.footprint, {*sleeper.gpus} & {*usable}) is None:
            return None
        return Placement(self._demand.revision, sleeper.node, list(sleeper.gpus), {}, sleeper.id)

    def _make_room(self) -> Placement | Unmet:
        ledger, demand = self._ledger, self._demand
        if (vacancy := self._best_vacancy()) is None:
            if ledger.earmarks and self._could_fit_without_earmarks():
                return Unmet("apps that have waited longer come first", Outlook.SOON)
            return why_no_room(ledger, demand)
        if demand.urgency is Urgency.OPTIONAL:
            return Unmet("no app is evicted for a replica that nothing needs", Outlook.WHEN_IDLE)
        if vacancy.outlook is not Outlook.NOW:
            if vacancy.outlook is Outlook.SOON and demand.urgency is Urgency.NEEDED:
                ledger.earmark(
                    vacancy.node, vacancy.gpus, (each.replica for each in vacancy.evictions)
                )
            return _why_not_yet(demand, vacancy)
        ports = {} if vacancy.wakes else ledger.free_ports(vacancy.node, demand)
        assert isinstance(ports, dict)
        placement = Placement(
            demand.revision, vacancy.node, vacancy.gpus, ports, vacancy.wakes, vacancy.evictions
        )
        self._free.clear()  # The victims may free more than this replica takes.
        return self._book(placement, [each.occupant for each in vacancy.victims])

    def _best_vacancy(self) -> Vacancy | None:
        ledger, demand = self._ledger, self._demand
        if demand.footprint.empty:
            return None
        inventory, offers = ledger.inventory, ledger.inventory.offers()
        policy = Policy(inventory, demand, self._spread.on_node, ledger.spoken_for)
        vacancies = []
        for sleeper in self._sleepers():
            there = (offers[app] for app in inventory.apps_on(sleeper.node) if app in offers)
            ranked = policy.ranked(there)
            vacancies.append(cheapest_vacancy(ledger, demand, ranked, {sleeper.node}, sleeper))
        nodes = {node for zone in inventory.open_nodes(demand.nodes).values() for node in zone}
        ranked = policy.ranked(
            offers.values(), lambda node: ledger.room(node).soon.devices_lacking(demand.footprint)
        )
        vacancies.append(cheapest_vacancy(ledger, demand, ranked, nodes))
        # Of equal costs `min` takes the first, so a wake wins over a start.
        return min(filter(None, vacancies), key=lambda vacancy: vacancy.cost, default=None)

    def _could_fit_without_earmarks(self) -> bool:
        alone = plan(self._ledger.inventory, [replace(self._demand, count=1)])[self._demand.app]
        return alone.unmet is None or alone.unmet.outlook is not Outlook.NEVER

    def _book(self, placement: Placement, evicted: Iterable[Occupant] = ()) -> Placement:
        self._ledger.book(self._demand, placement, {each.id: each for each in evicted})
        self._spread.add(Location(placement.node, self._ledger.inventory.zone(placement.node)))
        return placement


def _why_not_yet(demand: Demand, vacancy: Vacancy) -> Unmet:
    protected = [victim for victim in vacancy.victims if victim.outlook]
    if not protected:
        return Unmet("an app would fall below its min until more of it has started", Outlook.SOON)
    reasons = list(dict.fromkeys(f"app {each.app} {each.protection.reason}" for each in protected))
    retry_at = min(each.protection.until for each in protected)
    # Requests for an app that has failed are refused, and not held until another falls idle.
    refused = demand.urgency is Urgency.RETRY and vacancy.outlook is Outlook.WHEN_IDLE
    return Unmet(
        f"on {vacancy.node}, {'; '.join(reasons[:_NAMED_APPS])}",
        Outlook.NEVER if refused else vacancy.outlook,
        retry_at,
        outranked=any(each.priority > demand.priority for each in protected),
    )

"""The eviction policy: whom a demand may evict, when, and in which order."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from towpath.controller.nodes.load import IN_USE_S
from towpath.controller.scheduler.inputs import (
    Demand,
    Inventory,
    Occupant,
    Offer,
    Urgency,
)
from towpath.controller.scheduler.outputs import Outlook


class Protection(NamedTuple):
    """Why a replica cannot be evicted yet."""

    outlook: Outlook
    until: float = math.inf
    """The first time at which it may end by waiting alone."""
    reason: str = ""
    """Words that follow the name of the replica's app."""


_NONE = Protection(Outlook.NOW)
_STARTING = Protection(Outlook.SOON, reason="has yet to start and serve its first requests")


class Candidate(NamedTuple):
    """A replica that a demand may evict. Candidates sort in the order in which they should go."""

    outlook: Outlook
    priority: int
    in_use: bool
    crowding: int
    """The newcomer's own replicas on the same node."""
    last: bool
    """Its app would be left without a replica, or with only a canary."""
    used_at: float
    smallness: tuple[float, int, int]
    """Among apps that are otherwise equal the largest goes first, so that the fewest go."""
    app: str
    running: int
    occupant: Occupant
    protection: Protection
    spare: int
    """How many of its app's awake replicas may go together."""
    spare_ready: int
    """How many of the ready ones may, before those that are starting have become ready."""


class Policy:
    """Judges replicas for one demand, whose app has `own` replicas on each node."""

    def __init__(
        self, inventory: Inventory, demand: Demand, own: Counter[str], spoken_for: Collection[str]
    ) -> None:
        self._demand, self._own, self._spoken_for = demand, own, spoken_for
        self._own_count = own.total()
        self._now, self._unheard_user = inventory.now, inventory.unheard_user
        self._by_app: dict[str, dict[str, Candidate]] = {}

    def ranked(
        self, offers: Iterable[Offer], devices_lacking: Callable[[str], int] = lambda node: 0
    ) -> Iterator[Candidate]:
        """The replicas that the demand may evict, now or later, in the order to give them up.

        A search mostly ends after a few. So an app waits in the heap as one entry that sorts
        before any of its replicas could, and its replicas come up with that entry. A node's
        replicas are judged only once those that have come up hold as many devices as it lacks.
        They then come late, but giving them up earlier could not have ended the search.
        """
        heap: list[tuple[Any, ...]] = [self._best_case(offer) for offer in offers]
        heapq.heapify(heap)
        lacking: dict[str, int] = {}
        unjudged: defaultdict[str, list[tuple[Offer, str]]] = defaultdict(list)
        while heap:
            if isinstance(entry := heapq.heappop(heap), Candidate):
                yield entry
                continue
            offer = entry[-1]
            for occupant in offer.occupants:
                node = occupant.node
                before = lacking[node] if node in lacking else devices_lacking(node)
                lacking[node] = left = before - len(occupant.gpus)
                unjudged[node].append((offer, occupant.id))
                if left <= 0:
                    for candidate in self._judged(unjudged.pop(node)):
                        heapq.heappush(heap, candidate)

    def _judged(self, replicas: Iterable[tuple[Offer, str]]) -> Iterator[Candidate]:
        for offer, replica in replicas:
            if offer.app not in self._by_app:
                self._by_app[offer.app] = {c.occupant.id: c for c in self._candidates(offer)}
            if candidate := self._by_app[offer.app].get(replica):
                yield candidate

    def _best_case(self, offer: Offer) -> tuple[Any, ...]:
        in_use, safe_until = offer.in_use(self._now), offer.all_safe_until
        return (
            Outlook.SOON if in_use and self._now < safe_until else Outlook.NOW,
            offer.priority,
            in_use and not offer.failing,
            0,
            len(offer.occupants) == 1 and not offer.failing,
            offer.used_at,
            offer.smallness,
            offer.app,
            -1,
            offer,
        )

    def _candidates(self, offer: Offer) -> Iterator[Candidate]:
        occupants = [each for each in offer.occupants if each.id not in self._spoken_for]
        conditions = [each.condition for each in occupants]
        awake, ready = len(conditions) - conditions.count("asleep"), conditions.count("ready")
        spare, spare_ready = awake - offer.floor, ready - offer.floor
        in_use, is_own = offer.in_use(self._now), offer.app == self._demand.app
        of_app = app_protection(self._demand, offer, awake - 1 > self._own_count, self._now)
        is_urgent = self._demand.urgency is Urgency.NEEDED and not is_own
        for occupant in occupants:
            condition = occupant.condition
            yields = is_urgent and load_yields(offer, occupant, self._demand.priority, self._now)
            if condition == "asleep":
                protection = of_app if offer.priority > self._demand.priority else _NONE
            elif spare <= 0 or (is_own and (offer.floor or not occupant.outgoing)):
                continue
            elif condition == "failed":
                protection = _NONE
            elif yields:
                protection = self._while_unheard(occupant)
            elif of_app.outlook:
                protection = of_app
            elif condition != "ready" or spare_ready <= 0:
                protection = _STARTING
            else:
                protection = self._while_in_use(offer, occupant, in_use)
            is_last = occupant.last_stable or awake - (condition != "asleep") < 1
            yield Candidate(
                protection.outlook,
                offer.priority,
                # An idle replica goes before a load, which could still prove its revision.
                yields or (in_use and condition != "failed"),
                self._own.get(occupant.node, 0),
                is_last and condition != "failed",
                offer.used_at,
                offer.smallness,
                offer.app,
                offer.running.get(occupant.id, 0),
                occupant,
                protection,
                spare,
                spare_ready,
            )

    def _while_in_use(self, offer: Offer, ready: Occupant, in_use: bool) -> Protection:
        if in_use and self._now < ready.safe_until:
            until = min(ready.safe_until, _idle_at(offer))
            return Protection(Outlook.SOON, until, "is in use, and within its min_uptime")
        return self._while_unheard(ready)

    def _while_unheard(self, occupant: Occupant) -> Protection:
        if node := self._unheard_user(occupant.id):
            # A proxy without an agent cannot hold the victim's requests, so they would fail.
            reason = f"may be in use through node {node}, which is silent"
            return Protection(Outlook.WHEN_IDLE, reason=reason)
        return _NONE


def load_yields(offer: Offer, occupant: Occupant, priority: int, now: float) -> bool:
    """Whether a replica that is not ready yet gives way to a needed one of this priority.

    A load that was asked for goes on beside its equals even if its client has left. Otherwise a
    model that loads for longer than its clients wait would never be loaded.
    """
    if occupant.condition == "retry":
        return True
    outranked = occupant.condition == "loading" and offer.priority < priority
    return (occupant.condition == "trial" or outranked) and not offer.in_use(now)


def app_protection(demand: Demand, offer: Offer, keeps_more: bool, now: float) -> Protection:
    """What protects all of an app's replicas from this demand, however long they have run.

    `keeps_more` says that after losing one, the app has more replicas than the demanding app had.
    """
    outranked = offer.priority < demand.priority
    is_fair = offer.priority == demand.priority and keeps_more
    is_lesser_need = demand.urgency is Urgency.EXTRA and not (outranked or is_fair)
    if not offer.in_use(now):
        if demand.urgency is Urgency.TRIAL and offer.priority > demand.priority:
            return Protection(Outlook.WHEN_IDLE, reason="has a higher priority")
        # An app that merely pauses between requests is not evicted for these.
        rested_at = offer.used_at + offer.min_uptime_s
        if (is_lesser_need or demand.urgency is Urgency.RETRY) and now < rested_at:
            return Protection(Outlook.WHEN_IDLE, rested_at, "was in use a moment ago")
        return _NONE
    if offer.priority > demand.priority:
        reason = "is in use, and has a higher priority"
    elif demand.urgency in (Urgency.TRIAL, Urgency.RETRY) or offer.app == demand.app:
        reason = "is in use"
    elif is_lesser_need:
        reason = "is in use, and has no replica to spare"
    else:
        return _NONE
    return Protection(Outlook.WHEN_IDLE, _idle_at(offer), reason)


def _idle_at(offer: Offer) -> float:
    return math.inf if offer.busy else offer.used_at + IN_USE_S

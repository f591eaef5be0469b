"""The eviction policy: whom a demand may evict, when, and in which order."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from towpath.controller.scheduler.inputs import IN_USE_S, Demand, Occupant, Offer, Urgency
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
    """Its app would be left without a replica."""
    used_at: float
    running: int
    smallness: tuple[float, int, int]
    """Among equals the largest goes first, so that the fewest go."""
    occupant: Occupant
    protection: Protection
    app: str
    spare: int
    """How many of its app's awake replicas may go together."""
    spare_ready: int
    """How many of the ready ones may, before those that are starting have become ready."""


def candidates(
    demand: Demand,
    offer: Offer,
    *,
    spoken_for: Collection[str],
    crowding: dict[str, int],
    replicas_kept: int,
    unheard_proxy: str | None,
    now: float,
) -> Iterator[Candidate]:
    """The replicas of one app that the demand may evict, now or later."""
    occupants = [each for each in offer.occupants if each.id not in spoken_for]
    conditions = [each.condition for each in occupants]
    awake, ready = len(conditions) - conditions.count("asleep"), conditions.count("ready")
    spare, spare_ready, in_use = awake - offer.floor, ready - offer.floor, offer.in_use(now)
    keeps_more = awake - 1 > replicas_kept
    of_app = _app_protection(demand, offer, keeps_more, now)
    outranks = in_use and offer.priority > demand.priority
    for occupant in occupants:
        condition = occupant.condition
        if condition == "asleep":
            protection = of_app if outranks else _NONE
        elif spare <= 0 or (offer.app == demand.app and (offer.floor or not occupant.outgoing)):
            continue
        elif condition == "failed":
            protection = _NONE
        elif of_app.outlook:
            protection = of_app
        elif condition == "starting" or spare_ready <= 0:
            protection = _STARTING
        elif in_use and now < occupant.safe_until:
            until = min(occupant.safe_until, _idle_at(offer))
            protection = Protection(Outlook.SOON, until, "is in use, and within its min_uptime")
        elif unheard_proxy:
            reason = f"may be in use through node {unheard_proxy}, which is silent"
            protection = Protection(Outlook.WHEN_IDLE, reason=reason)
        else:
            protection = _NONE
        footprint = occupant.footprint
        yield Candidate(
            protection.outlook,
            offer.priority,
            in_use and condition != "failed",
            crowding.get(occupant.node, 0),
            awake - (condition != "asleep") < 1 and condition != "failed",
            offer.used_at,
            offer.running.get(occupant.id, 0),
            (-footprint.devices * footprint.gpu_share, -footprint.gpu_memory, -footprint.memory),
            occupant,
            protection,
            offer.app,
            spare,
            spare_ready,
        )


def _app_protection(demand: Demand, offer: Offer, keeps_more: bool, now: float) -> Protection:
    """What protects all of an app's replicas from this demand, however long they have run.

    `keeps_more` says that after losing one, the app has more replicas than the demanding app had.
    """
    outranked = offer.priority < demand.priority
    is_fair = offer.priority == demand.priority and keeps_more
    if not offer.in_use(now):
        # A pause between an app's requests is no reason to give its room to another's extra one.
        rested_at = offer.used_at + offer.min_uptime_s
        if demand.urgency is Urgency.EXTRA and not (outranked or is_fair) and now < rested_at:
            return Protection(Outlook.WHEN_IDLE, rested_at, "was in use a moment ago")
        return _NONE
    if offer.priority > demand.priority:
        reason = "is in use, and has a higher priority"
    elif demand.urgency is Urgency.TRIAL or offer.app == demand.app:
        reason = "is in use"
    elif demand.urgency is Urgency.EXTRA and not (outranked or is_fair):
        reason = "is in use, and has no replica to spare"
    else:
        return _NONE
    return Protection(Outlook.WHEN_IDLE, _idle_at(offer), reason)


def _idle_at(offer: Offer) -> float:
    return math.inf if offer.busy else offer.used_at + IN_USE_S

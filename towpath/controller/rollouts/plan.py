"""Plans which replicas to start and to retire, to reach an app's wanted revisions and count."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property


@dataclass(slots=True)
class Member:
    """A replica that is not yet leaving. Not frozen, which would make each slow to build."""

    id: str
    revision: int
    ready: bool
    proven: bool
    """It has been ready for long enough to stand in for another."""
    node: str = ""
    zone: str = ""
    running: int = 0
    misplaced: bool = False
    """It must be replaced on another node."""
    outdated: bool = False
    """Its app has been restarted, so it is replaced like a replica of an old revision."""
    lost: bool = False


@dataclass(frozen=True)
class Goal:
    count: int
    wanted: Mapping[int, int]
    """Replicas by revision. A canary may make their sum one more than `count`."""
    surge: int
    unavailable: int
    stable: int | None = None
    stop_first: bool = False
    """No more than `count` replicas may have processes, even for a moment."""


@dataclass(frozen=True)
class Plan:
    goal: Goal
    start: list[int]
    """A revision for each replica to start."""
    retire: list[Member]
    keep: list[Member]
    outgoing: list[Member]
    """Unwanted replicas that must serve until their replacements are ready."""
    lingering: int

    @cached_property
    def complete(self) -> bool:
        proven = sum(member.proven for member in self.keep)
        return proven == sum(self.goal.wanted.values()) and not self.outgoing


def share_of(setting: int | str, count: int, *, round_up: bool) -> int:
    if isinstance(setting, int):
        return setting
    exact = int(setting.removesuffix("%")) * count / 100
    return math.ceil(exact) if round_up else math.floor(exact)


def _best_first(members: Sequence[Member]) -> list[Member]:
    """Sort by which to keep: ready before starting, busy before idle, then spread over nodes."""

    def worth(member: Member) -> tuple[bool, bool, bool]:
        return not member.ready, not member.proven, member.running == 0

    seen: Counter[tuple[str, str]] = Counter()

    def rank(kind: str, place: str) -> int:
        seen[kind, place] += 1
        return seen[kind, place]

    ordered = sorted(members, key=lambda member: (worth(member), -member.running, member.id))
    on_node = {member.id: rank("node", member.node) for member in ordered}
    ordered.sort(key=lambda member: (worth(member), on_node[member.id]))
    in_zone = {member.id: rank("zone", member.zone) for member in ordered}
    return sorted(ordered, key=lambda m: (worth(m), in_zone[m.id], on_node[m.id]))


def plan(goal: Goal, members: Sequence[Member], lingering: int = 0) -> Plan:
    """`lingering` replicas are on their way out, and still count toward the surge."""
    keep: list[Member] = []
    short: list[int] = []
    suitable = [m for m in members if not (m.misplaced or m.outdated or m.lost)]
    for revision, count in goal.wanted.items():
        fit = [member for member in suitable if member.revision == revision]
        keep += _best_first(fit)[:count] if len(fit) > count else fit
        short += [revision] * (count - len(fit))
    kept = {member.id for member in keep}
    extra = _best_first([member for member in members if member.id not in kept])[::-1]
    extra.sort(key=lambda m: (m.ready, not m.lost, m.revision == goal.stable, not m.misplaced))

    def moves(member: Member) -> bool:
        is_moving = member.revision in goal.wanted and (member.misplaced or member.lost)
        return is_moving and not goal.stop_first

    total = sum(goal.wanted.values())
    available = sum(member.proven for member in keep) + sum(member.ready for member in extra)
    retire: list[Member] = []
    outgoing: list[Member] = []
    for member in extra:
        # Only a change of revision may spend `unavailable`: a move always adds before it removes.
        if member.ready and available <= (
            total if moves(member) else goal.count - goal.unavailable
        ):
            outgoing.append(member)
        else:
            retire.append(member)
            available -= member.ready

    cap = goal.count + goal.surge
    if outgoing and all(map(moves, outgoing)):
        cap = max(cap, total + 1)
    present = len(keep) + sum(not member.lost for member in outgoing)
    leaving = lingering + sum(not member.lost for member in retire)
    room = max(cap - present - leaving, 0 if goal.stop_first else total - present, 0)
    return Plan(goal, short[:room], retire, keep, outgoing, lingering)

"""Sums over all gateways that the leader keeps in memory, outside its state."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping

from towpath.controller.state.records import SpentRecord
from towpath.wire.gateway import DAY_S, UNDER_WAY, Histogram, LimitUse, month_of

_MINUTE_S = 60
_PASSING = ("requests", *UNDER_WAY)
"""The members of `LimitUse` that each report replaces. The others only rise, and are stored."""
_STORED = ("tokens", "cost")


class SharedLimits:
    """Adds up how much of its limits each key has used, so that a node can learn of the others'.

    A node sends all of its own share in every report. Only the day's tokens and the month's cost
    are also stored, since they must still count when that node has gone.
    """

    def __init__(self, stored: Iterable[SpentRecord] = ()) -> None:
        self._first_day = 0
        self._by_agent: dict[str, Mapping[str, LimitUse]] = {}
        self._spent: dict[tuple[str, str, int], SpentRecord] = {}
        self._sums: defaultdict[str, defaultdict[str, Counter[int]]]
        self._sums = defaultdict(lambda: defaultdict(Counter))
        """By key, then by the member of `LimitUse`."""
        for record in stored:
            for member in _STORED:
                amount = getattr(record, member)
                self._raise_spent(record.agent_id, record.key_name, record.day, member, amount)

    def take(self, agent: str, use: Mapping[str, LimitUse]) -> list[SpentRecord]:
        """Returns what is to be stored."""
        raised = []
        for key, old in self._by_agent.pop(agent, {}).items():
            for member in _PASSING:
                if counts := getattr(old, member):
                    self._sums[key][member] -= Counter(counts)
        for key, new in use.items():
            for member in _PASSING:
                if counts := getattr(new, member):
                    self._sums[key][member].update(counts)
            for member in _STORED:
                for day, amount in getattr(new, member).items():
                    if self._raise_spent(agent, key, day, member, amount):
                        raised.append(self._spent[agent, key, day])
        if use:
            self._by_agent[agent] = use
        return raised

    def keep_only(self, agents: Container[str]) -> None:
        """Forget what other agents have under way. What they have spent still counts."""
        for agent in [agent for agent in self._by_agent if agent not in agents]:
            self.take(agent, {})

    def elsewhere(self, agent: str, wall: float) -> dict[str, LimitUse]:
        """By key: what all other nodes have used, as far as it can still count."""
        own, found = self._by_agent.get(agent, {}), {}
        # Another node's clock may be somewhat behind this one, so a minute more is sent.
        then = wall - _MINUTE_S
        if then // DAY_S > self._first_day:
            self._forget_before(int(then // DAY_S))
        first = self._first_stored | {"requests": int(then) - _MINUTE_S}
        for key, sums in self._sums.items():
            mine, others = own.get(key), {}
            for member, total in sums.items():
                left = total - Counter(self._own(agent, key, member, mine))
                if left := _since(first.get(member, then), left):
                    others[member] = left
            if others:
                found[key] = LimitUse(**others)
        return found

    def _own(self, agent: str, key: str, member: str, told: LimitUse | None) -> Mapping[int, int]:
        """An agent that has just started has yet to tell what it has. That still is its own."""
        if member in _PASSING or (told and getattr(told, member)):
            return getattr(told, member) if told else {}
        stored = (self._spent.get((agent, key, day)) for day in self._sums[key][member])
        return {record.day: getattr(record, member) for record in stored if record}

    @property
    def _first_stored(self) -> dict[str, int]:
        return {"tokens": self._first_day, "cost": month_of(self._first_day)}

    def _forget_before(self, day: int) -> None:
        self._first_day = day
        first = self._first_stored
        self._spent = {
            place: record
            for place, record in self._spent.items()
            if record.day >= first["cost" if record.cost else "tokens"]
        }
        for key, sums in list(self._sums.items()):
            for member in _STORED:
                sums[member] = _since(first[member], sums[member])
            if not any(sums.values()):
                del self._sums[key]

    def _raise_spent(self, agent: str, key: str, day: int, member: str, amount: int) -> bool:
        record = self._spent.get((agent, key, day))
        if (more := amount - (getattr(record, member) if record else 0)) > 0:
            record = record or SpentRecord(key_name=key, agent_id=agent, day=day, tokens=0)
            self._spent[agent, key, day] = record.but(**{member: amount})
            self._sums[key][member][day] += more
        return more > 0


def _since(first: float, counts: Mapping[int, int]) -> Counter[int]:
    return Counter({time: count for time, count in counts.items() if time >= first})


class HistogramTotals:
    """Each model's histogram over all gateways. It does not fall when a gateway ends."""

    def __init__(self) -> None:
        self.by_model: dict[str, Histogram] = {}
        self._counted: dict[str, dict[tuple[str, str], Histogram]] = {}
        """By node, then by counter and model."""

    def take(self, node: str, counters: Mapping[str, Mapping[str, Histogram]]) -> None:
        before = self._counted.pop(node, {})
        counted = {place: seen for place, seen in before.items() if place[0] in counters}
        for id_, by_model in counters.items():
            for model, latest in by_model.items():
                none = Histogram(counts=[0] * len(latest.counts), sum_s=0)
                old, total = counted.get((id_, model), none), self.by_model.get(model, none)
                if sum(latest.counts) > sum(old.counts):
                    columns = zip(total.counts, latest.counts, old.counts, strict=False)
                    self.by_model[model] = Histogram(
                        counts=[so_far + new - seen for so_far, new, seen in columns],
                        sum_s=total.sum_s + latest.sum_s - old.sum_s,
                    )
                    counted[id_, model] = latest
        if counted:
            self._counted[node] = counted

    def keep_only(self, models: Container[str], nodes: Container[str]) -> None:
        self.by_model = {model: each for model, each in self.by_model.items() if model in models}
        self._counted = {node: each for node, each in self._counted.items() if node in nodes}

"""Sums over all gateways that the leader keeps in memory, outside its state."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from towpath.controller.state.records import SpentRecord
from towpath.wire.gateway import DAY_S, FirstTokenTimes, LimitUse, UsageCounter

_MINUTE_S = 60


@dataclass
class _Sum:
    requests: Counter[int] = field(default_factory=Counter)
    tokens: Counter[int] = field(default_factory=Counter)
    under_way: Counter[int] = field(default_factory=Counter)


class SharedLimits:
    """Adds up how much of its limits each key has used, so that a node can learn of the others'.

    A node sends all of its own share in every report. Only the day's tokens are also stored, since
    they must still count when that node has gone.
    """

    def __init__(self, stored: Iterable[SpentRecord] = ()) -> None:
        self._first_day = 0
        self._by_agent: dict[str, Mapping[str, LimitUse]] = {}
        self._spent: dict[tuple[str, str, int], int] = {}
        self._sums: defaultdict[str, _Sum] = defaultdict(_Sum)
        for record in stored:
            self._raise_spent(record.agent_id, record.key_name, record.day, record.tokens)

    def take(self, agent: str, use: Mapping[str, LimitUse]) -> list[SpentRecord]:
        """Returns what is to be stored."""
        raised = []
        for key, old in self._by_agent.pop(agent, {}).items():
            self._sums[key].requests -= Counter(old.requests)
            self._sums[key].under_way -= Counter(old.under_way)
        for key, new in use.items():
            self._sums[key].requests.update(new.requests)
            self._sums[key].under_way.update(new.under_way)
            for day, tokens in new.tokens.items():
                if self._raise_spent(agent, key, day, tokens):
                    raised.append(SpentRecord(key_name=key, agent_id=agent, day=day, tokens=tokens))
        if use:
            self._by_agent[agent] = use
        return raised

    def elsewhere(self, agent: str, wall: float) -> dict[str, LimitUse]:
        """By key: what all other nodes have used, as far as it can still count."""
        own, found = self._by_agent.get(agent, {}), {}
        # Another node's clock may be somewhat behind this one, so a minute more is sent.
        then = wall - _MINUTE_S
        if then // DAY_S > self._first_day:
            self._forget_before(int(then // DAY_S))
        for key, total in self._sums.items():
            mine = own.get(key) or LimitUse()
            requests = _since(then - _MINUTE_S, total.requests - Counter(mine.requests))
            tokens = _since(then // DAY_S, total.tokens - Counter(mine.tokens))
            under_way = _since(then, total.under_way - Counter(mine.under_way))
            if requests or tokens or under_way:
                found[key] = LimitUse(requests=requests, tokens=tokens, under_way=under_way)
        return found

    def _forget_before(self, day: int) -> None:
        self._first_day = day
        self._spent = {place: tokens for place, tokens in self._spent.items() if place[2] >= day}
        for key, total in list(self._sums.items()):
            total.tokens = Counter(_since(day, total.tokens))
            if not (total.requests or total.tokens or total.under_way):
                del self._sums[key]

    def _raise_spent(self, agent: str, key: str, day: int, tokens: int) -> bool:
        if (more := tokens - self._spent.get((agent, key, day), 0)) > 0:
            self._spent[agent, key, day] = tokens
            self._sums[key].tokens[day] += more
        return more > 0


def _since(first: float, counts: Mapping[int, int]) -> dict[int, int]:
    return {time: count for time, count in counts.items() if time >= first}


class FirstTokenTotals:
    """Each model's histogram over all gateways. It does not fall when a gateway ends."""

    def __init__(self) -> None:
        self.by_model: dict[str, FirstTokenTimes] = {}
        self._counted: dict[str, dict[tuple[str, str], FirstTokenTimes]] = {}
        """By node, then by counter and model."""

    def take(self, node: str, counters: Mapping[str, UsageCounter]) -> None:
        before = self._counted.pop(node, {})
        counted = {place: times for place, times in before.items() if place[0] in counters}
        for id_, counter in counters.items():
            for model, times in counter.first_token.items():
                none = FirstTokenTimes(counts=[0] * len(times.counts), sum_s=0)
                old, total = counted.get((id_, model), none), self.by_model.get(model, none)
                if sum(times.counts) > sum(old.counts):
                    columns = zip(total.counts, times.counts, old.counts, strict=False)
                    self.by_model[model] = FirstTokenTimes(
                        counts=[so_far + new - seen for so_far, new, seen in columns],
                        sum_s=total.sum_s + times.sum_s - old.sum_s,
                    )
                    counted[id_, model] = times
        if counted:
            self._counted[node] = counted

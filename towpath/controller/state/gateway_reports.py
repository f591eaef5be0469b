"""What a leader has heard from gateways, and keeps in memory."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from towpath.wire.gateway import DAY_S, FirstTokenTimes, LimitUse, UsageCounter, UsageRow

_MINUTE_S = 60


@dataclass
class _Sum:
    requests: Counter[int] = field(default_factory=Counter)
    tokens: Counter[int] = field(default_factory=Counter)


class SharedLimits:
    """Adds up how much of its limits each key has used, so that a node can learn of the others'.

    A node sends all of its own share in every report, so none of this needs storing.
    """

    def __init__(self) -> None:
        self._by_node: dict[str, Mapping[str, LimitUse]] = {}
        self._sums: defaultdict[str, _Sum] = defaultdict(_Sum)

    def take(self, node: str, use: Mapping[str, LimitUse]) -> None:
        for key, old in self._by_node.pop(node, {}).items():
            self._sums[key].requests -= Counter(old.requests)
            self._sums[key].tokens -= Counter(old.tokens)
            if not (self._sums[key].requests or self._sums[key].tokens):
                del self._sums[key]
        for key, new in use.items():
            self._sums[key].requests.update(new.requests)
            self._sums[key].tokens.update(new.tokens)
        if use:
            self._by_node[node] = use

    def elsewhere(self, node: str, wall: float) -> dict[str, LimitUse]:
        """By key: what all other nodes have used, as far as it can still count."""
        own, found = self._by_node.get(node, {}), {}
        # Another node's clock may be somewhat behind this one, so a minute more is sent.
        first_second, first_day = wall - 2 * _MINUTE_S, (wall - _MINUTE_S) // DAY_S
        for key, total in self._sums.items():
            mine = own.get(key) or LimitUse()
            requests = total.requests - Counter(mine.requests)
            tokens = total.tokens - Counter(mine.tokens)
            use = LimitUse(
                requests={second: n for second, n in requests.items() if second >= first_second},
                tokens={day: n for day, n in tokens.items() if day >= first_day},
            )
            if use.requests or use.tokens:
                found[key] = use
        return found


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


@dataclass
class GatewayReports:
    limits: SharedLimits = field(default_factory=SharedLimits)
    first_token: FirstTokenTotals = field(default_factory=FirstTokenTotals)
    unstored: dict[tuple[str, str, str, str], UsageRow] = field(default_factory=dict)
    """The latest totals that may not be stored yet, by node, counter, key and model."""
    compact_at: float = 0

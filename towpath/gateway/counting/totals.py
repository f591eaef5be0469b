"""One worker's totals since it started."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass

from towpath.gateway.counting.reported import Tokens
from towpath.wire.gateway import HISTOGRAMS, NANO, UsageCounter


@dataclass
class _Row:
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    unmetered: int = 0
    estimated: int = 0
    cost: float = 0


@dataclass
class _Histogram:
    counts: list[int]
    sum_s: float = 0


class Totals:
    def __init__(self) -> None:
        self.changed = True
        """The owner clears this when it has saved a snapshot."""
        self._rows: defaultdict[tuple[str, str], _Row] = defaultdict(_Row)
        self._histograms: dict[str, dict[str, _Histogram]] = {name: {} for name in HISTOGRAMS}

    def count_request(self, key: str, model: str, *, metered: bool) -> None:
        row = self._rows[key, model]
        row.requests += 1
        row.unmetered += not metered
        self.changed = True

    def count_tokens(self, key: str, model: str, tokens: Tokens, cost: int) -> None:
        row = self._rows[key, model]
        row.input_tokens += tokens.input
        row.output_tokens += tokens.output
        row.cached_tokens += tokens.cached
        row.estimated += tokens.estimated
        if cost:
            row.cost = round(row.cost + cost / NANO, 9)
        self.changed = True

    def observe(self, name: str, model: str, value: float) -> None:
        bounds, by_model = HISTOGRAMS[name], self._histograms[name]
        if (histogram := by_model.get(model)) is None:
            histogram = by_model[model] = _Histogram([0] * (len(bounds) + 1))
        histogram.counts[bisect_left(bounds, value)] += 1
        histogram.sum_s += value
        self.changed = True

    def snapshot(self) -> UsageCounter:
        rows = [dict(vars(row), key=key, model=model) for (key, model), row in self._rows.items()]
        histograms = {
            name: {model: vars(each) for model, each in by_model.items()}
            for name, by_model in self._histograms.items()
        }
        return UsageCounter.model_validate({"rows": rows, **histograms})

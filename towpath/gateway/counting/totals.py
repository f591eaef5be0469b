"""One worker's totals since it started."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field

from towpath.gateway.counting.reported import Tokens
from towpath.wire.gateway import FIRST_TOKEN_BOUNDS_S, FirstTokenTimes, UsageCounter, UsageRow


@dataclass
class _Row:
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    unmetered: int = 0
    estimated: int = 0


@dataclass
class _Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(FIRST_TOKEN_BOUNDS_S) + 1))
    sum_s: float = 0


class Totals:
    def __init__(self) -> None:
        self.changed = True
        """The owner clears this when it has saved a snapshot."""
        self._rows: defaultdict[tuple[str, str], _Row] = defaultdict(_Row)
        self._first_token: defaultdict[str, _Histogram] = defaultdict(_Histogram)

    def count_request(self, key: str, model: str, *, metered: bool) -> None:
        row = self._rows[key, model]
        row.requests += 1
        row.unmetered += not metered
        self.changed = True

    def count_tokens(self, key: str, model: str, tokens: Tokens) -> None:
        row = self._rows[key, model]
        row.input_tokens += tokens.input
        row.output_tokens += tokens.output
        row.cached_tokens += tokens.cached
        row.estimated += tokens.estimated
        self.changed = True

    def count_first_token(self, model: str, seconds: float) -> None:
        histogram = self._first_token[model]
        histogram.counts[bisect_left(FIRST_TOKEN_BOUNDS_S, seconds)] += 1
        histogram.sum_s += seconds
        self.changed = True

    def snapshot(self) -> UsageCounter:
        rows, times = self._rows.items(), self._first_token.items()
        return UsageCounter(
            rows=[UsageRow(key=key, model=model, **vars(row)) for (key, model), row in rows],
            first_token={model: FirstTokenTimes(**vars(each)) for model, each in times},
        )

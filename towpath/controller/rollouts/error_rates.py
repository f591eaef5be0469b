"""Compares the share of errors of a new revision with that of the stable one."""

import math
from dataclasses import dataclass

from towpath.wire.report import Counts

MIN_REQUESTS = 20
"""No revision is rolled back on fewer requests than this."""
WARNING_PERCENT = 5.0
"""Stands in for `max_error_rate` when deciding whether to warn."""
_Z = 2.0
"""Standard deviations of chance to allow for. Each bound is then wrong about once in 40 times."""


@dataclass(frozen=True)
class Comparison:
    """Both counts are those since the rollout began, so that an outage counts against both."""

    new: Counts
    stable: Counts

    def looks_worse(self, percent: float) -> bool:
        """Whether the new rate exceeds the limit and the stable rate, with no test for chance."""
        return _rate(self.new) > max(percent / 100, _rate(self.stable))

    def is_worse(self, percent: float, min_requests: int = MIN_REQUESTS) -> bool:
        """Whether it is above both by more than chance explains."""
        if self.new.requests < min_requests:
            return False
        # With few requests, the stable rate's upper bound would be high enough to hide any fault.
        enough = self.stable.requests >= MIN_REQUESTS
        stable = _bound(self.stable, +_Z) if enough else _rate(self.stable)
        return _bound(self.new, -_Z) > max(percent / 100, stable)

    def describe(self, stable_revision: int) -> str:
        return (
            f"answered {self.new.errors} of {self.new.requests} requests with an error, against "
            f"{self.stable.errors} of {self.stable.requests} for revision {stable_revision}"
        )


def _rate(counts: Counts) -> float:
    # Errors can be ahead of requests, if some of them began before the count did.
    return min(counts.errors / counts.requests, 1) if counts.requests else 0


def _bound(counts: Counts, z: float) -> float:
    """One end of the Wilson score interval for the true share of errors."""
    n, rate = counts.requests, _rate(counts)
    spread = z * math.sqrt(rate * (1 - rate) / n + z * z / (4 * n * n))
    return (rate + z * z / (2 * n) + spread) / (1 + z * z / n)

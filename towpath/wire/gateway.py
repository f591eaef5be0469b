"""The keys that gateways check, and the usage that they count.

A gateway imports this module as it starts, so the module imports little.
"""

import hashlib
import time
from functools import lru_cache

from pydantic import Field

from towpath.wire.base import Wire

NO_KEY = ""
"""The key name under which requests are counted while the endpoint is open."""
HISTOGRAMS = {
    "first_token": (0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0),
    "token_rate": (1.0, 2.5, 5.0, 10.0, 20.0, 35.0, 50.0, 75.0, 100.0, 200.0, 500.0, 1000.0),
}
"""The bounds of each histogram of a `UsageCounter`."""
DAY_S = 86_400
NANO = 10**9
"""Budgets are counted in whole billionths of the currency, so that sums are exact."""
MAX_REVOKED = 10_000
"""How many revocations are remembered, so that restoring an older backup cannot undo them."""


def key_hash(secret: bytes) -> str:
    """A secret is long and random, so a fast hash protects it."""
    return hashlib.sha256(secret).hexdigest()


@lru_cache(maxsize=4)
def month_of(day: int) -> int:
    """The first day of the UTC month that has this one. Days are Unix seconds // `DAY_S`."""
    return day - time.gmtime(day * DAY_S).tm_mday + 1


def key_id(digest: str) -> str:
    """A short name for a key, from its `key_hash`. Unlike the key's name, it is never reused."""
    return digest[:16]


class KeyLimits(Wire):
    """What one key allows."""

    name: str
    models: list[str] | None = None
    """None allows every model."""
    expires_at: float | None = None
    requests_per_minute: int | None = None
    tokens_per_day: int | None = None
    budget_per_month: float | None = None
    max_concurrent: int | None = None
    priority: int = 0


class KeyGrant(KeyLimits):
    spent_before: dict[int, int] = Field({}, exclude_if=lambda spent: not spent)
    """By month, the cost that no node has counted against the budget, as the key had none yet."""
    tokens_before: dict[int, int] = Field({}, exclude_if=lambda tokens: not tokens)
    """Likewise by day, for `tokens_per_day`."""


class KeyRing(Wire):
    """The keys that open the endpoint."""

    required: bool = False
    """False until the first key is made."""
    grants: dict[str, KeyGrant] = {}
    """By `key_hash` of the secret. Revoked keys are left out."""
    revoked: list[str] = []
    """The `key_id` of each revoked key, oldest first."""
    version: tuple[int, int] = (0, 0)
    """The leader's term, and a number that rises within it. Keys reach a node in two ways, which
    may overtake each other."""

    def merged(self, known: "KeyRing") -> "KeyRing":
        """The keys to enforce after both: the newer one's, less those that either has revoked."""
        older, newer = (self, known) if self.version < known.version else (known, self)
        revoked = dict.fromkeys([*older.revoked, *newer.revoked])
        return KeyRing(
            required=older.required or newer.required,
            grants={d: grant for d, grant in newer.grants.items() if key_id(d) not in revoked},
            revoked=list(revoked)[-MAX_REVOKED:],
            version=newer.version,
        )


class LimitUse(Wire):
    """How much of its limits a key has used, on one node or on several."""

    requests: dict[int, int] = {}
    """Requests of the last minute, by the Unix second in which they came."""
    tokens: dict[int, int] = {}
    """Input and output tokens, by UTC day: Unix seconds // `DAY_S`."""
    under_way: dict[int, int] = Field({}, exclude_if=lambda tokens: not tokens)
    """Tokens set aside for running requests, by the Unix second until which that is believed."""
    cost: dict[int, int] = Field({}, exclude_if=lambda cost: not cost)
    """In `NANO`, by `month_of` the day."""
    cost_under_way: dict[int, int] = Field({}, exclude_if=lambda cost: not cost)
    running: dict[int, int] = Field({}, exclude_if=lambda requests: not requests)
    """These two are set aside as the tokens are."""


UNDER_WAY = ("under_way", "cost_under_way", "running")
"""What a running request holds of its key's limits."""


class UsageRow(Wire):
    key: str
    model: str
    requests: int = 0
    """Requests that were handed to the app, whatever their outcome."""
    input_tokens: int = 0
    """Includes the cached tokens, in every API."""
    output_tokens: int = 0
    cached_tokens: int = 0
    unmetered: int = 0
    """Those of `requests` that cost no tokens: errors, and requests that got no reply."""
    estimated: int = 0
    """Those of `requests` whose tokens the gateway had to count itself."""
    cost: float = 0
    """At the price that the model had when each request ran."""


class Histogram(Wire):
    counts: list[int]
    """One for each bound and one for larger values; not cumulative."""
    sum_s: float
    """The sum of the values, whatever their unit."""


class UsageCounter(Wire):
    """The totals of one gateway process since it started. They never fall."""

    rows: list[UsageRow] = []
    """A report leaves out those that the controller has had in this term, or that do not fit."""
    first_token: dict[str, Histogram] = {}
    """By model, the seconds from a whole request to the first output of its streamed reply."""
    token_rate: dict[str, Histogram] = {}
    """By model, the output tokens a second of each reply, once it no longer waited."""
    ended: bool = False
    """The process has ended, and these rows are its last. The agent deletes its copy once a report
    with this is answered, so the controller stores all of its rows before it answers."""


class GatewayReport(Wire):
    pids: list[int] = []
    """The workers that take new requests."""
    counters: dict[str, UsageCounter] = {}
    """By an id that is never reused. Every counter that the node still has is listed, so the
    controller may forget one that is missing."""
    limit_use: dict[str, LimitUse] = {}
    """What each key that has a limit has used on this node, by key name."""
    error: str | None = None

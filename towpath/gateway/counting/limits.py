"""A key's limits: requests in the last 60 seconds and at once, tokens in the UTC day, and cost in
the UTC month. Nothing here does I/O."""

from collections import Counter
from typing import NamedTuple

import msgspec

from towpath.gateway.errors import ApiError
from towpath.system.process import ProcessId
from towpath.wire.gateway import DAY_S, NANO, UNDER_WAY, KeyGrant, LimitUse, month_of

WINDOW_S = 60
UNDER_WAY_S = 10
"""Other nodes believe what is under way here for between once and twice this long."""

_NOTHING = LimitUse()
Held = list[tuple[ProcessId, int]]


class Share(NamedTuple):
    """What a running request holds of its key's limits. The names are those of `UNDER_WAY`."""

    under_way: int = 0
    """Tokens."""
    cost_under_way: int = 0
    running: int = 0


class KeyUse(msgspec.Struct):
    """Like `LimitUse`. This form is several times as fast to load and save."""

    format: int = 1
    requests: dict[int, int] = {}
    tokens: dict[int, int] = {}
    cost: dict[int, int] = {}
    under_way: Held = []
    cost_under_way: Held = []
    running: Held = []
    """These three have what each worker has set aside for its running requests."""


def is_limited(grant: KeyGrant) -> bool:
    return grant.requests_per_minute is not None or has_shares(grant)


def has_shares(grant: KeyGrant) -> bool:
    return bool(grant.tokens_per_day or grant.budget_per_month or grant.max_concurrent)


def admit(grant: KeyGrant, here: KeyUse, elsewhere: LimitUse | None, now: int) -> bytes:
    """Count one request in `here`, or raise the 429. Returns the `x-ratelimit` headers."""
    others, headers = elsewhere or _NOTHING, b""
    error = used_up(grant, here, others, now)
    if (limit := grant.requests_per_minute) is not None:
        here.requests = _recent(here.requests, now)
        there = _recent(others.requests, now)
        left = limit - sum(here.requests.values()) - sum(there.values())
        if left <= 0 and not error:
            wait_s = _wait_s(Counter(here.requests) + Counter(there), limit, now)
            error = _over_limit(grant, f"has made its {limit} requests a minute", wait_s)
        if not error:
            here.requests[now] = here.requests.get(now, 0) + 1
        last = max((*here.requests, *there), default=now - WINDOW_S)
        headers = _headers(b"requests", limit, left - (not error), last + WINDOW_S - now)
    if grant.tokens_per_day is not None:
        left = tokens_left(grant, here, others, now)
        headers += _headers(b"tokens", grant.tokens_per_day, left, DAY_S - now % DAY_S)
    if error:
        error.more_headers = headers
        raise error
    return headers


def _headers(name: bytes, limit: int, left: int, reset_s: int) -> bytes:
    form = (
        b"x-ratelimit-limit-%s: %d\r\nx-ratelimit-remaining-%s: %d\r\nx-ratelimit-reset-%s: %ds\r\n"
    )
    return form % (name, limit, name, max(left, 0), name, reset_s)


def used_up(grant: KeyGrant, here: KeyUse, elsewhere: LimitUse | None, now: int) -> ApiError | None:
    if grant.budget_per_month and _budget_left(grant, here, elsewhere, now) <= 0:
        message = (
            f"The key {grant.name} has spent its budget of {grant.budget_per_month:g} for this "
            "month; wait for the next, or ask for a higher budget."
        )
        wait_s = month_of(month_of(now // DAY_S) + 31) * DAY_S - now
        return ApiError(429, message, "insufficient_quota", retry_after_s=wait_s)
    if grant.tokens_per_day and tokens_left(grant, here, elsewhere, now) <= 0:
        cause = f"has used its {grant.tokens_per_day} tokens for today, which ends at midnight UTC"
        return _over_limit(grant, cause, DAY_S - now % DAY_S)
    return None


def must_wait(
    grant: KeyGrant, share: Share, here: KeyUse, elsewhere: LimitUse | None, now: int
) -> ApiError | None:
    """If the running requests may take all that is left: the error for when the wait is over.

    Raises the 429 if nothing is left whatever they take.
    """
    if error := used_up(grant, here, elsewhere, now):
        raise error
    lefts = (
        (tokens_left(grant, here, elsewhere, now), "may use all its tokens for today"),
        (_budget_left(grant, here, elsewhere, now), "may use all its budget"),
        (grant.max_concurrent or 0, f"fill its limit of {grant.max_concurrent} at once"),
    )
    for name, wanted, (left, what) in zip(UNDER_WAY, share, lefts, strict=True):
        if not wanted:
            continue
        left -= sum(n for until, n in getattr(elsewhere or _NOTHING, name).items() if until > now)
        if _sum(getattr(here, name)) >= left:
            setattr(here, name, _of_live_workers(getattr(here, name)))
        if _sum(getattr(here, name)) >= left:
            return _over_limit(grant, f"has running requests that {what}", 1)
    return None


def tokens_left(grant: KeyGrant, here: KeyUse, elsewhere: LimitUse | None, now: int) -> int:
    parts = here.tokens, (elsewhere or _NOTHING).tokens, grant.tokens_before
    return (grant.tokens_per_day or 0) - sum(part.get(now // DAY_S, 0) for part in parts)


def _budget_left(grant: KeyGrant, here: KeyUse, elsewhere: LimitUse | None, now: int) -> int:
    month, parts = month_of(now // DAY_S), (here.cost, (elsewhere or _NOTHING).cost)
    spent = sum(part.get(month, 0) for part in (*parts, grant.spent_before))
    return round((grant.budget_per_month or 0) * NANO) - spent


def spend(here: KeyUse, tokens: int, now: int, cost: int = 0) -> None:
    day = now // DAY_S
    if tokens:
        here.tokens = {day: here.tokens.get(day, 0) + tokens}
    if cost:
        here.cost = {month_of(day): here.cost.get(month_of(day), 0) + cost}


def reportable(use: KeyUse, now: int) -> LimitUse | None:
    day, until = now // DAY_S, (now // UNDER_WAY_S + 2) * UNDER_WAY_S
    members = {
        "requests": _recent(use.requests, now),
        "tokens": {when: count for when, count in use.tokens.items() if when == day},
        "cost": {when: cost for when, cost in use.cost.items() if when == month_of(day)},
    }
    for name in UNDER_WAY:
        if held := _sum(_of_live_workers(getattr(use, name))):
            members[name] = {until: held}
    return LimitUse(**members) if any(members.values()) else None


def forget_dead_workers(use: KeyUse) -> None:
    for name in UNDER_WAY:
        setattr(use, name, _of_live_workers(getattr(use, name)))


def _sum(held: Held) -> int:
    return sum(amount for _, amount in held)


def _of_live_workers(held: Held) -> Held:
    return [(worker, amount) for worker, amount in held if worker.alive]


def _recent(requests: dict[int, int], now: int) -> dict[int, int]:
    """The counts within the window. Those far in the future go too, in case the clock went back."""
    return {second: count for second, count in requests.items() if abs(now - second) < WINDOW_S}


def _wait_s(requests: Counter[int], limit: int, now: int) -> int:
    """The time until enough requests have left the window to make room for one."""
    counted = 0
    for second in sorted(requests, reverse=True):
        counted += requests[second]
        if counted >= limit:
            return second + WINDOW_S - now
    return WINDOW_S


def _over_limit(grant: KeyGrant, cause: str, wait_s: int) -> ApiError:
    message = f"The key {grant.name} {cause}; try again in {wait_s} s, or ask for a higher limit."
    return ApiError(429, message, "rate_limit_exceeded", retry_after_s=wait_s)

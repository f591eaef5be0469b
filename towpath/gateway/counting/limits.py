"""A key's limits: requests in the last 60 seconds, and tokens in the UTC day.

What a key has used on this node lies in one small file, which a worker locks while it counts.
So the count is shared by all workers, and outlasts each of them.
"""

import fcntl
import os
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from towpath.gateway.errors import ApiError
from towpath.system.process import ProcessId
from towpath.wire.gateway import DAY_S, KeyGrant, LimitUse, key_hash

WINDOW_S = 60
FILE_BYTES = 4096
"""A file is padded to this size, so it is overwritten in place, also on a full disk."""
UNDER_WAY_S = 10
"""Other nodes believe what is under way here for between once and twice this long."""

T = TypeVar("T")


class KeyUse(msgspec.Struct):
    """Like `LimitUse`. This form is several times as fast to load and save."""

    format: int = 1
    requests: dict[int, int] = {}
    tokens: dict[int, int] = {}
    under_way: list[tuple[ProcessId, int]] = []
    """The tokens that each worker has set aside for running requests."""


_decoder = msgspec.json.Decoder(KeyUse)


def is_limited(grant: KeyGrant) -> bool:
    return grant.requests_per_minute is not None or grant.tokens_per_day is not None


def admit(grant: KeyGrant, here: KeyUse, elsewhere: LimitUse | None, now: int) -> None:
    """Count one request in `here`, or raise the 429. A refused request is not counted."""
    if grant.tokens_per_day is not None and tokens_left(grant, here, elsewhere, now) <= 0:
        raise _all_used(grant, now)
    if (limit := grant.requests_per_minute) is not None:
        here.requests = _recent(here.requests, now)
        others = _recent(elsewhere.requests, now) if elsewhere else {}
        if sum(here.requests.values()) + sum(others.values()) >= limit:
            wait_s = _wait_s(Counter(here.requests) + Counter(others), limit, now)
            raise _over_limit(grant, f"has made its {limit} requests a minute", wait_s)
        here.requests[now] = here.requests.get(now, 0) + 1


def may_start(grant: KeyGrant, here: KeyUse, elsewhere: LimitUse | None, now: int) -> bool:
    """Whether tokens are left, whatever the running requests take. Raises the 429 if none are."""
    left = tokens_left(grant, here, elsewhere, now)
    if left <= 0:
        raise _all_used(grant, now)
    if elsewhere:
        left -= sum(tokens for until, tokens in elsewhere.under_way.items() if until > now)
    if sum(tokens for _, tokens in here.under_way) >= left:
        here.under_way = _of_live_workers(here)
    return sum(tokens for _, tokens in here.under_way) < left


def tokens_left(grant: KeyGrant, here: KeyUse, elsewhere: LimitUse | None, now: int) -> int:
    day = now // DAY_S
    used = here.tokens.get(day, 0) + (elsewhere.tokens.get(day, 0) if elsewhere else 0)
    return (grant.tokens_per_day or 0) - used


def spend(here: KeyUse, tokens: int, now: int) -> None:
    day = now // DAY_S
    here.tokens = {day: here.tokens.get(day, 0) + tokens}


def _of_live_workers(use: KeyUse) -> list[tuple[ProcessId, int]]:
    return [(worker, tokens) for worker, tokens in use.under_way if worker.alive]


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


def all_under_way(grant: KeyGrant) -> ApiError:
    return _over_limit(grant, "has running requests that may use all its tokens for today", 1)


def _all_used(grant: KeyGrant, now: int) -> ApiError:
    cause = f"has used its {grant.tokens_per_day} tokens for today, which ends at midnight UTC"
    return _over_limit(grant, cause, DAY_S - now % DAY_S)


def _over_limit(grant: KeyGrant, cause: str, wait_s: int) -> ApiError:
    message = f"The key {grant.name} {cause}; try again in {wait_s} s, or ask for a higher limit."
    return ApiError(429, message, "rate_limit_exceeded", retry_after_s=wait_s)


class LimitFiles:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._unsaved: dict[str, KeyUse] = {}
        """Keys whose file cannot be written. Each worker then counts them alone, in memory."""

    def update(self, key: str, change: Callable[[KeyUse], T]) -> T:
        """Load what the key has used, pass it to `change`, and save it unless that raises."""
        try:
            descriptor = os.open(self._path(key), os.O_RDWR | os.O_CREAT, 0o600)
        except OSError:
            return change(self._unsaved.setdefault(key, KeyUse()))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            use = self._unsaved.get(key) or _decode(os.read(descriptor, FILE_BYTES))
            result = change(use)
            self._unsaved[key] = use
            with suppress(OSError):
                os.pwrite(descriptor, msgspec.json.encode(use).ljust(FILE_BYTES), 0)
                del self._unsaved[key]
            return result
        finally:
            os.close(descriptor)

    def read(self, key: str, now: int) -> LimitUse | None:
        """For the agent's report. It takes no lock, so a stuck worker cannot stop the agent."""
        try:
            use = _decode(self._path(key).read_bytes())
        except OSError:
            return None
        requests = _recent(use.requests, now)
        tokens = {day: count for day, count in use.tokens.items() if day == now // DAY_S}
        reserved = sum(count for _, count in _of_live_workers(use))
        under_way = {(now // UNDER_WAY_S + 2) * UNDER_WAY_S: reserved} if reserved else {}
        if not (requests or tokens or under_way):
            return None
        return LimitUse(requests=requests, tokens=tokens, under_way=under_way)

    def keep_only(self, keys: Iterable[str]) -> None:
        for path in set(self._directory.iterdir()) - set(map(self._path, keys)):
            path.unlink()

    def _path(self, key: str) -> Path:
        return self._directory / key_hash(key.encode())[:32]


def _decode(data: bytes) -> KeyUse:
    """A new file is empty, and one that a power cut has damaged counts as new."""
    try:
        return _decoder.decode(data)
    except ValueError:
        return KeyUse()

"""Books requests and their tokens to a worker's totals and to their keys' limits."""

import asyncio
import os
import time
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path

from towpath.gateway import files
from towpath.gateway.counting import limits
from towpath.gateway.counting.limit_files import LimitFiles
from towpath.gateway.counting.limits import Share
from towpath.gateway.counting.reported import Tokens
from towpath.gateway.counting.totals import Totals
from towpath.gateway.errors import ApiError
from towpath.system.process import ProcessId
from towpath.wire.gateway import UNDER_WAY, KeyGrant, LimitUse

MAX_WAIT_S = 30.0
"""How long a request waits to learn whether its key's running requests leave it any tokens."""
LOOK_AGAIN_S = 0.02


class Accounts:
    """What all the requests of one worker share."""

    def __init__(self, directory: Path) -> None:
        self.totals = Totals()
        self._other_nodes = files.WatchedFile(directory / files.OTHER_NODES, files.OtherNodes)
        self._files = LimitFiles(directory / files.LIMITS)
        self._process = ProcessId.of(os.getpid())
        self._under_way = Counter[tuple[str, str]]()
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def admit(self, grant: KeyGrant) -> bytes:
        """Count a request against its key's limits, or raise the 429. Returns reply headers."""
        if not limits.is_limited(grant):
            return b""
        there, now = self._elsewhere(grant), int(time.time())
        return self._files.update(grant.name, lambda here: limits.admit(grant, here, there, now))

    async def reserve(self, grant: KeyGrant, share: Share, queue_timeout_s: float) -> None:
        """Set a share of the key's limits aside for a request, or raise the 429.

        If the requests under way may use all that is left, only their end can tell whether this one
        is within the limit. It then waits for that, behind the key's earlier requests.
        """
        attempt = partial(self._files.update, grant.name, partial(self._try_reserve, grant, share))
        with suppress(TimeoutError):
            wait_s = queue_timeout_s if grant.max_concurrent else MAX_WAIT_S
            async with asyncio.timeout(wait_s), self._turns[grant.name]:
                while attempt():
                    await asyncio.sleep(LOOK_AGAIN_S)
                return
        if error := attempt():
            raise error

    def spend(self, grant: KeyGrant, tokens: Tokens | None, cost: int, share: Share) -> bool:
        """Put what was used in the place of what was reserved. Returns whether any is left."""

        def change(here: limits.KeyUse) -> bool:
            self._change_under_way(grant, here, share, -1)
            count = tokens.input + tokens.output if tokens and grant.tokens_per_day else 0
            limits.spend(
                here, count, now := int(time.time()), cost if grant.budget_per_month else 0
            )
            return not limits.used_up(grant, here, self._elsewhere(grant), now)

        return not limits.has_shares(grant) or self._files.update(grant.name, change)

    def _try_reserve(self, grant: KeyGrant, share: Share, here: limits.KeyUse) -> ApiError | None:
        error = limits.must_wait(grant, share, here, self._elsewhere(grant), int(time.time()))
        if error is None:
            self._change_under_way(grant, here, share, 1)
        return error

    def _change_under_way(self, grant: KeyGrant, here: limits.KeyUse, by: Share, sign: int) -> None:
        for name, amount in zip(UNDER_WAY, by, strict=True):
            if amount and self._process:
                self._under_way[grant.name, name] += sign * amount
                others = [entry for entry in getattr(here, name) if entry[0] != self._process]
                own = self._under_way[grant.name, name]
                setattr(here, name, others + [(self._process, own)] * bool(own))

    def _elsewhere(self, grant: KeyGrant) -> LimitUse | None:
        return self._other_nodes.current().limit_use.get(grant.name)

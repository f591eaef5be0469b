"""Books requests and their tokens to a worker's totals and to their keys' limits."""

import asyncio
import os
import time
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

from towpath.gateway import files
from towpath.gateway.counting import limits
from towpath.gateway.counting.reported import Tokens
from towpath.gateway.counting.totals import Totals
from towpath.system.process import ProcessId
from towpath.wire.gateway import KeyGrant, LimitUse

MAX_WAIT_S = 30.0
"""How long a request waits to learn whether its key's running requests leave it any tokens."""
LOOK_AGAIN_S = 0.02


class Accounts:
    """What all the requests of one worker share."""

    def __init__(self, directory: Path) -> None:
        self.totals = Totals()
        self._other_nodes = files.WatchedFile(directory / files.OTHER_NODES, files.OtherNodes)
        self._files = limits.LimitFiles(directory / files.LIMITS)
        self._process = ProcessId.of(os.getpid())
        self._under_way = Counter[str]()
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def admit(self, grant: KeyGrant) -> None:
        """Count a request against its key's limits, or raise the 429."""
        if limits.is_limited(grant):
            elsewhere, now = self._elsewhere(grant), int(time.time())
            self._files.update(grant.name, lambda here: limits.admit(grant, here, elsewhere, now))

    async def reserve(self, grant: KeyGrant, tokens: int) -> None:
        """Set tokens aside for a request, or raise the 429.

        If the requests under way may use all that is left, only their end can tell whether this one
        is within the limit. It then waits for that, behind the key's earlier requests.
        """
        try:
            async with asyncio.timeout(MAX_WAIT_S), self._turns[grant.name]:
                while not self._files.update(grant.name, partial(self._try_reserve, grant, tokens)):
                    await asyncio.sleep(LOOK_AGAIN_S)
        except TimeoutError:
            raise limits.all_under_way(grant) from None

    def spend(self, grant: KeyGrant, tokens: Tokens | None, reserved: int = 0) -> bool:
        """Put what was used in the place of what was reserved. Returns whether any is left."""

        def change(here: limits.KeyUse) -> bool:
            self._change_under_way(grant, here, -reserved)
            limits.spend(here, tokens.input + tokens.output if tokens else 0, now)
            return limits.tokens_left(grant, here, self._elsewhere(grant), now) > 0

        now = int(time.time())
        return grant.tokens_per_day is None or self._files.update(grant.name, change)

    def _try_reserve(self, grant: KeyGrant, tokens: int, here: limits.KeyUse) -> bool:
        if may_start := limits.may_start(grant, here, self._elsewhere(grant), int(time.time())):
            self._change_under_way(grant, here, tokens)
        return may_start

    def _change_under_way(self, grant: KeyGrant, here: limits.KeyUse, by: int) -> None:
        self._under_way[grant.name] += by
        here.under_way = [entry for entry in here.under_way if entry[0] != self._process]
        if self._under_way[grant.name] and self._process:
            here.under_way.append((self._process, self._under_way[grant.name]))

    def _elsewhere(self, grant: KeyGrant) -> LimitUse | None:
        return self._other_nodes.current().limit_use.get(grant.name)

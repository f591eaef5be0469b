"""What all the requests of one worker share."""

import time
from pathlib import Path

from towpath.gateway import files, limits
from towpath.gateway.metering import Tokens
from towpath.gateway.spool import SpoolSpace
from towpath.gateway.upstream import Pool
from towpath.gateway.usage import Totals
from towpath.wire.gateway import KeyGrant


class Context:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.config = files.WatchedFile(directory / files.CONFIG, files.Config)
        self.pool = Pool(str(directory / self.config.current().return_socket))
        self.space = SpoolSpace(directory)
        self.totals = Totals()
        self._other_nodes = files.WatchedFile(directory / files.OTHER_NODES, files.OtherNodes)
        self._limits = limits.LimitFiles(directory / files.LIMITS)

    def admit(self, grant: KeyGrant) -> None:
        """Count a request against its key's limits, or raise the 429."""
        if limits.is_limited(grant):
            elsewhere, now = self._other_nodes.current().limit_use.get(grant.name), int(time.time())
            self._limits.update(grant.name, lambda here: limits.admit(grant, here, elsewhere, now))

    def count(self, grant: KeyGrant, model: str, tokens: Tokens | None) -> None:
        """Count a request that has ended."""
        self.totals.count_request(grant.name, model, tokens)
        if tokens and grant.tokens_per_day is not None:
            spent, now = tokens.input + tokens.output, int(time.time())
            self._limits.update(grant.name, lambda here: limits.spend(here, spent, now))

"""Reads an app's output, each time from where the last reading ended."""

import time
from collections import defaultdict, deque

from towpath.cli.output import note
from towpath.client.api import Api, path_of
from towpath.wire.report import FROM_START, LogLine, LogPage, LogQuery

ALL_LINES = 10_000


class LogReader:
    def __init__(self, api: Api, app: str, query: LogQuery) -> None:
        self._api, self._path, self._query = api, f"{path_of('app', app)}/logs", query
        self._silent: list[str] = []

    async def read(self) -> list[LogLine]:
        page = self._api.parse(LogPage, await self._api.read("POST", self._path, self._query))
        for node in sorted(set(page.unreachable) - set(self._silent)):
            note(f"Warning: {node} did not answer, so its lines are missing; see `towpath doctor`.")
        # A replica that the cursor does not name is new, and is wanted from its first line.
        unread = {replica: at for replica, at in self._query.cursor.items() if at == FROM_START}
        cursor = unread | page.cursor
        self._query = self._query.model_copy(update={"tail": ALL_LINES, "cursor": cursor})
        self._silent = page.unreachable
        return page.lines

    async def read_all(self, tail: int | None) -> list[LogLine]:
        """Each replica's last `tail` lines, or all. Unlike one page, this has no limit of size."""
        began = time.time()
        kept: defaultdict[str, deque[LogLine]] = defaultdict(lambda: deque(maxlen=tail))
        self._query = self._query.model_copy(update={"tail": 0})
        await self.read()
        self._query = self._query.model_copy(
            update={"cursor": dict.fromkeys(self._query.cursor, FROM_START)}
        )
        behind = set(self._query.cursor)
        while behind:
            before, lines = self._query.cursor, await self.read()
            for line in lines:
                kept[line.replica].append(line)
            behind = {r for r in behind if self._query.cursor.get(r, before[r]) != before[r]}
            behind -= {line.replica for line in lines if line.time > began}  # It is still written.
        return sorted((line for each in kept.values() for line in each), key=lambda line: line.time)

"""Reads the request log that this node's gateway workers write."""

import heapq
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from towpath.agent.logs.replica_log import ReplicaLog
from towpath.gateway.counting.request_log import Entry
from towpath.wire.request_log import LoggedRequest, RequestPage, RequestQuery

_PIECE_BYTES = 2**20
_FROM_THE_START = "0:0"
_decoder = msgspec.json.Decoder(Entry)


def read_requests(path: Path, node: str, query: RequestQuery) -> RequestPage:
    """This reads megabytes, so call it in a thread."""
    log, cursor = ReplicaLog(path), query.cursor.get(node, _FROM_THE_START)

    def matches() -> Iterator[Entry]:
        nonlocal cursor
        while True:
            lines, cursor = log.page(cursor, sys.maxsize, _PIECE_BYTES)
            if not lines:
                return
            for line in lines:
                with suppress(ValueError):  # A power cut may leave half a line.
                    if _is_wanted(entry := _decoder.decode(line.text), query):
                        yield entry

    # Asked for none, `nlargest` would read nothing, and the cursor would not reach the end.
    newest = heapq.nlargest(query.limit + 1, matches(), key=lambda entry: entry.at)[: query.limit]
    found = [LoggedRequest(**msgspec.structs.asdict(entry), node=node) for entry in newest]
    return RequestPage(requests=found, cursor={node: cursor})


def _is_wanted(entry: Entry, query: RequestQuery) -> bool:
    has_model = query.model in (None, entry.model, entry.served_by)
    return has_model and query.key in (None, entry.key) and entry.at >= (query.since or 0)

"""The publishing side: one document per key, and the polls that wait for it to change.

Nothing is queued for a subscriber. One that is slow or has vanished therefore delays nobody, and
costs only a future and a timer until its wait is over.
"""

import asyncio
import itertools
import json
import random
import re
import secrets
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Any

from towpath.longpoll.patch import Document, apply, diff, diff_members

MAX_WAIT_S = 300.0
WAIT_JITTER = 0.1
HISTORY_PATCHES = 128
HISTORY_PATCHES_OF_ONE = 8
"""For a key that names one app or node. There are thousands of those, with small snapshots."""
HISTORY_BYTES = 256 * 1024
CACHED_REPLIES = 16
MEMBERS_AT_ONCE = 500

_CURSOR = re.compile(r"([0-9a-f]+)-([0-9]{1,18})")


class PublisherClosed(Exception):
    """This publisher publishes no more; its subscribers should ask elsewhere."""


def _encode(value: Any) -> bytes:
    """No other thread runs during a call of `json.dumps`, so a large object is done in parts."""
    if _is_large(value):
        members = iter(value.items())
        starts = range(0, len(value), MEMBERS_AT_ONCE)
        parts = [_dumps(dict(itertools.islice(members, MEMBERS_AT_ONCE)))[1:-1] for _ in starts]
    elif isinstance(value, dict) and any(map(_is_large, value.values())):
        parts = [b"%b:%b" % (_dumps(name), _encode(member)) for name, member in value.items()]
    else:
        return _dumps(value)
    return b"{%b}" % b",".join(parts)


def _is_large(value: Any) -> bool:
    return isinstance(value, dict) and len(value) > MEMBERS_AT_ONCE


def _dumps(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


@dataclass
class _Feed:
    value: Document = field(default_factory=dict)
    position: int = 0
    """The number of this version. Position 0 always stands for the empty document."""
    history: deque[tuple[int, bytes]] = field(default_factory=deque)
    """Encoded patches, oldest first, each with the position that it applies to."""
    history_bytes: int = 0
    replies: dict[int | None, bytes] = field(default_factory=dict)
    """Encoded replies, by the position that the subscriber has. None is the key of the snapshot."""

    def advanced(self, patch: Document, position: int, most_patches: int) -> "_Feed":
        """The next version. This one stays as it is, for a poll that is reading it."""
        encoded, history = _encode(patch), self.history.copy()
        history.append((self.position, encoded))
        history_bytes = self.history_bytes + len(encoded)
        while len(history) > most_patches or history_bytes > HISTORY_BYTES:
            history_bytes -= len(history.popleft()[1])
        # The new value is made from the patch, so a snapshot always equals the sum of the deltas.
        return _Feed(apply(self.value, patch), position, history, history_bytes)

    def patches_since(self, position: int | None) -> list[bytes]:
        """The list is empty if the history does not reach back to that position."""
        return [patch for _, patch in dropwhile(lambda entry: entry[0] != position, self.history)]


class Publisher:
    """Documents by key. A key that was never published has the empty object.

    A cursor joins a random epoch to a counter that all keys share, so a cursor from another
    publisher or another key is never mistaken for a current one. Callers must not mutate what they
    pass in or get back. Any thread may publish, as long as each key has one writer at a time.
    """

    def __init__(self, cluster: str, term: int) -> None:
        self.cluster = cluster
        self.term = term
        self._epoch = secrets.token_hex(6)
        self._counter = itertools.count(1)
        self._feeds: dict[str, _Feed] = {}
        self._waiters: dict[str, set[asyncio.Future[None]]] = {}
        self._closed = False

    def update(self, key: str, members: Mapping[str, Any]) -> None:
        """Replace these top-level members, and keep the others. None deletes one."""
        self._publish(key, diff_members(self.value(key), members))

    def replace(self, key: str, value: Mapping[str, Any]) -> None:
        self._publish(key, diff(self.value(key), value))

    def remove(self, key: str) -> None:
        """Forget a key: it is empty and at position 0, as if it had never been published."""
        feed = self._feeds.pop(key, None)
        if feed is not None:
            self._wake(key)

    def value(self, key: str) -> Document:
        feed = self._feeds.get(key)
        return feed.value if feed else {}

    def position(self, key: str) -> int:
        """The key's version number, which rises with each change until the key is removed."""
        feed = self._feeds.get(key)
        return feed.position if feed else 0

    def cursor(self, key: str) -> str:
        return f"{self._epoch}-{self.position(key)}"

    def position_of(self, key: str, cursor: str | None) -> int | None:
        """None if the cursor is malformed, from another publisher, or ahead of this key."""
        match = _CURSOR.fullmatch(cursor or "")
        if match is None or match[1] != self._epoch:
            return None
        position = int(match[2])
        return position if position <= self.position(key) else None

    def waiters(self, key: str) -> int:
        return len(self._waiters.get(key, ()))

    @property
    def subscribers(self) -> int:
        return sum(map(len, self._waiters.values()))

    async def poll(self, key: str, cursor: str | None, wait_s: float, delta: bool) -> bytes:
        """The JSON reply, as soon as the key differs from what `cursor` names."""
        since = self.position_of(key, cursor)
        if since == self.position(key) and wait_s > 0 and not self._closed:
            # Jitter keeps subscribers that one change woke together from returning together.
            jitter = 1 - WAIT_JITTER * random.random()
            await self._wait(key, since, min(wait_s, MAX_WAIT_S) * jitter)
        if self._closed:
            raise PublisherClosed
        feed = self._feeds.get(key) or _Feed()
        return self._reply(feed, since if delta or since == feed.position else None)

    def close(self) -> None:
        self._closed = True
        for key in self._waiters:
            self._wake(key)

    def _publish(self, key: str, patch: Document) -> None:
        if patch:
            most = HISTORY_PATCHES_OF_ONE if "/" in key else HISTORY_PATCHES
            feed = (self._feeds.get(key) or _Feed()).advanced(patch, next(self._counter), most)
            if not feed.history:
                # The patch was too large to keep, so every subscriber will need the snapshot.
                self._reply(feed, None)
            self._feeds[key] = feed
            self._wake(key)

    def _wake(self, key: str) -> None:
        if waiters := tuple(self._waiters.get(key, ())):
            waiters[0].get_loop().call_soon_threadsafe(_answer, *waiters)

    async def _wait(self, key: str, since: int | None, wait_s: float) -> None:
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[None] = loop.create_future()
        timer = loop.call_later(wait_s, _answer, waiter)
        waiters = self._waiters.setdefault(key, set())
        waiters.add(waiter)
        try:
            if since == self.position(key):  # Another thread may just have published.
                await waiter
        finally:
            timer.cancel()
            waiters.remove(waiter)
            if not waiters:
                del self._waiters[key]

    def _reply(self, feed: _Feed, since: int | None) -> bytes:
        if (reply := feed.replies.get(since)) is not None:
            return reply
        if since == feed.position:
            reply = self._envelope(feed, b'"unchanged"')
        elif since is None:
            reply = self._envelope(feed, b'"snapshot","value":' + _encode(feed.value))
        elif patches := feed.patches_since(since):
            reply = self._envelope(feed, b'"delta","patches":[%b]' % b",".join(patches))
        else:
            return self._reply(feed, None)
        if len(feed.replies) >= CACHED_REPLIES:
            del feed.replies[next(cached for cached in feed.replies if cached is not None)]
        feed.replies[since] = reply
        return reply

    def _envelope(self, feed: _Feed, kind_and_content: bytes) -> bytes:
        cursor = f"{self._epoch}-{feed.position}"
        head = _encode({"cluster": self.cluster, "term": self.term, "cursor": cursor})
        return b'%b,"kind":%b}' % (head[:-1], kind_and_content)


def _answer(*waiters: asyncio.Future[None]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)

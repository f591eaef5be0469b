"""The subscribing side: follow one key through timeouts, restarts and changes of controller."""

import asyncio
import json
import random
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import reduce
from http import HTTPStatus
from typing import Self
from urllib.parse import quote

import aiohttp

from towpath.longpoll.patch import Document, apply

GRACE_S = 5.0
"""How much longer than its wait a poll may take before the controller counts as silent."""
BODY_TIMEOUT_S = 20.0
FIRST_RETRY_S = 0.05
LAST_RETRY_S = 1.0

# Each poll sets its own deadline, because the session's default could be shorter than its wait.
_CONNECT_ONLY = aiohttp.ClientTimeout(total=None, sock_connect=3)


class _Abandoned(Exception):
    """`Controllers.kick` has ended this poll, which should be sent again at once."""


class _Failure(Exception):
    def __init__(self, trouble: str, status: int | None = None) -> None:
        super().__init__(trouble)
        self.status = status


class Controllers:
    """The controllers' URLs, and the one in use. When it fails, all callers move to the next."""

    def __init__(self, urls: Sequence[str]) -> None:
        self.urls = list(urls)
        self.url = self.urls[0]
        self._polls: set[asyncio.Timeout] = set()

    def failed(self, url: str) -> None:
        """Move on to the next URL, unless another caller has already moved on from `url`."""
        if url == self.url:
            self.urls.append(self.urls.pop(0))
            self.url = self.urls[0]
            self.kick()

    def kick(self) -> None:
        """Abandon the polls in flight, which may wait on a dead connection, and send them again."""
        while self._polls:
            deadline = self._polls.pop()
            if not deadline.expired():
                deadline.reschedule(0)

    @asynccontextmanager
    async def _deadline(self, seconds: float) -> AsyncIterator[None]:
        deadline = asyncio.timeout(seconds)
        try:
            async with deadline:
                self._polls.add(deadline)
                yield
        except TimeoutError:
            if deadline not in self._polls:
                raise _Abandoned from None
            raise
        finally:
            self._polls.discard(deadline)


@dataclass(frozen=True)
class Update:
    value: Document
    """The whole document. It shares parts with earlier ones, so it must not be mutated."""
    changed: set[str] | None
    """The top-level members that were added, changed or removed; None after a snapshot."""
    cursor: str
    cluster: str
    term: int


class Subscription:
    """The versions of one key, for one reader. The session carries the token and TLS settings.

    `accept(cluster, term)` sees every reply first, and may return a reason to refuse it.
    `on_failure(trouble, status)` hears of each failed poll, and may raise to end the retries.
    """

    def __init__(
        self,
        session: aiohttp.ClientSession,
        controllers: Controllers,
        key: str,
        *,
        wait_s: float = 30,
        accept: Callable[[str, int], str | None] | None = None,
        on_failure: Callable[[str, int | None], None] = lambda trouble, status: None,
        query: Mapping[str, str] | None = None,
    ) -> None:
        self.key = key
        self.trouble: str | None = None
        """Why the last poll failed, as one sentence; None if it did not."""
        self.status: int | None = None
        """The last poll's HTTP status, if that was an error."""
        self._session = session
        self._controllers = controllers
        self._wait_s = wait_s
        self._accept, self._on_failure = accept, on_failure
        self._query = query or {}
        self._last: Update | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Update:
        return await self.next()

    async def next(self) -> Update:
        """Wait for the next version, for as long as it takes. Cancelling this loses nothing."""
        retry_s = FIRST_RETRY_S
        while True:
            url = self._controllers.url
            try:
                update = self._read(url, await self._fetch(url))
            except _Abandoned:
                continue
            except _Failure as failure:
                self._on_failure(str(failure), failure.status)
                self.trouble, self.status = str(failure), failure.status
                # A 403 is about this key and token, so another controller would not help.
                if failure.status != HTTPStatus.FORBIDDEN:
                    self._controllers.failed(url)
                await asyncio.sleep(retry_s * random.uniform(0.5, 1))
                retry_s = min(2 * retry_s, LAST_RETRY_S)
                continue
            self.trouble = self.status = None
            retry_s = FIRST_RETRY_S
            if update is not None:
                self._last = update
                return update

    async def _fetch(self, url: str) -> bytes:
        # After a failure the poll does not wait, so it shows at once if the controller is back.
        wait_s = self._wait_s if self._last and not self.trouble else 0
        query = {**self._query, "wait": f"{wait_s:g}", "delta": "1"}
        if self._last:
            query["cursor"] = self._last.cursor
        try:
            async with self._controllers._deadline(wait_s + GRACE_S):
                response = await self._session.get(
                    f"{url}/v1/watch/{quote(self.key)}",
                    params=query,
                    timeout=_CONNECT_ONLY,
                    allow_redirects=False,
                    raise_for_status=False,
                )
            async with response, self._controllers._deadline(BODY_TIMEOUT_S):
                body = await response.read()
        except TimeoutError:
            raise _Failure(f"{url} did not answer in time.") from None
        except (aiohttp.ClientError, OSError) as error:
            raise _Failure(f"Cannot reach {url} ({error}).") from None
        if response.status != HTTPStatus.OK:
            raise _Failure(_complaint(url, response.status, body), response.status)
        return body

    def _read(self, url: str, body: bytes) -> Update | None:
        """Turn a reply into an update, or into None if nothing has changed."""
        match reply := _parse(body):
            case {"cluster": str(cluster), "term": int(term), "cursor": str(cursor)}:
                if self._accept and (reason := self._accept(cluster, term)):
                    raise _Failure(reason)
                match reply:
                    case {"kind": "snapshot", "value": dict(value)}:
                        return Update(value, None, cursor, cluster, term)
                    case {"kind": "unchanged"} if self._last:
                        return None
                    case {"kind": "delta", "patches": list(patches)} if self._last and all(
                        isinstance(patch, dict) for patch in patches
                    ):
                        value = reduce(apply, patches, self._last.value)
                        return Update(value, set().union(*patches), cursor, cluster, term)
        raise _Failure(f"{url} did not answer like a Towpath controller; check the URL.")


def _parse(body: bytes) -> object:
    try:
        return json.loads(body)
    except ValueError:
        return None


def _complaint(url: str, status: int, body: bytes) -> str:
    match _parse(body):
        case {"error": str(sentence)}:
            return f"{url} answered {status}: {sentence}"
    return f"{url} answered {status}."

"""What all requests of a running proxy share: routes, counters and the client session."""

import asyncio
from collections.abc import Callable
from weakref import WeakValueDictionary

import aiohttp

from towpath.builtin.early_reply import keep_early_replies
from towpath.builtin.routing import RouteTable
from towpath.builtin.traffic import Traffic
from towpath.system.http import MAX_HEADER_BYTES
from towpath.system.tasks import wait_at_most
from towpath.wire.proxy import ProxyOptions, ServedGroup

IDLE_CONNECTION_S = 1
"""How long an idle connection to a replica is kept. uvicorn closes one after 5 s, and a POST that
is sent at that moment would fail."""
IDLE_TLS_CONNECTION_S = 10


class Context:
    def __init__(
        self, options: ProxyOptions, node: str, peer_address: str, notify: Callable[[], None]
    ) -> None:
        self.options, self.node, self.peer_address = options, node, peer_address
        self.notify = notify
        self.stopping = False
        self.table = RouteTable()
        self.traffic = Traffic()
        self.session = transparent_session(
            aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_CONNECTION_S)
        )
        self.single_use_session = transparent_session(
            aiohttp.TCPConnector(limit=0, force_close=True)
        )
        """Opens a new connection for each request."""
        self.tls_session = transparent_session(
            aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_TLS_CONNECTION_S)
        )
        self._changes: dict[str, asyncio.Event] = {}
        self._queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @property
    def draining(self) -> bool:
        return self.options.draining or self.stopping

    def home_of(self, route: ServedGroup) -> str | None:
        """The home proxy to forward a limited app's request to, unless that is this proxy."""
        return route.home if self.options.keys and route.home != self.peer_address else None

    def set_route(self, key: str, route: ServedGroup | None) -> None:
        self.table.set(key, route)
        self.wake(key)

    def queue(self, key: str) -> asyncio.Lock:
        """The route's first waiting request holds this lock, and the others get it in order."""
        return self._queues.setdefault(key, asyncio.Lock())

    def wake(self, key: str) -> None:
        if change := self._changes.pop(key, None):
            change.set()

    async def route_changed(self, key: str, timeout_s: float) -> None:
        """Return when this route changes or gets a free slot, or else after the timeout."""
        await wait_at_most(timeout_s, self._changes.setdefault(key, asyncio.Event()).wait())


def transparent_session(connector: aiohttp.BaseConnector) -> aiohttp.ClientSession:
    """A session that adds no headers, keeps no cookies, decompresses nothing and never retries."""
    keep_early_replies(connector)
    session = aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        max_field_size=MAX_HEADER_BYTES,
    )
    # aiohttp would send a PUT or DELETE again after a lost connection, and has no public switch.
    session._retry_connection = False
    return session

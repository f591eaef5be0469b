"""What the apps of one open client share: sessions, tasks, the key and the feeds."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from towpath.client.api import Api, path_of
from towpath.client.app_cache import AppCache
from towpath.client.errors import ApiError, TowpathError
from towpath.client.http import node_session
from towpath.client.selection import Selection
from towpath.longpoll.client import Subscription
from towpath.system.tasks import wait_at_most
from towpath.wire.api import Done
from towpath.wire.status import ClientKey
from towpath.wire.targets import LOAD, NODES, TARGET_GROUPS, Peer, TargetGroup

Document = dict[str, Any]


class Connection:
    def __init__(self, api: Api) -> None:
        self.api = api
        self.session = node_session()
        self.releases: set[asyncio.Task[None]] = set()
        """The tasks that are giving slots back. `close` waits for them."""
        self.selections: set[Selection] = set()
        """The selections that have not been released."""
        self.nodes: dict[str, Peer] | None = None
        self.closed = False
        self._client_key = ClientKey(key="")
        self._cluster: str | None = None
        self._subscriptions: list[Subscription] = []
        self._not_understood: str | None = None
        self._caches: dict[str, AppCache] = {}
        self._following: list[asyncio.Task[None]] = []
        self._waking: dict[str, asyncio.Task[None]] = {}
        self._joining = asyncio.Lock()
        self._updated = asyncio.Event()

    async def cache(self, app: str) -> AppCache:
        """The first call contacts the controller, so it raises for a wrong URL or token."""
        async with self._joining:
            if not self._client_key.key:
                self._client_key = await self.api.client_key()
                self._subscribe(NODES, self._take_nodes)
        if app not in self._caches:
            cache = AppCache(time.monotonic)
            self._subscribe(f"{TARGET_GROUPS}/{app}", cache.take_groups)
            self._subscribe(f"{LOAD}/{app}", cache.take_load)
            self._caches[app] = cache
        return self._caches[app]

    def key_for(self, group: TargetGroup) -> str:
        """The key that reserves and pins this group's targets. Raises if the token has none."""
        key = self._client_key.models_key if group.closed_to_readers else self._client_key.key
        if key is None:
            why = (
                "whose models need a key; send the request to the endpoint with a key"
                if group.needs_key
                else "which is internal; call it from an app that links to it"
            )
            raise ApiError(
                f"A reader's token cannot choose replicas of {group.app_name}, {why}, "
                "or use an admin token.",
                403,
            )
        return key

    def ca_for(self, peer: Peer) -> str | None:
        """The CA to verify this node with, if it is to be called with TLS."""
        return self._client_key.ca if peer.tls else None

    def wake(self, app: str) -> None:
        """Tell the controller that someone waits for this app, at most once a second."""
        if app not in self._waking:
            self._waking[app] = asyncio.create_task(self._wake(app))

    async def _wake(self, app: str) -> None:
        with suppress(TowpathError):
            await self.api.change(Done, "POST", f"{path_of('app', app)}/wake")
        await asyncio.sleep(1)
        del self._waking[app]

    def _subscribe(self, key: str, take: Callable[[Document], None]) -> None:
        subscription = self.api.subscribe(key, accept=self._accept)
        self._subscriptions.append(subscription)
        self._following.append(asyncio.create_task(self._follow(subscription, take)))

    @property
    def trouble(self) -> str | None:
        """Why the cached feeds may be out of date."""
        troubles = (subscription.trouble for subscription in self._subscriptions)
        return self._not_understood or next(filter(None, troubles), None)

    async def wait_for_update(self, timeout_s: float) -> None:
        """Wait until a feed has changed, or for this long."""
        await wait_at_most(timeout_s, self._updated.wait())

    async def close(self) -> None:
        self.closed = True
        try:
            for selection in list(self.selections):
                selection._close()
            for task in (endless := [*self._following, *self._waking.values()]):
                task.cancel()
            await asyncio.gather(*endless, *self.releases, return_exceptions=True)
        finally:
            await self.session.close()

    async def _follow(self, subscription: Subscription, take: Callable[[Document], None]) -> None:
        async for update in subscription:
            try:
                take(update.value)
            except ValidationError:
                self._not_understood = (
                    f"The feed {subscription.key} is not understood; upgrade this client."
                )
            updated, self._updated = self._updated, asyncio.Event()
            updated.set()

    def _accept(self, cluster: str, term: int) -> str | None:
        """Refuse the feeds of another cluster.

        A controller that has lost its state starts a new, empty one, while the apps still run.
        """
        self._cluster = self._cluster or cluster
        if cluster != self._cluster:
            return "The controller now leads another cluster; open a new Client."
        return None

    def _take_nodes(self, document: Document) -> None:
        self.nodes = {name: Peer.model_validate(peer) for name, peer in document.items()}

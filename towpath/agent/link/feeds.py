"""Follows the three documents that the controller publishes for a node."""

import asyncio
from collections.abc import Callable

import aiohttp
from pydantic import ValidationError

from towpath.agent.link.view import View
from towpath.agent.wakeup import Trouble
from towpath.longpoll.client import Endpoints, Subscription, Update
from towpath.wire.targets import ASSIGNMENT, NODES, TARGET_GROUPS


class Feeds:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        endpoints: Endpoints,
        node: str,
        view: View,
        *,
        admit: Callable[[str, int], str | None],
        admitted: asyncio.Event,
        on_groups: Callable[[], None],
        on_nodes: Callable[[], None],
        on_assignment: Callable[[], None],
    ) -> None:
        self.caught_up = asyncio.Event()
        """Each document has come from a controller since this agent started."""
        self._session, self._endpoints, self._view = session, endpoints, view
        self._admit, self._admitted = admit, admitted
        self._orders = f"{ASSIGNMENT}/{node}"
        self._listeners = {TARGET_GROUPS: on_groups, NODES: on_nodes, self._orders: on_assignment}
        self._awaited = set(self._listeners)
        self._troubles = {
            key: Trouble("feed not understood", "feed understood") for key in self._listeners
        }

    @property
    def trouble(self) -> str | None:
        return next((t.sentence for t in self._troubles.values() if t.sentence), None)

    async def run(self) -> None:
        if self._view.membership.cluster is None:
            await self._admitted.wait()  # A node joins a cluster by its report, never by a feed.
        async with asyncio.TaskGroup() as tasks:
            for key in self._listeners:
                tasks.create_task(self._follow(key))

    async def _follow(self, key: str) -> None:
        while True:
            if key == self._orders:
                await self._admitted.wait()
            async for update in Subscription(
                self._session, self._endpoints, key, accept=self._admit
            ):
                if key == self._orders and not self._admitted.is_set():
                    break  # These may be the orders of another machine with this node's name.
                self._take(key, update)

    def _take(self, key: str, update: Update) -> None:
        try:
            if key == TARGET_GROUPS:
                self._view.take_groups(update.value, update.changed, update.cursor)
            elif key == NODES:
                self._view.take_nodes(update.value)
            elif update.value:
                self._view.take_assignment(update.value)
            else:
                return  # The controller does not know this node, which is no order to stop.
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            self._troubles[key].note(
                f"This agent does not understand {field} in the controller's {key}, and keeps "
                "its last state; upgrade it to the controller's release."
            )
            return
        self._troubles[key].clear()
        self._listeners[key]()
        self._awaited.discard(key)
        if not self._awaited:
            self.caught_up.set()

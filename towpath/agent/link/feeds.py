"""Follows the three documents that the controller publishes for a node, and updates the view."""

import asyncio
from collections.abc import AsyncIterator

from pydantic import ValidationError

from towpath.agent.link.connection import Connection
from towpath.agent.wakeup import Trouble
from towpath.longpoll.client import Subscription, Update
from towpath.wire.targets import ASSIGNMENT, NODES, TARGET_GROUPS


class Feeds:
    def __init__(self, connection: Connection) -> None:
        self.caught_up = asyncio.Event()
        """Set once every document has come from a controller since this agent started."""
        self.assignment_key = f"{ASSIGNMENT}/{connection.node}"
        self._connection, self._view = connection, connection.view
        self._awaited = {TARGET_GROUPS, NODES, self.assignment_key}
        self._troubles = {
            key: Trouble("feed not understood", "feed understood") for key in sorted(self._awaited)
        }

    @property
    def trouble(self) -> str | None:
        return next((t.sentence for t in self._troubles.values() if t.sentence), None)

    async def changes(self, key: str) -> AsyncIterator[None]:
        """Yield each time that the view has taken in a new version of this document."""
        link = self._connection
        query = {"node": link.node} if key == TARGET_GROUPS else None
        if self._view.membership.cluster is None:
            await link.admitted.wait()  # A node joins a cluster by its report, never by a feed.
        while True:
            if key == self.assignment_key:
                await link.admitted.wait()
            async for update in Subscription(
                link.session, link.controllers, key, accept=link.accept_controller, query=query
            ):
                if key == self.assignment_key and not link.admitted.is_set():
                    break  # The assignment may be meant for another machine with this node's name.
                if self._take(key, update):
                    yield

    def _take(self, key: str, update: Update) -> bool:
        try:
            if key == TARGET_GROUPS:
                self._view.take_groups(update.value, update.changed, update.cursor)
            elif key == NODES:
                self._view.take_nodes(update.value)
            elif update.value:
                self._view.take_assignment(update.value)
            else:
                # An empty assignment means that the controller does not know this node, and is
                # not an order to stop anything.
                return False
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            self._troubles[key].note(
                f"This agent does not understand {field} in the controller's {key}, and keeps "
                "its last state; upgrade it to the controller's release."
            )
            return False
        self._troubles[key].clear()
        self._awaited.discard(key)
        if not self._awaited:
            self.caught_up.set()
        return True

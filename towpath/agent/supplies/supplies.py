"""The supplies of one node, as a process that is about to start needs them."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from towpath.agent.supplies.copies import Copies
from towpath.agent.supplies.downloads import Ask, Downloads
from towpath.agent.supplies.links import Links
from towpath.agent.supplies.secrets import Secrets
from towpath.spec.run import RunSpec
from towpath.wire.assignment import Order, ReplicaOrder

POLL_S = 0.02


class Supplies:
    def __init__(
        self, directory: Path, address: str, ask: Ask, changed: Callable[[], object]
    ) -> None:
        self._data = directory / "data"
        self.copies = Copies(directory / "code", Downloads(directory / "files.db", ask), changed)
        self.secrets = Secrets(directory / "secrets.json", ask)
        self.links = Links(directory / "links.json", address)

    def located(self, order: Order) -> RunSpec:
        """The revision, with a `cwd` that leads into the copy of its source."""
        if order.copy_id is None:
            return order.run
        cwd = self.copies.path(order.copy_id) / (order.run.cwd or ".")
        return order.run.model_copy(update={"cwd": str(cwd)})

    async def until_ready(self, order: ReplicaOrder) -> None:
        await self.secrets.fetch(order.secrets)
        while order.copy_id and order.copy_id not in self.copies.ready:
            await asyncio.sleep(POLL_S)
        for app in order.run.links.values():
            while not await self.links.accepts(app):
                await asyncio.sleep(POLL_S)

    def data_directory(self, app: str) -> Path:
        with suppress(OSError):  # An app that does not use it should start on a full disk too.
            (self._data / app).mkdir(mode=0o700, parents=True, exist_ok=True)
        return self._data / app

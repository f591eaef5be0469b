"""Fetches the blobs of sources from the controller, and keeps them for the next version."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from pathlib import Path

from towpath.system.blobs import BlobFile
from towpath.wire import sources
from towpath.wire.base import Wire
from towpath.wire.sources import Digests, Entry

Ask = Callable[[str, Wire | None], Awaitable[bytes | None]]
"""Asks the controller for one of this node's things by name. It gives None if that fails."""

_ASKED_AT_ONCE = 2000
_LONGEST_PAUSE_S = 1.0


async def patiently(until: Callable[[], bool]) -> AsyncIterator[None]:
    """Turns of a loop, with growing pauses between them."""
    pause_s = 0.0
    while not until():
        await asyncio.sleep(pause_s)
        yield
        pause_s = min(2 * pause_s + 0.02, _LONGEST_PAUSE_S)


class Downloads:
    """The caller makes one call at a time."""

    def __init__(self, path: Path, ask: Ask) -> None:
        self.blobs, self._ask = BlobFile(path), ask

    async def fetch(self, source: str) -> list[Entry]:
        """Return its files, once all their blobs are here."""
        held, root = set(await asyncio.to_thread(self.blobs.keys)), sources.root_of(source)
        await self._get({root}, held)
        await self._get(set(await asyncio.to_thread(self._pages, root)), held)
        entries = await asyncio.to_thread(self._entries, root)
        await self._get({blob for entry in entries for blob in entry.blobs}, held)
        return entries

    def keep_only(self, wanted: Iterable[str]) -> None:
        """Drop what none of these sources has. This blocks."""
        held = set(self.blobs.keys())
        unused = set(held)
        for root in held.intersection(map(sources.root_of, wanted)):
            unused -= {root, *self._pages(root)}
            unused -= {blob for entry in self._entries(root) for blob in entry.blobs}
        if unused:
            self.blobs.drop(unused)

    def _pages(self, root: str) -> list[str]:
        return sources.pages_in(self.blobs.get([root])[root])

    def _entries(self, root: str) -> list[Entry]:
        pages = self.blobs.get(self._pages(root)).values()
        return [entry for page in pages for entry in sources.entries_in(page)]

    async def _get(self, wanted: set[str], held: set[str]) -> None:
        """A reply has as many of the blobs as fit in it. Only a failure makes the pauses grow."""
        async for _ in patiently(until=lambda: wanted <= held):
            while lacking := sorted(wanted - held)[:_ASKED_AT_ONCE]:
                reply = await self._ask("blobs", Digests(digests=lacking))
                blobs = await asyncio.to_thread(sources.unpack, reply or b"")
                if blobs.keys().isdisjoint(lacking):
                    break
                await asyncio.to_thread(self.blobs.put, blobs)
                held.update(blobs)

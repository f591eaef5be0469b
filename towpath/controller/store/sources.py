"""The sources that one leader keeps. Only the names and sizes of their blobs are in memory."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple

from towpath.config.units import format_size
from towpath.controller.state.refusals import Invalid, TooLarge, TryAgain
from towpath.controller.store.base import Blobs, WriteRefused
from towpath.wire import sources
from towpath.wire.sources import BadSource, Entry

MAX_BYTES = 512 * 2**20
"""Sources must never fill etcd, which would then refuse a revocation too."""
SPARED_S = 3600.0
"""A blob that was sent or asked about this recently may be part of an apply that is under way."""
_COST_OF_A_KEY = 200
_PAGES_AT_ONCE = 64


class Survey(NamedTuple):
    entries: list[Entry]
    blobs: set[str]
    """All that are known to belong to the source, with its root and pages."""
    missing: list[str]


class Sources:
    def __init__(self, blobs: Blobs, clock: Callable[[], float] = time.monotonic) -> None:
        self._blobs, self._clock, self._began = blobs, clock, clock()
        self._known: dict[str, int] | None = None
        self._used_at: dict[str, float] = {}
        self._turn = asyncio.Lock()

    async def survey(self, source: str, *, spare: bool = True) -> Survey:
        found = {root := sources.root_of(source)}
        entries: list[Entry] = []
        async with self._sizes() as sizes:
            try:
                for blob in (await self._read(found, sizes)).values():
                    found.update(pages := sources.pages_in(blob))
                    for first in range(0, len(pages), _PAGES_AT_ONCE):
                        read = await self._read(pages[first : first + _PAGES_AT_ONCE], sizes)
                        entries += await asyncio.to_thread(_entries, read.values())
                        if len(entries) > sources.MAX_FILES:
                            raise BadSource(f"has over {sources.MAX_FILES:,} files; send fewer")
            except BadSource as error:
                raise Invalid(f"The source {root[:12]} {error}.") from None
            found.update(blob for entry in entries for blob in entry.blobs)
            if spare:
                self._used_at |= dict.fromkeys(found & sizes.keys(), self._clock())
            return Survey(entries, found, sorted(found - sizes.keys()))

    async def check(self, source: str, max_size: int) -> None:
        """Raises `BadSource` unless a node could unpack it."""
        survey = await self.survey(source)
        if survey.missing:
            raise BadSource("has not been sent; use `towpath apply`, which sends it")
        async with self._sizes() as sizes:
            true = {each.path: sum(sizes[blob] for blob in each.blobs) for each in survey.entries}
        sources.check_limits(true, max_size)
        await asyncio.to_thread(sources.check_entries, survey.entries)

    async def get(self, digests: Iterable[str]) -> AsyncGenerator[list[bytes], None]:
        """Those that are here, a batch at a time."""
        async with self._sizes() as sizes:
            wanted = {digest: sizes[digest] for digest in digests if digest in sizes}
        for batch in sources.batches(wanted, sources.BATCH_BYTES, 2000):
            yield list((await self._read(batch, wanted)).values())

    async def add(self, blobs: Mapping[str, bytes], *, unlimited: bool = False) -> None:
        async with self._sizes() as sizes:
            new = {digest: len(blob) for digest, blob in blobs.items() if digest not in sizes}
            total = sum(sizes.values()) + sum(new.values())
            if total + _COST_OF_A_KEY * (len(sizes) + len(new)) > MAX_BYTES and not unlimited:
                raise TooLarge(
                    f"All sources together may take {format_size(MAX_BYTES)}; list large files in "
                    ".towpathignore and fetch them in prepare, or delete apps and wait an hour."
                )
            await self._blobs.put({f"{digest}-{n}": blobs[digest] for digest, n in new.items()})
            sizes |= new
            self._used_at |= dict.fromkeys(blobs, self._clock())

    async def keep_only(self, kept: Iterable[str]) -> None:
        needed: set[str] = set()
        for source in kept:
            needed |= (await self.survey(source, spare=False)).blobs
        async with self._sizes() as sizes:
            since = self._clock() - SPARED_S
            old = (d for d in sizes.keys() - needed if self._used_at.get(d, self._began) < since)
            if keys := [f"{digest}-{sizes.pop(digest)}" for digest in list(old)]:
                await self._blobs.drop(keys)
            self._used_at = {digest: at for digest, at in self._used_at.items() if at >= since}

    @asynccontextmanager
    async def _sizes(self) -> AsyncIterator[dict[str, int]]:
        async with self._turn:
            try:
                if self._known is None:
                    keys = (key.split("-") for key in await self._blobs.keys())
                    self._known = {digest: int(size) for digest, size in keys}
                yield self._known
            except WriteRefused as error:
                self._known = None
                raise TryAgain(str(error)) from error
            except asyncio.CancelledError:  # The client has left, but the write may go through.
                self._known = None
                raise

    async def _read(self, digests: Iterable[str], sizes: Mapping[str, int]) -> dict[str, bytes]:
        keys = [f"{digest}-{sizes[digest]}" for digest in digests if digest in sizes]
        try:
            return await self._blobs.get(keys) if keys else {}
        except WriteRefused as error:
            raise TryAgain(str(error)) from error


def _entries(pages: Iterable[bytes]) -> list[Entry]:
    return [entry for page in pages for entry in sources.entries_in(page)]

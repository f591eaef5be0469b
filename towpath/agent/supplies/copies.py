"""The unpacked copies of sources on this node.

A copy is unpacked, prepared in its final place, and then *sealed* by a file beside it. Whatever
changes in it after that may be users' data, so such a copy is never removed.
"""

import asyncio
import os
import re
import secrets
import shutil
import sqlite3
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil
import structlog

from towpath.agent.processes.errors import CannotStart
from towpath.agent.supplies.downloads import Downloads
from towpath.system.blobs import BlobFile
from towpath.system.files import write_private
from towpath.system.process import boot_id
from towpath.system.syscalls import syncfs
from towpath.wire import sources
from towpath.wire.base import Wire
from towpath.wire.sources import BadSource, Entry

log = structlog.get_logger(__name__)

_FILES_AT_ONCE = 1000
_OWN_NAME = re.compile(r"[0-9a-f]{16}(\.([0-9a-f]{8}|gone))?")
"""A copy, its draft or its remains. An app that writes to `../uploads` makes other folders here."""


class Seal(Wire):
    format: Literal[1]
    source: str
    at_ns: int
    only_in_boot: str | None = None
    """Set until the copy's files have reached the disk, so that a power cut undoes the seal."""


class Copies:
    def __init__(
        self, directory: Path, downloads: Downloads, changed: Callable[[], object]
    ) -> None:
        self._directory, self._downloads, self._notify = directory, downloads, changed
        self._turn = asyncio.Lock()
        self.ready: dict[str, Seal] = {}
        self.changed: dict[str, str] = {}
        """For each copy that is kept only because it has changed: a file that did."""
        for path in directory.glob("*.json"):
            with suppress(OSError, ValueError):
                seal = Seal.model_validate_json(path.read_bytes())
                is_whole = seal.only_in_boot in (None, boot_id())
                if is_whole or _changed_file(self.path(path.stem), seal):
                    self.ready[path.stem] = seal
                else:
                    _remove(self.path(path.stem))
                    path.unlink()
        for copy in self._present():  # A power cut may have emptied the files of an unsealed copy.
            with suppress(OSError):
                is_old = self.path(copy).stat().st_ctime < psutil.boot_time()
                if is_old and not self._seal_path(copy).exists():
                    _remove(self.path(copy))

    def path(self, copy: str) -> Path:
        return self._directory / copy

    async def unpack(self, copy: str, source: str) -> None:
        """Wait for the controller as long as it takes. This may raise `CannotStart`."""
        async with self._turn:
            if self.path(copy).exists():
                return
            try:
                entries = await self._downloads.fetch(source)
                await asyncio.to_thread(_unpack, self.path(copy), entries, self._downloads.blobs)
            except (OSError, sqlite3.Error, BadSource) as error:
                raise CannotStart(
                    "cannot unpack its source",
                    f"Cannot write {self.path(copy)} ({error}); make room there, or repair it.",
                ) from error

    def seal(self, copy: str, source: str) -> None:
        """This may raise `CannotStart`."""
        try:
            self._seal_path(copy).touch(0o600)  # The file system's own clock gives the time.
            at_ns = self._seal_path(copy).stat().st_mtime_ns
            self._write(copy, Seal(format=1, source=source, at_ns=at_ns, only_in_boot=boot_id()))
        except OSError as error:
            detail = f"Cannot write {self._seal_path(copy)} ({error.strerror}); make room there."
            raise CannotStart("cannot unpack its source", detail) from error

    async def tidy(self, is_wanted: Callable[[str], bool]) -> None:
        """Make new seals last, and remove the copies that are neither wanted nor changed."""
        before = list(self.ready), dict(self.changed)
        try:
            await self._make_seals_last()
            async with self._turn:
                present = self._present()
                for copy in self.ready.keys() - present:
                    self._unseal(copy)
                self.changed = {
                    c: file for c, file in self.changed.items() if c in present and not is_wanted(c)
                }
                unwanted = [c for c in present - self.changed.keys() if not is_wanted(c)]
                await self._remove(unwanted, is_wanted)
        except (OSError, sqlite3.Error, BadSource) as error:
            log.warning("copies of sources not tidied", reason=str(error))
        if before != (list(self.ready), self.changed):
            self._notify()

    def _present(self) -> set[str]:
        return {path.name for path in self._directory.glob("*/") if _OWN_NAME.fullmatch(path.name)}

    async def _make_seals_last(self) -> None:
        if fresh := {copy: seal for copy, seal in self.ready.items() if seal.only_in_boot}:
            await asyncio.to_thread(syncfs, self._directory)
            for copy, seal in fresh.items():
                self._write(copy, seal.model_copy(update={"only_in_boot": None}))

    async def _remove(self, copies: Collection[str], is_wanted: Callable[[str], bool]) -> None:
        for copy in copies:
            seal = self.ready.get(copy)
            if seal and (file := await asyncio.to_thread(_changed_file, self.path(copy), seal)):
                self.changed[copy] = file
            elif not is_wanted(copy):
                self._unseal(copy)
                doomed = self.path(copy).rename(self.path(f"{copy.partition('.')[0]}.gone"))
                await asyncio.to_thread(_remove, doomed)
        if copies:
            kept = [seal.source for copy, seal in self.ready.items() if copy not in self.changed]
            await asyncio.to_thread(self._downloads.keep_only, kept)

    def _seal_path(self, copy: str) -> Path:
        return self._directory / f"{copy}.json"

    def _write(self, copy: str, seal: Seal) -> None:
        data = seal.model_dump_json().encode()
        write_private(self._seal_path(copy), data, durable=not seal.only_in_boot)
        self.ready[copy] = seal

    def _unseal(self, copy: str) -> None:
        self.ready.pop(copy, None)
        self._seal_path(copy).unlink(missing_ok=True)


def _unpack(target: Path, entries: Sequence[Entry], blobs: BlobFile) -> None:
    sources.check_entries(entries)
    # A cancelled attempt's thread may still be writing. `tidy` removes what it leaves.
    draft = target.with_suffix(f".{secrets.token_hex(4)}")
    for folder in {"", *(entry.path.rpartition("/")[0] for entry in entries)}:
        (draft / folder).mkdir(parents=True, exist_ok=True)
    by_path = {entry.path: entry for entry in entries}
    sizes = {entry.path: entry.size for entry in entries}
    for paths in sources.batches(sizes, sources.BATCH_BYTES, _FILES_AT_ONCE):
        small = (by_path[path].blobs for path in paths if sizes[path] <= sources.BATCH_BYTES)
        loaded = blobs.get(blob for each in small for blob in each)
        for entry in map(by_path.__getitem__, paths):
            name = f"{draft}/{entry.path}"
            if entry.kind == "link":
                Path(name).symlink_to(entry.content[0])
                continue
            mode = 0o755 if entry.kind == "program" else 0o644
            with os.fdopen(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.writelines(loaded.get(b) or blobs.get([b])[b] for b in entry.blobs)
    try:
        draft.rename(target)
    except OSError:
        if not target.is_dir():  # That thread may also have finished first.
            raise


def _changed_file(copy: Path, seal: Seal) -> str | None:
    def files(folder: str) -> Iterator[os.DirEntry[str]]:
        for entry in list(os.scandir(folder)):
            if not entry.is_dir(follow_symlinks=False):
                yield entry
            elif entry.name != "__pycache__":
                yield from files(entry.path)

    for file in files(str(copy)):
        facts = file.stat(follow_symlinks=False)
        # A file that was moved here keeps its time of modification. But the other time also changes
        # with each new hard link, and package managers link their caches into every copy.
        if max(facts.st_mtime_ns, facts.st_ctime_ns if facts.st_nlink == 1 else 0) > seal.at_ns:
            return ascii(str(Path(file.path).relative_to(copy)))[1:-1]
    return None


def _remove(path: Path) -> None:
    for folder, _, _ in os.walk(path):  # Some tools make their folders read-only.
        Path(folder).chmod(0o700)
    shutil.rmtree(path, ignore_errors=True)

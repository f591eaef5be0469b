"""The store of a single controller: one SQLite file in a directory that the caller has locked."""

import asyncio
import sqlite3
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from towpath.controller.store.base import (
    LeadershipLost,
    StoredTexts,
    StoreError,
    WriteRefused,
    Writes,
)
from towpath.controller.store.blobs import SqliteBlobs
from towpath.system.files import write_private

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"TOWP")
CHECKPOINT_DELAY_S = 0.5

_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_NOTHING_WRITTEN = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_TOOBIG)

T = TypeVar("T")


class SqliteStore:
    """Leads from `lead()` on, until a write fails in a way that leaves its outcome unknown."""

    def __init__(self, path: Path) -> None:
        self._file = _StateFile(path)
        self.blobs = SqliteBlobs(path.with_name("files.db"))
        self._thread = ThreadPoolExecutor(1, "store")
        self._deposed = asyncio.Event()
        self._deposed.set()
        self._checkpoint: asyncio.TimerHandle | None = None
        self.leader: str | None = None
        self.shared: str | None = None
        self.trouble: str | None = None

    @property
    def leading(self) -> bool:
        return not self._deposed.is_set()

    async def share(self, text: str) -> None:
        """There are no followers."""

    async def lead(self) -> StoredTexts:
        records = await self._in_thread(self._file.open)
        self._deposed.clear()
        self.trouble = None
        return records

    async def deposed(self) -> None:
        await self._deposed.wait()

    async def commit(self, writes: Writes) -> None:
        if not self.leading:
            raise LeadershipLost(self.trouble or "The store is closed.")
        try:
            await self._in_thread(lambda: self._file.write(writes))
        except LeadershipLost as error:
            self.trouble = str(error)
            self._deposed.set()
            raise
        finally:
            self._checkpoint_soon()

    async def close(self) -> None:
        self._deposed.set()
        if self._checkpoint:
            self._checkpoint.cancel()
        await self._in_thread(self._file.close)

    def _checkpoint_soon(self) -> None:
        """Copy the write-ahead log into the main file soon, without delaying a commit.

        If that log is lost or truncated, SQLite silently goes on without the commits in it.
        """
        if self._checkpoint:
            self._checkpoint.cancel()
        self._checkpoint = asyncio.get_running_loop().call_later(
            CHECKPOINT_DELAY_S, self._thread.submit, self._file.checkpoint
        )

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)


class _StateFile:
    """Every method blocks, and all are called from one thread."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None

    def open(self) -> StoredTexts:
        self.close()
        try:
            self._ensure_file()
            self._connection = sqlite3.connect(self._path, timeout=1)
            return self._read(self._connection)
        except UnicodeDecodeError as error:
            raise self._damaged("its text is garbled") from error
        except (sqlite3.Error, OSError) as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE:
                raise self._damaged(str(error)) from error
            cause = error.strerror if isinstance(error, OSError) else error
            raise StoreError(
                f"Cannot open {self._path} ({cause}); fix that or choose another --state-dir."
            ) from error

    def write(self, writes: Writes) -> None:
        assert self._connection
        gone = [(key,) for key, value in writes.items() if value is None]
        rows = [
            (key, value, _checksum(key.encode(), value.encode()))
            for key, value in writes.items()
            if value is not None
        ]
        try:
            with self._connection as transaction:
                transaction.executemany("DELETE FROM records WHERE key = ?", gone)
                transaction.executemany("REPLACE INTO records VALUES (?, ?, ?)", rows)
        except sqlite3.Error as error:
            failure = f"Cannot write to {self._path} ({error})"
            if error.sqlite_errorcode in _NOTHING_WRITTEN:
                raise WriteRefused(f"{failure}; free space on its disk and try again.") from error
            raise LeadershipLost(f"{failure}; check its disk.") from error

    def checkpoint(self) -> None:
        # A failed checkpoint is harmless: the commits stay durable in the write-ahead log. The log
        # is emptied, since its old pages may hold a secret that has been erased.
        if self._connection:
            with suppress(sqlite3.Error):
                self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _ensure_file(self) -> None:
        """Create the file, or refuse a damaged one that SQLite would silently treat as new."""
        if self._path.exists():
            if self._path.stat().st_size < 512:  # That is SQLite's smallest page size.
                raise self._damaged("it is cut short")
        elif self._path.with_name(f"{self._path.name}-wal").exists():
            raise self._damaged("only its write-ahead log is left")
        else:
            write_private(self._path, _new_database())

    def _read(self, connection: sqlite3.Connection) -> StoredTexts:
        def pragma(text: str) -> object:
            return connection.execute(f"PRAGMA {text}").fetchone()[0]

        connection.text_factory = bytes
        # In this mode SQLite needs no shared-memory file, so it opens on a full disk too.
        pragma("locking_mode = EXCLUSIVE")
        if pragma("application_id") != APPLICATION_ID:
            raise self._damaged("it is not Towpath's")
        if (found := pragma("user_version")) != FORMAT:
            raise StoreError(
                f"{self._path} has format {found}, and this release reads format {FORMAT}; "
                "run the release that wrote it, or a newer one."
            )
        if pragma("integrity_check(1)") != b"ok":
            raise self._damaged("it fails SQLite's integrity check")
        records: StoredTexts = {}
        for key, value, checksum in connection.execute(
            "SELECT CAST(key AS BLOB), CAST(value AS BLOB), checksum FROM records"
        ):
            if checksum != _checksum(key, value):
                raise self._damaged("a record does not match its checksum")
            records[key.decode()] = value.decode()
        pragma("secure_delete = ON")  # An erased secret must not stay in a free page.
        pragma("journal_mode = WAL")
        pragma(f"journal_size_limit = {4 * 2**20}")
        connection.execute("PRAGMA synchronous = FULL")
        return records

    def _damaged(self, cause: str) -> StoreError:
        return StoreError(
            f"{self._path} is damaged ({cause}); put back a copy, or move {self._path.name}* "
            "away, start the controller and run `towpath restore`."
        )


def _new_database() -> bytes:
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(
            f"""
            PRAGMA application_id = {APPLICATION_ID};
            PRAGMA user_version = {FORMAT};
            CREATE TABLE records (
                key TEXT PRIMARY KEY NOT NULL, value TEXT NOT NULL, checksum INTEGER NOT NULL
            );
            """
        )
        return database.serialize()


def _checksum(key: bytes, value: bytes) -> int:
    """SQLite's integrity check misses corrupted values, so each row has a checksum."""
    return zlib.crc32(value, zlib.crc32(key))

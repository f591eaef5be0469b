"""A SQLite file of byte strings by key. Every method blocks, and may raise `sqlite3.Error`."""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path


class BlobFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def keys(self) -> list[str]:
        if not self.path.exists():
            return []
        with self._opened() as database:
            return [key for (key,) in database.execute("SELECT key FROM blobs")]

    def get(self, keys: Iterable[str]) -> dict[str, bytes]:
        """Those that it lacks are left out."""
        with self._opened() as database:
            rows = (
                database.execute("SELECT key, data FROM blobs WHERE key = ?", [k]) for k in keys
            )
            return {key: data for row in rows for key, data in row}

    def put(self, blobs: Mapping[str, bytes]) -> None:
        with self._opened() as database:
            database.executemany("REPLACE INTO blobs VALUES (?, ?)", blobs.items())

    def drop(self, keys: Iterable[str]) -> None:
        with self._opened() as database:
            database.executemany("DELETE FROM blobs WHERE key = ?", ([key] for key in keys))

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        if not self.path.exists():
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.touch(0o600)
        with closing(sqlite3.connect(self.path, timeout=30)) as database, database:
            if not self.path.stat().st_size:
                database.execute("PRAGMA auto_vacuum = FULL")
            database.execute("CREATE TABLE IF NOT EXISTS blobs (key TEXT PRIMARY KEY, data BLOB)")
            yield database

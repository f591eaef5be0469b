"""The two kinds of `Blobs`. A key ends in `-SIZE`."""

import asyncio
import sqlite3
from base64 import b64decode
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from towpath.controller.store.base import WriteRefused
from towpath.controller.store.etcd_client import EtcdClient, Json, Refused, Unavailable, encode
from towpath.system.blobs import BlobFile
from towpath.wire.sources import batches

T = TypeVar("T")

_OPERATIONS, _WRITE_BYTES, _READ_BYTES = 100, 384 * 1024, 2 * 2**20
"""What one of etcd's transactions takes, with its default limits."""
_KEYS_PER_READ = 5000
_TIMEOUT_S = 10


class SqliteBlobs:
    """They have a file of their own, so that writing them delays no commit."""

    def __init__(self, path: Path) -> None:
        self._file = BlobFile(path)

    async def keys(self) -> list[str]:
        return await self._in_thread(self._file.keys)

    async def get(self, keys: Sequence[str]) -> dict[str, bytes]:
        return await self._in_thread(lambda: self._file.get(keys))

    async def put(self, blobs: Mapping[str, bytes]) -> None:
        await self._in_thread(lambda: self._file.put(blobs))

    async def drop(self, keys: Sequence[str]) -> None:
        await self._in_thread(lambda: self._file.drop(keys))

    async def _in_thread(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.to_thread(work)
        except (sqlite3.Error, OSError) as error:
            raise WriteRefused(
                f"Cannot use {self._file.path} ({error}); free space on its disk, or repair it."
            ) from error


class EtcdBlobs:
    def __init__(self, etcd: EtcdClient, prefix: str, fence: Callable[[], Json | None]) -> None:
        self._etcd, self._prefix, self._fence = etcd, f"{prefix}blobs/", fence

    async def keys(self) -> list[str]:
        found: list[str] = []
        span = {"range_end": encode(f"{self._prefix}~"), "keys_only": True, "limit": _KEYS_PER_READ}
        while True:
            after = f"{found[-1]}\0" if found else ""
            reply = await self._call("kv/range", span | self._key(after))
            found += [self._name(entry) for entry in reply.get("kvs", [])]
            if not reply.get("more"):
                return found

    async def get(self, keys: Sequence[str]) -> dict[str, bytes]:
        blobs: dict[str, bytes] = {}
        for batch in _batches(keys, _READ_BYTES):
            reads = [{"request_range": self._key(key)} for key in batch]
            for reply in (await self._call("kv/txn", {"success": reads}))["responses"]:
                entries = reply["response_range"].get("kvs", [])
                blobs |= {self._name(each): b64decode(each.get("value", "")) for each in entries}
        return blobs

    async def put(self, blobs: Mapping[str, bytes]) -> None:
        for batch in _batches(list(blobs), _WRITE_BYTES):
            puts = (self._key(key) | {"value": encode(blobs[key])} for key in batch)
            await self._write([{"request_put": put} for put in puts])

    async def drop(self, keys: Sequence[str]) -> None:
        for batch in batches(dict.fromkeys(keys, 0), 0, _OPERATIONS):
            await self._write([{"request_delete_range": self._key(key)} for key in batch])

    async def _write(self, operations: list[Json]) -> None:
        request = {"compare": [fence], "success": operations} if (fence := self._fence()) else None
        if not (request and (await self._call("kv/txn", request)).get("succeeded")):
            raise WriteRefused("This controller no longer leads; try again.")

    async def _call(self, path: str, request: Json) -> Json:
        try:
            return await self._etcd.call(path, request, _TIMEOUT_S)
        except (Unavailable, Refused) as error:
            raise WriteRefused(str(error)) from error

    def _key(self, name: str) -> Json:
        return {"key": encode(self._prefix + name)}

    def _name(self, entry: Json) -> str:
        return b64decode(entry["key"]).decode().removeprefix(self._prefix)


def _batches(keys: Sequence[str], most_bytes: int) -> Iterator[list[str]]:
    return batches({key: int(key.rpartition("-")[2]) for key in keys}, most_bytes, _OPERATIONS)

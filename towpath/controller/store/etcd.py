"""The store of several controllers: a journal in etcd, written by the elected leader.

Under the prefix lie `leader`, `head`, `chunks/NUMBER` and `blobs/KEY`.
"""

import asyncio
import time
from base64 import b64decode
from contextlib import suppress

import structlog

from towpath.config.settings import ControllerSettings
from towpath.controller.store import journal
from towpath.controller.store.base import (
    LeadershipLost,
    StoredTexts,
    StoreError,
    WriteRefused,
    Writes,
)
from towpath.controller.store.blobs import EtcdBlobs
from towpath.controller.store.election import Election, Tenure
from towpath.controller.store.etcd_client import (
    RETRY_PAUSE_S,
    EtcdClient,
    Json,
    Refused,
    Unavailable,
    encode,
    parse_store,
)
from towpath.controller.store.journal import Damaged, Head, Step

log = structlog.get_logger(__name__)

CHUNKS_PER_READ = 12
"""This keeps a reply under 4 MiB, the most that the JSON API of some etcd releases can send."""


class EtcdStore:
    def __init__(self, settings: ControllerSettings, url: str) -> None:
        addresses, self._prefix = parse_store(settings.store)
        self._ttl_s = settings.lease_ttl
        self._etcd = EtcdClient(addresses, settings)
        self._election = Election(self._etcd, f"{self._prefix}leader", url, self._ttl_s)
        self._head_key = encode(f"{self._prefix}head")
        self._chunks_end = encode(f"{self._prefix}chunks0")  # "0" follows "/".
        self._tenure: Tenure | None = None
        self._head: Head | None = None
        self._records: StoredTexts = {}
        self.blobs = EtcdBlobs(
            self._etcd, self._prefix, lambda: self._tenure.fence if self._tenure else None
        )

    @property
    def leader(self) -> str | None:
        return self._election.leader

    @property
    def leading(self) -> bool:
        return self._tenure is not None and self._tenure.valid

    @property
    def trouble(self) -> str | None:
        if self._tenure and self._tenure.ended.done():
            return self._tenure.ended.result()
        return self._election.trouble

    @property
    def shared(self) -> str | None:
        return self._election.shared

    async def share(self, text: str) -> None:
        while (tenure := self._tenure) and tenure.valid:
            with suppress(Unavailable, Refused):
                return await self._election.share(tenure, text)
            await asyncio.sleep(self._ttl_s / 5)
        return None

    async def lead(self) -> StoredTexts:
        while True:
            await self._end_tenure()
            tenure = await self._election.win()
            try:
                await tenure.during(self._load(tenure))
                if tenure.valid:
                    self._tenure = tenure
                    return dict(self._records)
            except LeadershipLost as error:
                log.warning("lost the lead while reading the state", cause=str(error))
                self._election.trouble = str(error)
            except StoreError:
                await tenure.close()
                await self._election.resign()
                raise
            finally:
                if self._tenure is not tenure:
                    await tenure.close()

    async def deposed(self) -> None:
        if self._tenure:
            await asyncio.shield(self._tenure.ended)

    async def commit(self, writes: Writes) -> None:
        if not (tenure := self._tenure):
            raise LeadershipLost(self.trouble or "This controller does not lead.")
        if not tenure.valid:
            raise tenure.end("This controller's lease in etcd has run out.")
        try:
            await tenure.during(self._append(tenure, writes))
        except asyncio.CancelledError:
            tenure.end("A write to etcd was abandoned, so its outcome is unknown.")
            raise

    async def close(self) -> None:
        try:
            await self._end_tenure()
            await self._election.resign()
        finally:
            await self._etcd.close()

    async def _end_tenure(self) -> None:
        if tenure := self._tenure:
            self._election.trouble = self.trouble
            self._tenure = None
            await tenure.close()

    async def _load(self, tenure: Tenure) -> None:
        try:
            text = await self._read_head(tenure)
            self._head = None if text is None else Head.parse(text)
            if self._head:
                chunks = await self._read_chunks(tenure, self._head)
                self._records = await asyncio.to_thread(journal.replay, self._head, chunks)
            elif await self._read(tenure, self._chunk_range(0) | {"limit": 1}):
                raise Damaged("its head is missing")
            else:
                self._records = {}
        except Damaged as error:
            # If a new leader compacted the journal during our read, that only looks like damage.
            tenure.confirm(await self._insist(tenure, "kv/range", {"key": tenure.fence["key"]}))
            raise StoreError(
                f"The state under {self._prefix} in etcd is damaged ({error}); restore etcd, or "
                "end --store with a new prefix and run `towpath restore`."
            ) from error

    async def _read_chunks(self, tenure: Tenure, head: Head) -> list[bytes]:
        chunks: list[bytes] = []
        for first in range(head.first, head.end, CHUNKS_PER_READ):
            end = min(first + CHUNKS_PER_READ, head.end)
            chunks += await self._read(tenure, self._chunk_range(first, end))
            if len(chunks) < end - head.first:
                break
        return chunks

    async def _read_head(self, tenure: Tenure) -> bytes | None:
        return next(iter(await self._read(tenure, {"key": self._head_key})), None)

    async def _read(self, tenure: Tenure, keys: Json) -> list[bytes]:
        """Read outside a transaction, since a full etcd may refuse even one that only reads."""
        found = (await self._insist(tenure, "kv/range", keys)).get("kvs", [])
        return [b64decode(entry.get("value", "")) for entry in found]

    async def _append(self, tenure: Tenure, writes: Writes) -> None:
        steps = journal.plan(self._head or Head(), self._records, writes)
        # Even a small commit may compact the journal, which encodes every record.
        for step in await asyncio.to_thread(lambda: list(steps)):
            try:
                await self._take(tenure, step)
            except Refused as error:
                raise tenure.end(str(error)) from error
            self._head = step.head
        journal.apply(self._records, writes)

    async def _take(self, tenure: Tenure, step: Step) -> None:
        refusal = None
        try:
            if (await self._insist(tenure, "kv/txn", self._request(tenure, step))).get("succeeded"):
                return
        except Refused as error:
            refusal = error
        # It may have been written all the same: by a try whose reply was lost, or as the write
        # that filled etcd.
        found = await self._read_head(tenure)
        if found == step.head.text():
            return
        if refusal and found == (self._head and self._head.text()):
            raise WriteRefused(str(refusal)) from refusal
        raise tenure.end("etcd refused a write: another controller leads, or etcd was restored.")

    def _request(self, tenure: Tenure, step: Step) -> Json:
        before = self._head
        unchanged: Json = (
            {"target": "VALUE", "value": encode(before.text())}
            if before
            else {"target": "CREATE", "create_revision": 0}
        )
        writes: list[Json] = [
            {"request_put": {"key": self._chunk_key(step.index), "value": encode(step.chunk)}},
            {"request_put": {"key": self._head_key, "value": encode(step.head.text())}},
        ]
        if before and step.head.first != before.first:
            # Delete the old stream, and any later chunks that an unfinished commit left behind.
            writes.append({"request_delete_range": self._chunk_range(0, step.head.first)})
            writes.append({"request_delete_range": self._chunk_range(step.head.end)})
        return {"compare": [tenure.fence, {"key": self._head_key, **unchanged}], "success": writes}

    async def _insist(self, tenure: Tenure, path: str, request: Json) -> Json:
        """Retry a call with a growing timeout. After twice the lease's TTL, end the tenure."""
        give_up_at = time.monotonic() + 2 * self._ttl_s
        timeout_s = self._ttl_s / 4
        while True:
            try:
                return await self._etcd.call(path, request, timeout_s)
            except Unavailable as error:
                if time.monotonic() > give_up_at:
                    raise tenure.end(str(error)) from error
            timeout_s = min(2 * timeout_s, self._ttl_s)
            await asyncio.sleep(RETRY_PAUSE_S)

    def _chunk_key(self, index: int) -> str:
        return encode(f"{self._prefix}chunks/{index:020d}")

    def _chunk_range(self, first: int, end: int | None = None) -> Json:
        last = self._chunks_end if end is None else self._chunk_key(end)
        return {"key": self._chunk_key(first), "range_end": last}

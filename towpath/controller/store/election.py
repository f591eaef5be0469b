"""Leader election in etcd: the controller whose lease is attached to the leader key leads."""

import asyncio
import json
import math
import time
from base64 import b64decode
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import structlog

from towpath.controller.store.base import LeadershipLost
from towpath.controller.store.etcd_client import (
    RETRY_PAUSE_S,
    EtcdClient,
    Full,
    Json,
    Refused,
    Unavailable,
    encode,
)

log = structlog.get_logger(__name__)

LEASE_SHARE = 0.9
"""A leader steps down after this share of its lease, in case its clock is slower than etcd's."""
LEADER_WATCH_S = 30
RESIGN_TIMEOUT_S = 2

T = TypeVar("T")


class Tenure:
    """One unbroken period as leader. It renews its lease, and cannot resume once it has ended."""

    def __init__(
        self, etcd: EtcdClient, key: str, holder: Json, ttl_s: float, granted_at: float
    ) -> None:
        self._etcd, self._key, self._ttl_s = etcd, key, ttl_s
        self._lease, self._create_revision = holder["lease"], int(holder["create_revision"])
        self._renewed_at = granted_at
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Completes when the tenure ends, with the reason."""
        self.fence: Json = {
            "key": encode(key),
            "target": "CREATE",
            "create_revision": self._create_revision,
        }
        """Every write has this condition, which fails once another controller leads."""
        self._tasks = [asyncio.create_task(self._renew()), asyncio.create_task(self._watch())]

    @property
    def valid(self) -> bool:
        return not self.ended.done() and self._left_s() > 0

    def end(self, reason: str) -> LeadershipLost:
        """End the tenure. Return an error to raise, with the reason for which it first ended."""
        if not self.ended.done():
            self.ended.set_result(reason)
            for task in self._tasks:
                task.cancel()
        return LeadershipLost(self.ended.result())

    def confirm(self, read: Json) -> None:
        """Raise `LeadershipLost` unless this read of the leader key shows this tenure."""
        if [int(holder["create_revision"]) for holder in read.get("kvs", [])] != [
            self._create_revision
        ]:
            raise self.end("The leader key in etcd is no longer this controller's.")

    async def close(self) -> None:
        self.end("This controller gave up the lead.")
        await asyncio.wait(self._tasks)

    async def during(self, work: Coroutine[Any, Any, T]) -> T:
        """The result of `work`, or `LeadershipLost` as soon as this tenure ends."""
        task = asyncio.create_task(work)
        either: list[asyncio.Future[Any]] = [task, self.ended]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
        if task.done():
            return task.result()
        raise LeadershipLost(self.ended.result())

    def _left_s(self) -> float:
        return self._renewed_at + self._ttl_s * LEASE_SHARE - time.monotonic()

    async def _renew(self) -> None:
        overdue = "The lease was not renewed in time: etcd has no quorum, or this process stalled."
        reason, pause_s = overdue, self._ttl_s / 5
        try:
            while self.valid:
                async with asyncio.timeout(self._left_s()):
                    await asyncio.sleep(pause_s)
                    sent_at = time.monotonic()
                    try:
                        reply = await self._etcd.call(
                            "lease/keepalive", {"ID": self._lease}, self._ttl_s / 4
                        )
                    except Unavailable as error:
                        reason, pause_s = str(error), RETRY_PAUSE_S
                        continue
                if int(reply.get("TTL", 0)) <= 0:
                    reason = "This controller's lease in etcd has expired or was revoked."
                    break
                if self.valid:
                    self._renewed_at, reason, pause_s = sent_at, overdue, self._ttl_s / 5
        except Refused as error:
            reason = str(error)
        except TimeoutError:
            pass
        finally:
            self.end(reason)

    async def _watch(self) -> None:
        """End the tenure if someone deletes the leader key, which would leave the lease alive."""
        while True:
            try:
                reply = await self._etcd.call(
                    "kv/range", {"key": encode(self._key)}, self._ttl_s / 4
                )
                self.confirm(reply)
            except LeadershipLost:
                return
            except (Unavailable, Refused):
                await asyncio.sleep(self._ttl_s / 5)
                continue
            await self._etcd.wait_for_change(self._key, reply, LEADER_WATCH_S)


class Election:
    def __init__(self, etcd: EtcdClient, key: str, url: str, lease_ttl_s: float) -> None:
        self._etcd, self._key, self._url = etcd, key, url
        self._ttl_s = math.ceil(lease_ttl_s)
        self._timeout_s = self._ttl_s / 4
        self._lease: str | None = None
        """The last lease granted. It may own the leader key, if the winning reply was lost."""
        self._seen_at = 0.0
        self.leader: str | None = None
        self.shared: str | None = None
        self.trouble: str | None = None

    async def win(self) -> Tenure:
        """Follow the leader until there is none, through any outage."""
        while True:
            try:
                if tenure := await self._round():
                    self.leader = self.trouble = None
                    return tenure
            except (Unavailable, Full) as error:
                self._note_outage(str(error))
                await asyncio.sleep(RETRY_PAUSE_S)

    async def resign(self) -> None:
        """Revoke the lease. If etcd cannot be reached, the lease expires by itself."""
        self.leader = None
        with suppress(Unavailable, Refused, TimeoutError):
            async with asyncio.timeout(RESIGN_TIMEOUT_S):
                await self._revoke(RESIGN_TIMEOUT_S / 3)

    async def share(self, tenure: Tenure, text: str) -> None:
        """Put the text into the leader key, which the followers watch."""
        put = {"key": encode(self._key), "value": self._value(text), "ignore_lease": True}
        request = {"compare": [tenure.fence], "success": [{"request_put": put}]}
        await self._etcd.call("kv/txn", request, self._timeout_s)

    def _value(self, shared: str) -> str:
        return encode(json.dumps({"url": self._url, "shared": shared}))

    async def _round(self) -> Tenure | None:
        # The read is linearizable, so it fails without quorum instead of naming a past leader.
        reply = await self._etcd.call("kv/range", {"key": encode(self._key)}, self._timeout_s)
        if "kvs" not in reply:
            self.leader = None
            return await self._campaign()
        holder = reply["kvs"][0]
        if self._lease and holder.get("lease") == self._lease:
            await self._revoke(self._timeout_s)
        else:
            self._follow(holder)
            await self._etcd.wait_for_change(self._key, reply, self._ttl_s / 2)
        return None

    async def _campaign(self) -> Tenure | None:
        granted_at = time.monotonic()
        grant = await self._etcd.call("lease/grant", {"TTL": self._ttl_s}, self._timeout_s)
        self._lease = grant["ID"]
        key, value = encode(self._key), self._value("")
        read = {"request_range": {"key": key}}
        claim = {
            "compare": [{"key": key, "target": "CREATE", "create_revision": 0}],
            "success": [{"request_put": {"key": key, "value": value, "lease": self._lease}}, read],
            "failure": [read],
        }
        reply = await self._etcd.call("kv/txn", claim, self._timeout_s)
        # The reply's `succeeded` is no use: it is false if an earlier try won and got no reply.
        holder = reply["responses"][-1]["response_range"]["kvs"][0]
        if holder.get("lease") != self._lease:
            return None
        ttl_s = min(self._ttl_s, int(grant["TTL"]))
        return Tenure(self._etcd, self._key, holder, ttl_s, granted_at)

    async def _revoke(self, timeout_s: float) -> None:
        if self._lease:
            await self._etcd.call("lease/revoke", {"ID": self._lease}, timeout_s)
            self._lease = None

    def _follow(self, holder: Json) -> None:
        self._seen_at = time.monotonic()
        try:
            value = json.loads(b64decode(holder["value"]))
            url, self.shared = value["url"], value.get("shared")
        except (ValueError, TypeError, KeyError):
            url = None
        if not isinstance(url, str) or "lease" not in holder:
            raise Refused(
                f"The key {self._key} in etcd is not Towpath's; delete it, "
                "or end --store with another prefix."
            )
        self.leader, self.trouble = url, None
        if url == self._url:  # Forwarding to it would be a loop.
            self.leader = None
            self.trouble = (
                f"The leader has this controller's own URL, {url}; wait for its last "
                "run's lease to end, or give each controller its own --advertise."
            )

    def _note_outage(self, trouble: str) -> None:
        if self.trouble is None:
            log.warning("no leader can be elected", cause=trouble)
        self.trouble = trouble
        if time.monotonic() - self._seen_at > self._ttl_s:
            self.leader = None

"""One search for a replica: it retries until it can return a selection."""

import asyncio
import random
import secrets
import time
from dataclasses import dataclass

from towpath.client.connection import Connection
from towpath.client.errors import NoReplica, TowpathError
from towpath.client.http import FAILED, cause
from towpath.client.lease import Lease
from towpath.client.policy import Policy, Replica, less_loaded_of_two, prefer_model
from towpath.client.selection import Selection
from towpath.client.ticket import Ticket
from towpath.config.units import join_address
from towpath.spec.run import Protocol
from towpath.wire.report import Reservation
from towpath.wire.targets import Peer, TargetGroup, group_key, standing_pin

MAX_PAUSE_S = 0.25
MAX_PROXIES = 4
TRIES_PER_PAUSE = 4
UNKNOWN_APP_S = 1.0
"""An app that was just applied gets this long to appear in the feed."""
GRPC_MIN_AGE_S = 0.25
"""A new gRPC replica is not chosen for this long. A proxy that does not know it yet would refuse
the call, and the user's own gRPC stub would not repeat it."""


@dataclass
class Choice:
    """Its fields are the arguments of `App.choose_replica`."""

    connection: Connection
    app: str
    protocol: Protocol | None
    model_id: str | None
    policy: Policy | None
    reserve: bool
    ttl_s: float
    trace: dict[str, str]

    def __post_init__(self) -> None:
        self._obstacle = "the controller has not answered; check that it runs"
        """Why the last attempt found no replica, and the remedy."""
        self._id = secrets.token_hex(8)
        self._draw = random.uniform(0, 100)
        self._client_key = ""
        self._refused: set[str] = set()
        self._missing_since: float | None = None

    async def run(self, timeout_s: float) -> Selection:
        try:
            async with asyncio.timeout(timeout_s) as deadline:
                self._cache = await self.connection.cache(self.app)
                return await self._search()
        except TimeoutError:
            if not deadline.expired():
                raise
        error = NoReplica(
            f"No replica of {self.app} was chosen within {timeout_s:g}s: {self._obstacle}."
        )
        if trouble := self.connection.trouble:
            error.add_note(f"The client's copy of the cluster may be old. {trouble}")
        raise error

    async def _search(self) -> Selection:
        pause_s = 0.01
        while not self.connection.closed:
            group = self._group()
            self._client_key = self.connection.key_for(group) if group else ""
            if group and group.targets:
                if selection := await self._try(group):
                    return selection
                await asyncio.sleep(random.uniform(pause_s / 2, pause_s))
                pause_s = min(2 * pause_s, MAX_PAUSE_S)
                continue
            if group:
                why = group.unavailable or "none is running"
                self._obstacle = f"{why.rstrip('.')}; see `towpath status`"
                if group.hold_s:
                    self.connection.wake(self.app)
            await self.connection.wait_for_update(0.5)
        raise TowpathError("The client was closed; choose inside its `async with`.")

    def _group(self) -> TargetGroup | None:
        if self._cache.groups is None or self.connection.nodes is None:
            return None
        if group := self._cache.group(self.protocol):
            self._missing_since = None
            return group
        kind = f"{self.protocol} app" if self.protocol else "app"
        self._obstacle = f"there is no {kind} of that name; see `towpath status`"
        self._missing_since = self._missing_since or time.monotonic()
        if time.monotonic() - self._missing_since >= UNKNOWN_APP_S:
            raise NoReplica(f"There is no {kind} named {self.app}; see `towpath status`.")
        return None

    async def _try(self, group: TargetGroup) -> Selection | None:
        limited = group.max_ongoing_requests is not None
        if limited and not self._cache.homes(group):
            self._obstacle = (
                "its limit needs a healthy HAProxy, and none runs; see `towpath status`"
            )
            return None
        guarded = any(target.peer_port for target in group.targets.values())
        if guarded and not any(peer.can_pin for peer in (self.connection.nodes or {}).values()):
            self._obstacle = "they are reached only through HAProxy, and none is healthy"
            return None
        if not (limited and self.reserve):
            min_age_s = GRPC_MIN_AGE_S if group.protocol == "grpc" else 0
            replica = self._pick(group, min_age_s)
            if replica is None:
                return None
            self._cache.count_selection(replica.replica_id)
            return self._unreserved(group, replica)
        for _ in range(TRIES_PER_PAUSE):
            if self._cache.group(self.protocol) is not group:
                break
            if (replica := self._pick(group)) is None:
                self._refused.clear()
                break
            if lease := await self._reserve(group, replica):
                return self._selection(group, replica, [lease.home], lease.pin, lease)
        return None

    def _pick(self, group: TargetGroup, min_age_s: float = 0) -> Replica | None:
        replicas = self._cache.replicas(
            group, draw=self._draw, skip=self._refused, min_age_s=min_age_s
        )
        if not replicas:
            self._refused.clear()
            return None
        if self.policy is None:
            if self.model_id:
                return prefer_model(replicas, self.model_id, group.busy_at)
            return less_loaded_of_two(replicas)
        chosen = self.policy(tuple(replicas))
        if chosen is None and not self._refused:
            self._obstacle = "the policy took none of them; wait longer, or loosen it"
        elif chosen is not None and chosen not in replicas:
            raise TypeError("A policy must return one of the replicas that it was given, or None.")
        return chosen

    async def _reserve(self, group: TargetGroup, replica: Replica) -> Lease | None:
        # It is counted before the agent answers, so that concurrent choices spread out.
        self._cache.count_selection(replica.replica_id)
        lease = None
        try:
            lease = await self._ask_homes(group, replica.replica_id)
        finally:
            if lease is None:
                self._cache.uncount_selection(replica.replica_id)
        return lease

    async def _ask_homes(self, group: TargetGroup, target_id: str) -> Lease | None:
        connection, key = self.connection, group_key(group.app_name, group.protocol)
        reservation = Reservation(group=key, target=target_id, ttl_s=self.ttl_s, chooser=self._id)
        answers = []
        for home in self._cache.homes(group):
            if connection.closed:
                return None
            ca = connection.ca_for(home)
            lease = Lease(
                connection.session, connection.releases, self._client_key, home, ca, reservation
            )
            try:
                status = await lease.take()
            except FAILED as error:
                answers.append(f"{home.node}: {cause(error)}")
                continue
            if connection.closed:
                lease.release()
                return None
            if status == 200:
                self._cache.found_home(group, home)
                return lease
            if status in (404, 409):
                self._cache.found_home(group, home)
                self._refused.add(target_id)
                self._obstacle = "all are at their limit; wait longer, or add replicas"
                return None
            answers.append(f"{home.node}: {'not the home' if status == 421 else status}")
        self._obstacle = (
            f"no agent takes its reservations ({', '.join(answers[:MAX_PROXIES])}); "
            "check that its home's agent runs, and that this machine can reach it"
        )
        return None

    def _unreserved(self, group: TargetGroup, replica: Replica) -> Selection:
        proxies = self._cache.homes(group)
        if not proxies:
            proxies = [peer for peer in (self.connection.nodes or {}).values() if peer.can_pin]
            random.shuffle(proxies)
            proxies.sort(key=lambda peer: peer.node != replica.node)
        key = group_key(group.app_name, group.protocol)
        pin = standing_pin(self._client_key, key, replica.replica_id)
        return self._selection(group, replica, proxies[:MAX_PROXIES], pin)

    def _selection(
        self,
        group: TargetGroup,
        replica: Replica,
        proxies: list[Peer],
        pin: str,
        lease: Lease | None = None,
    ) -> Selection:
        via = [join_address(peer.ip, peer.peer_port) for peer in proxies if peer.peer_port]
        # The ticket is not validated, because an exception here would leak the reserved slot.
        ticket = Ticket.model_construct(
            version=1,
            app=group.app_name,
            protocol=group.protocol,
            replica=replica,
            via=via or [replica.address],
            pin=pin if via else None,
            ca=self.connection.ca_for(proxies[0]) if via else None,
            reserved=lease is not None,
            model_id=self.model_id,
            trace=self.trace,
        )
        selection = Selection(ticket, self.connection.session, lease, self._released)
        self.connection.selections.add(selection)
        return selection

    def _released(self, selection: Selection) -> None:
        self.connection.selections.discard(selection)
        self._cache.uncount_selection(selection.replica_id, failed=selection._failed)

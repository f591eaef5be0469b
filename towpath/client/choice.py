"""Private. One search for a replica, from the first look to a ticket."""

import asyncio
import random
import secrets
import time
from dataclasses import dataclass

from towpath.client.errors import NoReplica, TowpathError
from towpath.client.http import FAILED, cause
from towpath.client.lease import Lease
from towpath.client.link import Link
from towpath.client.policy import Policy, Replica, less_loaded_of_two, prefer_model
from towpath.client.selection import Selection
from towpath.client.ticket import Ticket
from towpath.client.view import View
from towpath.config.app import Protocol
from towpath.config.units import join_address
from towpath.wire.report import Reservation
from towpath.wire.targets import Peer, TargetGroup, group_key, standing_pin

MAX_PAUSE_S = 0.25
MAX_PROXIES = 4
TRIES_PER_PAUSE = 4
UNKNOWN_APP_S = 1.0
"""An app that was just applied gets this long to appear in the feed."""
GRPC_MIN_AGE_S = 0.25
"""A user's stub does not repeat a call whose pin came early, so proxies get a head start."""


@dataclass(frozen=True)
class Wish:
    app: str
    protocol: Protocol | None
    model_id: str | None
    policy: Policy | None
    reserve: bool
    ttl_s: float
    trace: dict[str, str]


class Choice:
    UNHEARD = "the controller has not answered; check that it runs"

    def __init__(self, link: Link, view: View, wish: Wish) -> None:
        self.obstacle = self.UNHEARD
        """What stood in the way last, and the remedy."""
        self._link = link
        self._view = view
        self._wish = wish
        self._id = secrets.token_hex(8)
        self._draw = random.uniform(0, 100)
        self._refused: set[str] = set()
        self._missing_since: float | None = None

    async def run(self) -> Selection:
        pause_s = 0.01
        while not self._link.closed:
            group = self._group()
            if group and group.targets:
                if selection := await self._try(group):
                    return selection
                await asyncio.sleep(random.uniform(pause_s / 2, pause_s))
                pause_s = min(2 * pause_s, MAX_PAUSE_S)
                continue
            if group:
                why = group.unavailable or "none is running"
                self.obstacle = f"{why.rstrip('.')}; see `towpath status`"
                if group.hold_s:
                    self._link.wake(self._wish.app)
            await self._link.news(0.5)
        raise TowpathError("The client was closed; choose inside its `async with`.")

    def _group(self) -> TargetGroup | None:
        if self._view.groups is None or self._link.nodes is None:
            return None
        if group := self._view.group(self._wish.protocol):
            self._missing_since = None
            return group
        kind = f"{self._wish.protocol} app" if self._wish.protocol else "app"
        self.obstacle = f"there is no {kind} of that name; see `towpath status`"
        self._missing_since = self._missing_since or time.monotonic()
        if time.monotonic() - self._missing_since >= UNKNOWN_APP_S:
            raise NoReplica(f"There is no {kind} named {self._wish.app}; see `towpath status`.")
        return None

    async def _try(self, group: TargetGroup) -> Selection | None:
        limited = group.max_ongoing_requests is not None
        if limited and not self._view.homes(group):
            self.obstacle = "its limit needs a healthy HAProxy, and none runs; see `towpath status`"
            return None
        if not (limited and self._wish.reserve):
            min_age_s = GRPC_MIN_AGE_S if group.protocol == "grpc" else 0
            replica = self._pick(group, min_age_s)
            if replica is None:
                return None
            self._view.hold(replica.replica_id)
            return self._unreserved(group, replica)
        for _ in range(TRIES_PER_PAUSE):
            if self._view.group(self._wish.protocol) is not group:
                break
            if (replica := self._pick(group)) is None:
                self._refused.clear()
                break
            if lease := await self._reserve(group, replica):
                return self._selection(group, replica, [lease.home], lease.pin, lease)
        return None

    def _pick(self, group: TargetGroup, min_age_s: float = 0) -> Replica | None:
        wish = self._wish
        replicas = self._view.replicas(
            group, draw=self._draw, skip=self._refused, min_age_s=min_age_s
        )
        if not replicas:
            self._refused.clear()
            return None
        if wish.policy is None:
            if wish.model_id:
                return prefer_model(replicas, wish.model_id, group.busy_at)
            return less_loaded_of_two(replicas)
        chosen = wish.policy(tuple(replicas))
        if chosen is None and not self._refused:
            self.obstacle = "the policy took none of them; wait longer, or loosen it"
        elif chosen is not None and chosen not in replicas:
            raise TypeError("A policy must return one of the replicas that it was given, or None.")
        return chosen

    async def _reserve(self, group: TargetGroup, replica: Replica) -> Lease | None:
        # Counted before the answer, so that choices made at the same time spread out.
        self._view.hold(replica.replica_id)
        lease = None
        try:
            lease = await self._ask_homes(group, replica.replica_id)
        finally:
            if lease is None:
                self._view.let_go(replica.replica_id)
        return lease

    async def _ask_homes(self, group: TargetGroup, target_id: str) -> Lease | None:
        link, key = self._link, group_key(group.app_name, group.protocol)
        reservation = Reservation(
            group=key, target=target_id, ttl_s=self._wish.ttl_s, chooser=self._id
        )
        answers = []
        for home in self._view.homes(group):
            if link.closed:
                return None
            lease = Lease(link.session, link.tasks, link.client_key, home, reservation)
            try:
                status = await lease.take()
            except FAILED as error:
                answers.append(f"{home.node}: {cause(error)}")
                continue
            if link.closed:
                lease.release()
                return None
            if status == 200:
                self._view.found_home(group, home)
                return lease
            if status in (404, 409):
                self._view.found_home(group, home)
                self._refused.add(target_id)
                self.obstacle = "all are at their limit; wait longer, or add replicas"
                return None
            answers.append(f"{home.node}: {'not the home' if status == 421 else status}")
        self.obstacle = (
            f"no agent takes its reservations ({', '.join(answers[:MAX_PROXIES])}); "
            "check that its home's agent runs, and that this machine can reach it"
        )
        return None

    def _unreserved(self, group: TargetGroup, replica: Replica) -> Selection:
        proxies = self._view.homes(group)
        if not proxies:
            proxies = [peer for peer in (self._link.nodes or {}).values() if peer.can_pin]
            random.shuffle(proxies)
            proxies.sort(key=lambda peer: peer.node != replica.node)
        key = group_key(group.app_name, group.protocol)
        pin = standing_pin(self._link.client_key, key, replica.replica_id)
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
        # Not validated: nothing may raise between taking a slot and handing it over.
        ticket = Ticket.model_construct(
            version=1,
            app=group.app_name,
            protocol=group.protocol,
            replica=replica,
            via=via or [replica.address],
            pin=pin if via else None,
            reserved=lease is not None,
            model_id=self._wish.model_id,
            trace=self._wish.trace,
        )
        selection = Selection(ticket, self._link.session, lease, self._released)
        self._link.selections.add(selection)
        return selection

    def _released(self, selection: Selection) -> None:
        self._link.selections.discard(selection)
        self._view.let_go(selection.replica_id, failed=selection._failed)

"""Reserves and releases replicas' slots for clients, at the home proxy of a limited app."""

import time
from collections.abc import Mapping
from enum import Enum, auto

import structlog

from towpath.agent.limits.reserved_slots import placeholder_pin
from towpath.agent.limits.waiting_clients import GONE_AFTER_S, WaitingClients
from towpath.agent.proxy.driver import Driver
from towpath.agent.proxy.routes import Routing
from towpath.agent.wakeup import Wakeup
from towpath.wire.proxy import Proxy, ProxyError
from towpath.wire.report import Reservation

log = structlog.get_logger()

ADOPTED_TTL_S = 30.0
"""The lifetime of a reservation found in an adopted proxy, which does not store expiry times."""
RECHECK_S = 0.05


class Outcome(Enum):
    RESERVED = auto()
    FULL = auto()
    SPENT = auto()
    UNKNOWN_TARGET = auto()
    NOT_HOME = auto()


class Reservations:
    def __init__(
        self, node: str, routing: Routing, driver: Driver, waiting_clients: WaitingClients
    ) -> None:
        self._node, self._routing, self._driver = node, routing, driver
        self._slots, self._waiting_clients = routing.reserved_slots, waiting_clients
        self._adopted: set[str] = set()
        self._wakeup = Wakeup()

    def adopt(self, found: Mapping[str, tuple[str, str]]) -> None:
        for pin, (group, target) in found.items():
            if not self._slots.spent(pin):
                self._slots.take(pin, group, target, time.monotonic() + ADOPTED_TTL_S)
                self._adopted.add(pin)

    async def reserve(self, pin: str, reservation: Reservation) -> Outcome:
        """Reserve a slot or renew one. If this raises `ProxyError`, nothing new is reserved."""
        await self._driver.started.wait()
        async with self._driver.exclusive() as proxy:
            if self._slots.spent(pin):
                return Outcome.SPENT
            if slot := self._slots.by_pin.get(pin):
                if (slot.group, slot.target) != (reservation.group, reservation.target):
                    return Outcome.SPENT
                slot.expires_at = time.monotonic() + reservation.ttl_s
                self._wakeup.set()
                return Outcome.RESERVED
            group = self._routing.groups.get(reservation.group)
            if group is None or reservation.target not in group.targets:
                return Outcome.UNKNOWN_TARGET
            home, limit = self._routing.home(group), group.max_ongoing_requests
            if home is None or home.node != self._node or limit is None:
                return Outcome.NOT_HOME
            outcome = await self._take(proxy, pin, reservation, limit)
        if reservation.chooser and outcome is Outcome.FULL:
            if not self._waiting_clients:
                self._wakeup.set()
            self._waiting_clients.refused(reservation.chooser, group.app_name, time.monotonic())
        elif reservation.chooser and outcome is Outcome.RESERVED:
            self._waiting_clients.served(reservation.chooser)
        return outcome

    async def release(self, pin: str) -> None:
        """On return the slot is free, unless its request still runs or the proxy fails."""
        await self._driver.started.wait()
        async with self._driver.exclusive() as proxy:
            if self._withdraw(pin):
                await self._free_finished(proxy, [pin])
                self._wakeup.set()

    async def run(self) -> None:
        """Expire slots, and free the withdrawn ones as their requests end."""
        while True:
            await self._wakeup.rest(self._rest_s())
            self._waiting_clients.expire(time.monotonic())
            expired = self._slots.expired(time.monotonic())
            if not expired and not self._withdrawn():
                continue
            async with self._driver.exclusive() as proxy:
                for pin in self._slots.expired(time.monotonic()):
                    slot = self._slots.by_pin[pin]
                    log.info("reservation expired", group=slot.group, replica=slot.target)
                    self._withdraw(pin)
                await self._free_finished(proxy, self._withdrawn())

    def _rest_s(self) -> float | None:
        now = time.monotonic()
        slots = self._slots.by_pin.values()
        due_s = [RECHECK_S if slot.withdrawn else slot.expires_at - now for slot in slots]
        return min([*due_s, GONE_AFTER_S / 2] if self._waiting_clients else due_s, default=None)

    def _withdrawn(self) -> list[str]:
        return [pin for pin, slot in self._slots.by_pin.items() if slot.withdrawn]

    async def _take(self, proxy: Proxy, pin: str, reservation: Reservation, limit: int) -> Outcome:
        async def room() -> int:
            running = await proxy.running_on(reservation.group, reservation.target)
            return limit - running - self._slots.taken(reservation.group, reservation.target)

        await self._driver.sync()
        self._driver.wakeup.set()  # The driver must report other changes that this sync applied.
        route = self._routing.routes.get(reservation.group)
        if route is None or reservation.target not in route.group.targets:
            return Outcome.UNKNOWN_TARGET
        if reservation.target in route.avoid or await room() < 1:
            return Outcome.FULL
        self._slots.take(
            pin, reservation.group, reservation.target, time.monotonic() + reservation.ttl_s
        )
        self._routing.touch([reservation.group])
        reserved = False
        try:
            # Other requests could start until the proxy had the reservation, so count them again.
            await self._driver.sync()
            reserved = await room() >= 0
        finally:
            if not reserved:
                self._free(pin)
        self._wakeup.set()
        return Outcome.RESERVED if reserved else Outcome.FULL

    def _withdraw(self, pin: str) -> bool:
        slot = self._slots.withdraw(pin, time.monotonic())
        if slot:
            self._routing.touch([slot.group])
        return slot is not None

    def _free(self, pin: str) -> None:
        self._routing.touch([self._slots.free(pin).group])
        self._adopted.discard(pin)
        self._driver.wakeup.set()

    async def _free_finished(self, proxy: Proxy, pins: list[str]) -> None:
        if proxy.pid is None:
            for pin in pins:
                self._free(pin)
            return
        try:
            await self._driver.sync()
            for pin in pins:
                # An adopted pin may itself be the placeholder of one that was being withdrawn.
                names = [pin, placeholder_pin(pin)] if pin in self._adopted else [pin]
                if not any([await proxy.dispatching(name) for name in names]):
                    self._free(pin)
            await self._driver.sync()
        except ProxyError as error:
            log.debug("reservations not yet freed", cause=str(error))

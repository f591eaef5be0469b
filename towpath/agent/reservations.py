"""Slots that clients hold on replicas of the limited apps whose home is this node."""

import time
from collections.abc import Mapping
from enum import Enum, auto

import structlog

from towpath.agent.decide.choosers import GONE_AFTER_S, Choosers
from towpath.agent.decide.routes import Routing
from towpath.agent.decide.slots import stand_in
from towpath.agent.driver import Driver
from towpath.agent.wakeup import Wakeup
from towpath.wire.proxy import Proxy, ProxyError
from towpath.wire.report import Reservation

log = structlog.get_logger()

ADOPTED_TTL_S = 30.0
"""The proxy does not keep expiry times. A living client renews well within this."""
RECHECK_S = 0.05


class Outcome(Enum):
    HELD = auto()
    FULL = auto()
    SPENT = auto()
    UNKNOWN_TARGET = auto()
    NOT_HOME = auto()


class Reservations:
    def __init__(self, node: str, routing: Routing, driver: Driver, choosers: Choosers) -> None:
        self._node, self._routing, self._driver = node, routing, driver
        self._slots, self._choosers = routing.slots, choosers
        self._adopted: set[str] = set()
        self._wakeup = Wakeup()

    def adopt(self, found: Mapping[str, tuple[str, str]]) -> None:
        for pin, (group, target) in found.items():
            if not self._slots.spent(pin):
                self._slots.take(pin, group, target, time.monotonic() + ADOPTED_TTL_S)
                self._adopted.add(pin)

    async def reserve(self, pin: str, wish: Reservation) -> Outcome:
        """Take a slot, or renew one. Raises `ProxyError`, and then holds nothing new."""
        await self._driver.started.wait()
        async with self._driver.turn() as proxy:
            if self._slots.spent(pin):
                return Outcome.SPENT
            if slot := self._slots.by_pin.get(pin):
                if (slot.group, slot.target) != (wish.group, wish.target):
                    return Outcome.SPENT
                slot.expires_at = time.monotonic() + wish.ttl_s
                self._wakeup.set()
                return Outcome.HELD
            group = self._routing.groups.get(wish.group)
            if group is None or wish.target not in group.targets:
                return Outcome.UNKNOWN_TARGET
            home, limit = self._routing.home(group), group.max_ongoing_requests
            if home is None or home.node != self._node or limit is None:
                return Outcome.NOT_HOME
            outcome = await self._take(proxy, pin, wish, limit)
        if wish.chooser and outcome is Outcome.FULL:
            if not self._choosers:
                self._wakeup.set()
            self._choosers.refused(wish.chooser, group.app_name, time.monotonic())
        elif wish.chooser and outcome is Outcome.HELD:
            self._choosers.served(wish.chooser)
        return outcome

    async def release(self, pin: str) -> None:
        """The slot is free on return, unless its request still runs or the proxy is away."""
        await self._driver.started.wait()
        async with self._driver.turn() as proxy:
            if self._withdraw(pin):
                await self._settle(proxy, [pin])
                self._wakeup.set()

    async def run(self) -> None:
        """Expire slots, and free the withdrawn ones as their requests end."""
        while True:
            await self._wakeup.rest(self._rest_s())
            self._choosers.expire(time.monotonic())
            expired = self._slots.expired(time.monotonic())
            if not expired and not self._withdrawn():
                continue
            async with self._driver.turn() as proxy:
                for pin in self._slots.expired(time.monotonic()):
                    slot = self._slots.by_pin[pin]
                    log.info("reservation expired", group=slot.group, replica=slot.target)
                    self._withdraw(pin)
                await self._settle(proxy, self._withdrawn())

    def _rest_s(self) -> float | None:
        now = time.monotonic()
        slots = self._slots.by_pin.values()
        due_s = [RECHECK_S if slot.withdrawn else slot.expires_at - now for slot in slots]
        return min([*due_s, GONE_AFTER_S / 2] if self._choosers else due_s, default=None)

    def _withdrawn(self) -> list[str]:
        return [pin for pin, slot in self._slots.by_pin.items() if slot.withdrawn]

    async def _take(self, proxy: Proxy, pin: str, wish: Reservation, limit: int) -> Outcome:
        async def room() -> int:
            running = await proxy.running_on(wish.group, wish.target)
            return limit - running - self._slots.taken(wish.group, wish.target)

        await self._driver.sync()
        self._driver.wakeup.set()  # It reports whatever else that sync has applied.
        route = self._routing.routes.get(wish.group)
        if route is None or wish.target not in route.group.targets:
            return Outcome.UNKNOWN_TARGET
        if wish.target in route.avoid or await room() < 1:
            return Outcome.FULL
        self._slots.take(pin, wish.group, wish.target, time.monotonic() + wish.ttl_s)
        self._routing.touch([wish.group])
        held = False
        try:
            # Other requests got in until the proxy lowered the limit, so only now is a count final.
            await self._driver.sync()
            held = await room() >= 0
        finally:
            if not held:
                self._free(pin)
        self._wakeup.set()
        return Outcome.HELD if held else Outcome.FULL

    def _withdraw(self, pin: str) -> bool:
        slot = self._slots.withdraw(pin, time.monotonic())
        if slot:
            self._routing.touch([slot.group])
        return slot is not None

    def _free(self, pin: str) -> None:
        self._routing.touch([self._slots.free(pin).group])
        self._adopted.discard(pin)
        self._driver.wakeup.set()

    async def _settle(self, proxy: Proxy, pins: list[str]) -> None:
        if proxy.pid is None:
            for pin in pins:
                self._free(pin)
            return
        try:
            await self._driver.sync()
            for pin in pins:
                # An adopted pin may itself be the stand-in of one that was being withdrawn.
                names = [pin, stand_in(pin)] if pin in self._adopted else [pin]
                if not any([await proxy.dispatching(name) for name in names]):
                    self._free(pin)
            await self._driver.sync()
        except ProxyError as error:
            log.debug("reservations not yet freed", cause=str(error))

"""The table of slots that clients have reserved at this home proxy.

A reservation is named by a pin, a random id that the client makes and sends with its request.
It is withdrawn in two steps. First the proxy gets a placeholder pin in its place, which no client
knows: no request can use the slot any more, and it still counts against the limit. The slot is
freed only when the proxy then shows no request running under the real pin.
"""

from collections import OrderedDict
from dataclasses import dataclass

SPENT_FOR_S = 120.0
MAX_SPENT = 100_000


def placeholder_pin(pin: str) -> str:
    """Invert every bit, so that an agent which adopts either pin can compute the other."""
    return f"{int(pin, 16) ^ (2**128 - 1):032x}"


@dataclass
class ReservedSlot:
    group: str
    target: str
    expires_at: float
    withdrawn: bool = False


class ReservedSlots:
    def __init__(self) -> None:
        self.by_pin: dict[str, ReservedSlot] = {}
        self._by_group: dict[str, dict[str, str]] = {}
        self._spent: OrderedDict[str, float] = OrderedDict()

    def of(self, group: str) -> dict[str, str]:
        """The group's reservations as the proxy should have them: target ids by pin."""
        return dict(self._by_group.get(group, {}))

    def taken(self, group: str, target: str) -> int:
        return list(self._by_group.get(group, {}).values()).count(target)

    def spent(self, pin: str) -> bool:
        """Whether this pin was released or has expired, and so cannot be reserved again."""
        slot = self.by_pin.get(pin)
        return slot.withdrawn if slot else pin in self._spent or placeholder_pin(pin) in self.by_pin

    def take(self, pin: str, group: str, target: str, expires_at: float) -> None:
        self.by_pin[pin] = ReservedSlot(group, target, expires_at)
        self._by_group.setdefault(group, {})[pin] = target

    def withdraw(self, pin: str, now: float) -> ReservedSlot | None:
        """Mark a pin as spent, even an unknown one. Returns its slot if that was still reserved."""
        self._spent[pin] = now
        self._spent.move_to_end(pin)
        while len(self._spent) > MAX_SPENT or next(iter(self._spent.values())) < now - SPENT_FOR_S:
            self._spent.popitem(last=False)
        slot = self.by_pin.get(pin)
        if slot is None or slot.withdrawn:
            return None
        slot.withdrawn = True
        pins = self._by_group[slot.group]
        pins[placeholder_pin(pin)] = pins.pop(pin)
        return slot

    def free(self, pin: str) -> ReservedSlot:
        slot = self.by_pin.pop(pin)
        pins = self._by_group[slot.group]
        del pins[placeholder_pin(pin) if slot.withdrawn else pin]
        if not pins:
            del self._by_group[slot.group]
        return slot

    def expired(self, now: float) -> list[str]:
        return [pin for pin, s in self.by_pin.items() if not s.withdrawn and s.expires_at <= now]

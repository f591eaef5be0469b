"""The routes that a proxy was last told to serve."""

from collections import Counter
from collections.abc import Iterable, Mapping

from towpath.wire.proxy import ServedGroup


class Routes:
    def __init__(self) -> None:
        self.by_group: dict[str, ServedGroup] = {}
        self._addresses: Counter[str] = Counter()

    def update(self, routes: Mapping[str, ServedGroup], changed: Iterable[str] | None) -> None:
        for key in {*self.by_group, *routes} if changed is None else changed:
            for address in _addresses(self.by_group.pop(key, None)):
                self._addresses[address] -= 1
                if not self._addresses[address]:
                    del self._addresses[address]
            if route := routes.get(key):
                self.by_group[key] = route
                self._addresses.update(_addresses(route))

    def former(self, addresses: Iterable[str]) -> set[str]:
        """The given addresses that are no longer any group's target or home."""
        return {address for address in addresses if address not in self._addresses}


def _addresses(route: ServedGroup | None) -> list[str]:
    if route is None:
        return []
    targets = [target.address for target in route.group.targets.values()]
    return [*targets, route.home] if route.home else targets

"""Computes the proxy's routes from the published target groups and the outages seen here."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from towpath.agent.limits.homes import Homes
from towpath.agent.limits.reserved_slots import ReservedSlots
from towpath.agent.peers.health import Outage
from towpath.config.units import join_address
from towpath.spec.hosts import is_wildcard
from towpath.wire.proxy import ServedGroup
from towpath.wire.targets import Peer, Target, TargetGroup, group_key


def avoided(group: TargetGroup, outage: Outage) -> frozenset[str]:
    """The targets that should get no new request.

    If every target looks dead, all are kept: this node's own probes are the likelier fault.
    """
    down = outage.replicas.intersection(group.targets)
    unheard = (
        {name for name, target in group.targets.items() if target.node in outage.nodes}
        if outage.nodes
        else set()
    )
    choices = (down | unheard, down)
    return next((choice for choice in choices if len(choice) < len(group.targets)), frozenset())


@dataclass
class Refresh:
    changed: set[str] = field(default_factory=set)
    """Keys of routes that are new, different or gone."""
    departed: dict[str, Target] = field(default_factory=dict)
    """Targets that left, by id."""
    address_removed: bool = False
    """Some address is no longer a target or a home, or no longer reserved."""


class Routing:
    """Recomputes only the routes that a change can have touched."""

    def __init__(self, home_terms: Mapping[str, int]) -> None:
        self.groups: dict[str, TargetGroup] = {}
        self.routes: dict[str, ServedGroup] = {}
        """The routes as the last `refresh` computed them."""
        self.outage = Outage()
        self.homes = Homes(home_terms)
        self.reserved_slots = ReservedSlots()
        self.with_wildcards: set[str] = set()
        self._limited: set[str] = set()
        self._stale: set[str] = set()

    @property
    def stale(self) -> bool:
        return bool(self._stale)

    def touch(self, keys: Iterable[str]) -> None:
        """Mark routes for the next `refresh`."""
        self._stale.update(keys)

    def publish(self, changes: Mapping[str, TargetGroup | None]) -> None:
        for key, group in changes.items():
            self._limited.discard(key)
            self.with_wildcards.discard(key)
            if group is None:
                self.groups.pop(key, None)
                continue
            self.groups[key] = group
            if any(map(is_wildcard, group.hosts or ())):
                self.with_wildcards.add(key)
            if group.homes:
                self._limited.add(key)
        for app in {key.partition("/")[0] for key in changes}:
            self.homes.published(app, next(iter(self.groups_of(app).values()), None))
        self.touch(changes)

    def groups_of(self, app: str) -> dict[str, TargetGroup]:
        keys = (group_key(app, "http"), group_key(app, "grpc"))
        return {key: self.groups[key] for key in keys if key in self.groups}

    def observe(self, outage: Outage) -> None:
        before, self.outage = self.outage, outage
        if replicas := before.replicas ^ outage.replicas:
            self.touch(
                k for k, g in self.groups.items() if not g.targets.keys().isdisjoint(replicas)
            )
        if nodes := before.nodes ^ outage.nodes:
            self.touch(
                key
                for key, group in self.groups.items()
                if any(target.node in nodes for target in group.targets.values())
            )
        if before.proxies != outage.proxies:
            self.touch(self._limited)

    def learn_homes(self, terms: Mapping[str, int]) -> list[str]:
        """Take in the home terms that a peer knows, and return the apps whose home moved."""
        return self._rehome(
            app
            for app, term in terms.items()
            if any(self.homes.learn(group, term) for group in self.groups_of(app).values())
        )

    def move_silent_homes(self, now: float) -> list[str]:
        """Move each home whose proxy is silent, and return the apps concerned."""
        silent = self.outage.proxies
        groups = [self.groups[key] for key in self._limited] if silent else []
        return self._rehome(g.app_name for g in groups if self.homes.move_if_silent(g, silent, now))

    def forget_homes(self) -> None:
        """Call this on joining another cluster, where the old home terms do not apply."""
        self.homes = Homes({})
        self.touch(self._limited)

    def home(self, group: TargetGroup) -> Peer | None:
        return self.homes.home(group, self.outage.proxies)

    def refresh(self) -> Refresh:
        result = Refresh()
        for key in self._stale:
            old = self.routes.pop(key, None)
            new = self._route(key)
            if new is not None:
                self.routes[key] = new
            if old != new:
                result.changed.add(key)
                if old is not None:
                    _note_losses(old, new, result)
        self._stale.clear()
        return result

    def _rehome(self, apps: Iterable[str]) -> list[str]:
        moved = sorted(apps)
        self.touch(key for app in moved for key in self.groups_of(app))
        return moved

    def _route(self, key: str) -> ServedGroup | None:
        if (group := self.groups.get(key)) is None:
            return None
        home = self.home(group)
        address = join_address(home.ip, home.peer_port) if home and home.peer_port else None
        return ServedGroup(group, avoided(group, self.outage), address, self.reserved_slots.of(key))


def _note_losses(old: ServedGroup, new: ServedGroup | None, result: Refresh) -> None:
    if new is None or new.home != old.home:
        result.address_removed = True
    elif not old.group.targets.keys() >= set(old.reservations.values()):
        # A target that was removed earlier still had a reservation, which kept its address busy.
        # That reservation may have ended with this change.
        result.address_removed = True
    kept = new.group.targets if new else {}
    if kept is old.group.targets:
        return
    for name, target in old.group.targets.items():
        successor = kept.get(name)
        if successor is not target and (successor is None or successor.address != target.address):
            result.departed[name] = target
            result.address_removed = True

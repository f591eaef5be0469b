"""Which app a request belongs to, and which of its targets should get it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from towpath.spec.hosts import wildcard_of
from towpath.wire.affinity import first_within_bound
from towpath.wire.endpoint import API_PREFIX, EXACTLY, LISTED_AS, model_digest
from towpath.wire.proxy import ServedGroup
from towpath.wire.targets import TargetGroup

ENDPOINT = "endpoint"
"""What `RouteTable.match` gives for the one endpoint. No group has this key."""


class RouteTable:
    """The HTTP routes, by group key and by their pairs of host and path prefix."""

    def __init__(self) -> None:
        self.routes: dict[str, ServedGroup] = {}
        self._keys: dict[tuple[str, str], str] = {}
        self._depth = 0
        self.endpoint_route = API_PREFIX
        self._with_models: set[str] = set()

    @property
    def has_models(self) -> bool:
        return bool(self._with_models)

    def set(self, key: str, route: ServedGroup | None) -> None:
        self._with_models.discard(key)
        if old := self.routes.pop(key, None):
            for claim in _claims(old.group):
                # Another app may have taken over this host and prefix in the same change.
                if self._keys.get(claim) == key:
                    del self._keys[claim]
        if route and route.group.protocol == "http":
            self.routes[key] = route
            self._keys.update(dict.fromkeys(_claims(route.group), key))
            self._depth = max(self._depth, route.group.route_prefix.count("/"))
            if route.group.models:
                self._with_models.add(key)

    def match(self, host_header: str, path: str) -> str | None:
        """The longest whole-segment prefix wins, and any route for the host beats the others."""
        if not path.startswith("/") or path.startswith("/-/"):
            return None
        depth = max(self._depth, self.endpoint_route.count("/"))
        segments = path.split("/", depth + 1)[: depth + 1]
        name = host_name(host_header)
        for host in (name, wildcard_of(name), ""):
            for length in range(len(segments), 0, -1):
                prefix = "/".join(segments[:length])
                if key := self._keys.get((host, prefix)):
                    return key
                if self._with_models and not host and prefix == self.endpoint_route.rstrip("/"):
                    return ENDPOINT
        return None

    def listing(self) -> dict[str, str]:
        endpoint = {self.endpoint_route: LISTED_AS} if self._with_models else {}
        return endpoint | {
            host + (prefix or "/"): self.routes[key].group.app_name
            for (host, prefix), key in sorted(self._keys.items())
        }


def host_name(host_header: str) -> str:
    return host_header.partition(":")[0].lower().removesuffix(".")


def _claims(group: TargetGroup) -> list[tuple[str, str]]:
    if group.endpoint_only:
        return []
    return [(host, group.route_prefix.rstrip("/")) for host in group.hosts or [""]]


def stripped_prefix(group: TargetGroup) -> str:
    """The prefix that is removed from each path, or an empty string."""
    return group.route_prefix.rstrip("/") if group.strip_prefix else ""


def serving(route: ServedGroup, model: str) -> ServedGroup:
    """The route, narrowed to the targets that serve the model. `model` is a `model_digest`."""
    group = route.group
    names = {target.served_model for target in group.targets.values()}
    known = {
        name
        for name in names
        if model in map(model_digest, (group.models or ()) if name is None else [name])
    }
    if known == names:
        return route
    targets = {id_: each for id_, each in group.targets.items() if each.served_model in known}
    return replace(route, group=group.model_copy(update={"targets": targets}))


def choose(
    route: ServedGroup,
    tried: Collection[str],
    running: Mapping[str, int],
    chance: Callable[[], float],
    affinity: str | None = None,
) -> str | None:
    """The id of the target for this affinity key, or else of a least busy one with a free slot.

    A canary gets its share, whatever the number of replicas.
    """
    group = route.group
    usable = [target for target in group.targets if target not in route.avoid]
    usable = [target for target in usable if target not in tried] or usable
    if affinity and affinity.startswith(EXACTLY):
        usable, affinity = [t for t in usable if EXACTLY + t == affinity] or usable, None
    if canary := group.canary:
        wanted = chance() * 100 < canary.percent
        side = [t for t in usable if (group.targets[t].revision == canary.revision) == wanted]
        usable = side or usable
    if limit := group.max_ongoing_requests:
        usable = [target for target in usable if running.get(target, 0) < limit]
    if not usable:
        return None
    if affinity and group.by_prefix:
        return first_within_bound(affinity, {target: running.get(target, 0) for target in usable})
    fewest = min(running.get(target, 0) for target in usable)
    tied = [target for target in usable if running.get(target, 0) == fewest]
    return tied[int(chance() * len(tied))]

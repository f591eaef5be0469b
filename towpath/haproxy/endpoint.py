"""The map entries of the one endpoint: its route, and which backends serve each model's name."""

import json
from collections.abc import Mapping

from towpath.haproxy.layout import GATEWAY, LISTS, ROUTE_ENTRIES, ROUTES, STATE
from towpath.haproxy.route_entry import RouteEntry
from towpath.wire.endpoint import API_PREFIX, LISTED_AS, model_digest
from towpath.wire.targets import TargetGroup


class EndpointRoute:
    """The route exists while some app has models, unless an app has that route itself."""

    def __init__(self) -> None:
        self._with_models: set[str] = set()
        self._on_route: set[str] = set()

    def note(self, key: str, group: TargetGroup | None, route: str) -> None:
        """Call this for each group that changes, and for every group if `route` changes."""
        self._with_models.discard(key)
        self._on_route.discard(key)
        if group is None or group.protocol != "http":
            return
        if group.models:
            self._with_models.add(key)
        if group.route_prefix == route and not (group.hosts or group.endpoint_only):
            self._on_route.add(key)

    def entries(self, route: str) -> dict[tuple[str, str], str]:
        has_gateway = {(STATE, GATEWAY): "yes"} if self._with_models else {}
        if not self._with_models or self._on_route:
            return has_gateway
        prefix = route.rstrip("/")
        entry = RouteEntry("-", GATEWAY, "" if prefix == API_PREFIX else prefix, LISTED_AS)
        return has_gateway | {
            (ROUTE_ENTRIES, GATEWAY): str(entry),
            (ROUTES, f"{prefix}/"): GATEWAY,
            (LISTS, f"{GATEWAY}/routes/1"): f"{json.dumps(route)}:{json.dumps(LISTED_AS)}",
        }


def backends_by_model(group: TargetGroup, backend_of: Mapping[str, str]) -> dict[str, list[str]]:
    """By the digest of a name: the backends of the targets that know their model by that name.

    While a rollout changes `served_model`, the controller publishes the new revision as a canary.
    Each backend, and so each queue, then has one name.
    """
    backends: dict[str | None, set[str]] = {}
    for target, backend in backend_of.items():
        backends.setdefault(group.targets[target].served_model, set()).add(backend)
    by_name = {name: backends[None] for name in group.models or () if None in backends}
    for served, serving in backends.items():
        if served is not None:
            by_name[served] = serving | by_name.get(served, set())
    return {model_digest(name): sorted(serving) for name, serving in by_name.items()}

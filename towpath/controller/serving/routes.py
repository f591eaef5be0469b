"""Who has a route, and when a new route may take paths that another app serves.

An app that is given such a route before it can serve is marked `route_pending`. Until it can
serve, the other app keeps those paths. If no other app has them any more, their requests are held.
The same holds for a model that moves from one app to another.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain

from towpath.controller.serving.endpoint import check_endpoint
from towpath.controller.serving.static_targets import static_addresses, waiting_for
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AddEvent, Effects
from towpath.controller.state.records import AppRecord
from towpath.controller.state.refusals import Conflict
from towpath.spec.app import AppSpec, Autoscaling
from towpath.spec.hosts import wildcard_of


def check_route_is_free(state: ClusterState, app: AppRecord) -> None:
    for claim in app.claims:
        if others := state.claims[claim].keys() - {app.name}:
            raise Conflict(
                f"The route {claim} is in use by app {min(others)}; "
                f"give {app.name} another route or hosts, or delete {min(others)}.",
                f"apps.{app.name}.route",
            )
    check_endpoint(state, app)


def can_serve(state: ClusterState, app: AppRecord) -> bool:
    """Whether an HTTP request would reach a server, at once or after a wake from zero."""
    if app.spec.targets is not None:
        return bool(app.spec.provider or static_addresses(app, app.spec))
    if any(replica.ready and "http" in replica.ports for replica in state.replicas_of(app.name)):
        return True
    if app.stable is None or "http" not in (stable := app.run(app.stable)).protocols:
        return False
    wakes = isinstance(app.spec.replicas, Autoscaling) and app.spec.replicas.min == 0
    return wakes or bool(stable.provider or static_addresses(app, stable))


def may_take_route(state: ClusterState, app: AppRecord) -> bool:
    return can_serve(state, app) and not waiting_for(state, app)


def _prefixes(route: str) -> Iterator[str]:
    """`/a/b`, `/a` and `/`."""
    while route != "/":
        yield route
        route = route.rpartition("/")[0] or "/"
    yield "/"


class Overlaps:
    """Finds the apps whose paths a route would take. It is valid until some route changes."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state

    def of(self, name: str, claims: list[str]) -> Iterator[AppRecord]:
        for claim in claims:
            host, slash, rest = claim.partition("/")
            route = slash + rest
            hosts = list(dict.fromkeys([host, host and wildcard_of(host), ""]))
            taken = [at + prefix for at in hosts for prefix in _prefixes(route)]
            for wider in hosts[1:]:  # A route also beats every longer one that is for more hosts.
                taken += self._below.get(wider + route, ())
            for other in taken:
                for owner in sorted(self._state.claims.get(other, ())):
                    if owner != name and not self._state.apps[owner].route_pending:
                        yield self._state.apps[owner]

    @cached_property
    def _below(self) -> dict[str, list[str]]:
        """The claims for any host or for a wildcard, listed under each of their prefixes."""
        below: dict[str, list[str]] = {}
        for claim in self._state.claims:
            host, slash, rest = claim.partition("/")
            for prefix in _prefixes(slash + rest) if host[:1] in ("", "*") else ():
                below.setdefault(host + prefix, []).append(claim)
        return below


def taking_served_paths(state: ClusterState, specs: Mapping[str, AppSpec]) -> set[str]:
    """Before `specs` are stored: the apps whose new route or models another app serves.

    An app that keeps one of its present routes is left out, as that route must stay published.
    """
    overlaps, taking = Overlaps(state), set()
    for name, spec in specs.items():
        claims, old = spec.claims(name), state.apps.get(name)
        if old and not old.route_pending and not set(old.claims).isdisjoint(claims):
            continue
        had_models = {owner for model in spec.models for owner in state.models.get(model, ())}
        others = chain(overlaps.of(name, claims), (state.apps[n] for n in had_models - {name}))
        if any(can_serve(state, other) for other in others):
            taking.add(name)
    return taking


def take_route(state: ClusterState, app: AppRecord) -> Effects:
    if app.route_pending and may_take_route(state, app):
        yield app.but(route_pending=False)
        yield AddEvent("take route", "the app can now serve", app=app.name)


def serving_meanwhile(state: ClusterState, app: AppRecord) -> str | None:
    """An app that keeps some of this app's paths for now."""
    others = Overlaps(state).of(app.name, app.claims) if app.route_pending else ()
    return next((other.name for other in others), None)

"""The rules for apps that have `models`: what conflicts, and what an operator should know."""

from towpath.controller.refusals import Conflict
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import AppRecord


def check_endpoint(state: ClusterState, app: AppRecord) -> None:
    """Refuse an app that shares a model with another, or puts an app on the endpoint's route."""
    for model in app.spec.models:
        if others := state.models[model] - {app.name}:
            raise Conflict(
                f"The model {model!r} is in use by app {min(others)}; "
                f"give {app.name} another name for it, or remove it from {min(others)}.",
                f"apps.{app.name}.models",
            )
    route = state.settings.gateway_route
    owners = state.claims.get(route, frozenset())
    if state.models and owners and (app.spec.models or app.name in owners):
        raise Conflict(
            f"App {min(owners)} has the route {route}, which the endpoint for models needs; "
            f"give {min(owners)} another route, or move the endpoint with the controller's "
            "--gateway-route.",
            f"apps.{app.name}.{'route' if app.name in owners else 'models'}",
        )


def endpoint_warnings(state: ClusterState, app: AppRecord) -> list[str]:
    """The warnings that `apply` prints for an app that it accepts."""
    warnings = ways_without_a_key(app)
    if app.spec.served_model and not app.spec.models:
        warnings.append("served_model has no effect, as the app has no models; list them")
    route = state.settings.gateway_route
    shadowed = _app_around(state, route) if state.models else None
    if shadowed and (app.spec.models or app.name == shadowed):
        warnings.append(
            f"requests under {route} go to the endpoint for models, and not to app {shadowed}; "
            "the controller's --gateway-route moves the endpoint"
        )
    return warnings


def ways_without_a_key(app: AppRecord) -> list[str]:
    """A warning for each way by which clients reach an app with models past the endpoint."""
    warnings = []
    if app.spec.models and app.claims:
        warnings.append(
            f"the route {app.claims[0]} opens every path of app {app.name} without a key; "
            "remove its route and hosts to serve it only through the endpoint for models"
        )
    if app.spec.models and "grpc" in app.protocols:
        warnings.append(
            f"gRPC calls reach app {app.name} without a key; remove grpc from its protocols "
            "to serve it only through the endpoint for models"
        )
    return warnings


def endpoint_notes(state: ClusterState, app: AppRecord) -> list[str]:
    """An app's notes in status, such as a route conflict caused by a change of `gateway_route`."""
    route = state.settings.gateway_route
    if app.spec.models and (owners := state.claims.get(route)):
        return [
            f"its models cannot be reached, as app {min(owners)} has the route {route}; "
            "change that route or the controller's --gateway-route"
        ]
    return []


def _app_around(state: ClusterState, route: str) -> str | None:
    """The app that would get the requests for this route if the endpoint did not."""
    while route != "/":
        route = route.rpartition("/")[0] or "/"
        if owners := state.claims.get(route):
            return min(owners)
    return None

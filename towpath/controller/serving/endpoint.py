"""The rules for apps that have `models`: what conflicts, and what an operator should know."""

from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import AppRecord
from towpath.controller.state.refusals import Conflict
from towpath.wire.hidden_paths import is_hidden, simplified

_MODEL_PATHS = ("/v1/chat/completions", "/v1/embeddings", "/v1/messages", "/v1/responses")


def check_endpoint(state: ClusterState, app: AppRecord) -> None:
    """Refuse an app that shares a model with another, or puts an app on the endpoint's route."""
    for model in app.spec.models:
        if others := state.models[model].keys() - {app.name}:
            raise Conflict(
                f"The model {model!r} is in use by app {min(others)}; "
                f"give {app.name} another name for it, or remove it from {min(others)}.",
                f"apps.{app.name}.models",
            )
    route = state.settings.gateway_route
    owners = state.claims.get(route, {})
    if state.models and owners and (app.spec.models or app.name in owners):
        raise Conflict(
            f"App {min(owners)} has the route {route}, which the endpoint for models needs; "
            f"give {min(owners)} another route, or move the endpoint with the controller's "
            "--gateway-route.",
            f"apps.{app.name}.{'route' if app.name in owners else 'models'}",
        )


def endpoint_warnings(state: ClusterState, app: AppRecord) -> list[str]:
    """The warnings that `apply` prints for an app that it accepts."""
    warnings = grpc_warnings(app)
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


def grpc_warnings(app: AppRecord) -> list[str]:
    if not (app.spec.models and app.spec.needs_key and "grpc" in app.protocols):
        return []
    return [
        f"gRPC calls to app {app.name} are refused once a key exists, as only HTTP can show one; "
        "give the app needs_key: false to open its gRPC and its own route to everyone"
    ]


def hidden_paths(state: ClusterState, app: AppRecord) -> list[str]:
    """The paths of `sleep`, in every revision that may have a replica."""
    revisions = {app.current, *(replica.revision for replica in state.replicas_of(app.name))}
    sleeps = (kept.run.sleep for kept in app.revisions if kept.number in revisions)
    hooks = (hook for sleep in sleeps if sleep for hook in (*sleep.request, *sleep.wake))
    # Some servers wake by answering a request for a model, and those must stay open to clients.
    return sorted(
        path
        for path in {simplified(hook.path) for hook in hooks}
        if not any(is_hidden(served, [path]) for served in _MODEL_PATHS)
    )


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

"""Draws an app's status again only when its sources have changed.

The simulation compares the result with a status drawn from nothing, so a source that is missing
here fails a test.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from towpath.controller.nodes.load import LOAD, TOTALS
from towpath.controller.nodes.reports import overdue, replica_report, silent
from towpath.controller.publish.app_status import app_status, app_wait
from towpath.controller.rollouts.comparison import compared_period
from towpath.controller.rollouts.node_history import FAILED_NODES
from towpath.controller.rollouts.probation import error_warnings
from towpath.controller.serving.features import unsupported
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.workloads.drains import PUBLISHED_AT
from towpath.controller.workloads.progress import PROGRESS
from towpath.wire.status import AppStatus, Status


def cached_app_status(
    state: ClusterState, slowest: tuple[int, str] | None, *, with_output: bool
) -> Callable[[str], AppStatus]:
    shared = state.cluster, bool(state.nodes), state.claims.get(state.settings.gateway_route)

    @cache
    def liveness(node: str) -> object:
        return state.nodes[node].lost, silent(state, node), overdue(state, node)

    def draw(name: str) -> AppStatus:
        anew = partial(app_status, state, name, slowest, with_output=with_output)
        app, replicas = state.apps.get(name), state.replicas_of(name)
        # The status of these apps also depends on the time, or on other apps.
        if app is None or app.route_pending or app.spec.https or FAILED_NODES.of(state, name):
            return anew()
        if app.move or state.runs_of(name):
            return anew()
        if state.preparations_of(name) or any(each.gpus or not each.active for each in replicas):
            return anew()
        lags = slowest is not None and slowest[0] < (PUBLISHED_AT.of(state, name) or 0)
        sources = (
            shared,
            [(each, replica_report(state, each), liveness(each.node)) for each in replicas],
            [memory.of(state, name) for memory in (PROGRESS, LOAD, TOTALS)],
            lags and app_wait(state, name, slowest),
            compared_period(state, app),
            error_warnings(state, app),
            unsupported(state, app.spec),
        )
        return state.cached(app, f"status {with_output}", sources, anew)

    return draw


def status_document(state: ClusterState, status: Status) -> dict[str, Any]:
    """An unchanged app keeps the same object, so a diff passes over it at once."""
    apps = {
        name: state.cached(state.apps[name], "document", app, app.document)
        if name in state.apps
        else app.document()
        for name, app in status.apps.items()
    }
    return status.model_copy(update={"apps": {}}).document() | {"apps": apps}

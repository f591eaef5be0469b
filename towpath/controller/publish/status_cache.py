"""The status of all apps, of which only those whose sources have changed are drawn anew.

The simulation compares it with a status drawn from nothing, so a source that is missing here fails
a test.
"""

from functools import partial
from typing import Any

from towpath.controller.apps.probation import error_warnings
from towpath.controller.publish.app_status import app_status, app_wait
from towpath.controller.publish.status import status
from towpath.controller.state.cluster_state import ClusterState
from towpath.wire.status import AppStatus, Status


class StatusCache:
    """Only one thread may use it."""

    def __init__(self, *, with_output: bool) -> None:
        self._with_output = with_output
        self._shared_sources: object = None
        self._apps: dict[str, tuple[object, AppStatus]] = {}
        self._documents: dict[str, tuple[AppStatus, dict[str, Any]]] = {}

    def status(self, state: ClusterState) -> Status:
        before, self._apps = self._apps, {}
        if (shared := _shared_sources(state)) != self._shared_sources:
            before, self._shared_sources = {}, shared
        draw = partial(self._app, before, _node_sources(state))
        return status(state, with_output=self._with_output, draw=draw)

    def document(self, state: ClusterState) -> dict[str, Any]:
        """An unchanged app keeps the same object, so a diff passes over it at once."""
        found, before, self._documents = self.status(state), self._documents, {}
        for name, app in found.apps.items():
            last = before.get(name)
            self._documents[name] = last if last and last[0] is app else (app, app.document())
        apps = {name: document for name, (_, document) in self._documents.items()}
        return found.model_copy(update={"apps": {}}).document() | {"apps": apps}

    def _app(
        self,
        before: dict[str, tuple[object, AppStatus]],
        nodes: dict[str, object],
        state: ClusterState,
        name: str,
        slowest: tuple[int, str] | None,
        *,
        with_output: bool,
    ) -> AppStatus:
        sources, last = _sources(state, name, slowest, nodes), before.get(name)
        if sources is None or last is None or last[0] != sources:
            last = sources, app_status(state, name, slowest, with_output=with_output)
        self._apps[name] = last
        return last[1]


def _shared_sources(state: ClusterState) -> object:
    nodes = list(state.nodes.values())
    # The note on what a built-in proxy lacks depends on every node.
    builtin = nodes if any(node.facts.proxy == "builtin" for node in nodes) else None
    owners = state.claims.get(state.settings.gateway_route)
    return state.cluster, bool(nodes), builtin, owners


def _node_sources(state: ClusterState) -> dict[str, object]:
    """By node, what the status of its replicas is drawn from."""
    return {
        name: (node.lost, state.silent(name), state.overdue(name))
        for name, node in state.nodes.items()
    }


def _sources(
    state: ClusterState, name: str, slowest: tuple[int, str] | None, nodes: dict[str, object]
) -> object:
    """All that an app's status is drawn from. None if it also depends on the time or on others."""
    app, view = state.apps.get(name), state.app_views[name]
    if app is None or app.route_pending or view.failed_nodes or state.preparations_of(name):
        return None
    replicas = []
    for replica in state.replicas_of(name):
        if replica.gpus or replica.stage == "draining":
            return None
        replicas.append((replica, state.report_of(replica), nodes[replica.node]))
    lags = slowest is not None and slowest[0] < view.position
    return (
        app,
        replicas,
        view.wait,
        app_wait(state, name, slowest) if lags and not view.wait else None,
        error_warnings(state, app),
        state.scheduling.lacks_room(name),
        view.traffic.copy(),
        view.total,
        view.revisions,
        view.compared and (view.compared.split, view.compared.since, {**view.compared.revisions}),
    )

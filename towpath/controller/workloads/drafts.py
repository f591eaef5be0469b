"""Lets a large apply do most of its work before its step, which holds up all other changes.

The apply first runs on a copy of the state, and then in its step with the same `Drafts`. A draft is
a result that depends on only one app and on the secrets. Checks across apps are never drafted.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from towpath.controller.state.cluster_state import ClusterState

T = TypeVar("T")


class Drafts:
    def __init__(self) -> None:
        self._basis: ClusterState | None = None
        self._by_app: defaultdict[str, dict[object, Any]] = defaultdict(dict)

    def rebase(self, state: ClusterState) -> None:
        """Drop the drafts that this state has outdated."""
        basis, self._basis = self._basis, state
        if basis is None or basis.secrets != state.secrets:
            self._by_app.clear()
            return
        for name in list(self._by_app):
            if _all_of(basis, name) != _all_of(state, name):
                del self._by_app[name]

    def get(self, app: str, part: object, make: Callable[..., T], *arguments: object) -> T:
        if part not in (drafts := self._by_app[app]):
            drafts[part] = make(*arguments)
        found: T = drafts[part]
        return found


def _all_of(state: ClusterState, app: str) -> object:
    replicas = [*state.replicas_of(app), *state.run_replicas_of(app)]
    return state.apps.get(app), replicas, state.runs_of(app)

"""Counts the requests of an app's revisions over one period, so that status can compare them.

The period begins when the newest revision first has a ready replica. It begins again when the
canary's share changes, since counts from before would then show neither share.
"""

from collections.abc import Mapping

from towpath.controller.state.cluster_state import ClusterState, ComparedCounts
from towpath.controller.state.records import AppRecord
from towpath.wire.report import Counts


def _split(app: AppRecord) -> tuple[int, float | None]:
    return app.current, app.spec.canary if app.in_canary else None


def compared_counts(state: ClusterState, app: AppRecord) -> ComparedCounts | None:
    """None until the present period has had a request."""
    compared = state.app_views[app.name].compared
    return compared if compared and compared.split == _split(app) else None


def count_for_comparison(state: ClusterState, app: AppRecord, new: Mapping[int, Counts]) -> None:
    if not any(counts.requests or counts.errors for counts in new.values()):
        return
    if (compared := compared_counts(state, app)) is None:
        replicas = state.replicas_of(app.name)
        if not any(each.ready and each.revision == app.current for each in replicas):
            return
        compared = ComparedCounts(_split(app), since=round(state.wall, 3))
        state.app_views[app.name].compared = compared
    for revision, counts in new.items():
        compared.revisions[revision] = compared.revisions.get(revision, Counts()) + counts

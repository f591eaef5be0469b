"""Watches the answers of a new revision during its rollout, for `max_error_rate` and warnings."""

from towpath.controller.apps.error_rates import WARNING_PERCENT, Comparison
from towpath.controller.state.cluster_state import ClusterState, RolloutCounts
from towpath.controller.state.records import AppRecord
from towpath.wire.report import Counts, Failure

MAX_DOUBT_S = 60.0
"""How long a rollout pauses while its error rate looks too high, but on too few requests."""
WARN_FOR_S = 300.0
"""How long after a rollout its errors are still a warning in status."""
MIN_REQUESTS_TO_WARN = 5


def track_rollout(state: ClusterState, app: AppRecord) -> None:
    """Note the counts at which a rollout began, and when it ended."""
    view = state.app_views[app.name]
    if view.rollout and view.rollout.new != app.current:
        view.rollout = None
    if app.stable is not None and app.rolling and view.rollout is None:
        view.rollout = RolloutCounts(app.stable, app.current, dict(view.revisions))
    elif view.rollout and not app.rolling and view.rollout.ended_at is None:
        view.rollout.ended_at = state.now


def _compare(state: ClusterState, app: AppRecord, rollout: RolloutCounts) -> Comparison:
    def since_start(revision: int) -> Counts:
        now = state.app_views[app.name].revisions.get(revision, Counts())
        then = rollout.at_start.get(revision, Counts())
        return Counts(
            requests=max(now.requests - then.requests, 0), errors=max(now.errors - then.errors, 0)
        )

    return Comparison(since_start(rollout.new), since_start(rollout.stable))


def too_many_errors(state: ClusterState, app: AppRecord) -> Failure | None:
    rollout, limit = state.app_views[app.name].rollout, app.spec.max_error_rate
    if not rollout or not limit or not (found := _compare(state, app, rollout)).is_worse(limit):
        return None
    return Failure(cause=f"{found.describe(rollout.stable)}; max_error_rate is {limit:g}%")


def probation_s(state: ClusterState, app: AppRecord) -> float:
    """How long a new replica must be healthy before an old one may leave for it."""
    rollout, limit = state.app_views[app.name].rollout, app.spec.max_error_rate
    if not rollout or not limit:
        return app.spec.min_healthy
    if _compare(state, app, rollout).looks_worse(limit):
        return max(app.spec.min_healthy, MAX_DOUBT_S)
    # The counts of its first requests have to arrive from every proxy.
    return max(app.spec.min_healthy, 2 * state.settings.report_interval)


def error_warnings(state: ClusterState, app: AppRecord) -> list[str]:
    rollout, limit = state.app_views[app.name].rollout, app.spec.max_error_rate
    if not rollout or (rollout.ended_at is not None and state.now > rollout.ended_at + WARN_FOR_S):
        return []
    found = _compare(state, app, rollout)
    if not found.is_worse(limit or WARNING_PERCENT, MIN_REQUESTS_TO_WARN):
        return []
    remedy = f"`towpath rollback {app.name}` goes back"
    if not limit:
        remedy += ", and max_error_rate would do so by itself"
    return [f"revision {rollout.new} {found.describe(rollout.stable)}; {remedy}"]

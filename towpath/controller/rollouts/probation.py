"""Watches the answers of a new revision during its rollout, for `max_error_rate` and warnings."""

from typing import NamedTuple

from towpath.controller.nodes.load import TOTALS, Totals
from towpath.controller.rollouts.error_rates import WARNING_PERCENT, Comparison
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Effects, Memory
from towpath.controller.state.records import AppRecord
from towpath.wire.report import Failure

MAX_DOUBT_S = 60.0
"""How long a rollout pauses while its error rate looks too high, but on too few requests."""
WARN_FOR_S = 300.0
"""How long after a rollout its errors are still a warning in status."""
MIN_REQUESTS_TO_WARN = 5


class Rollout(NamedTuple):
    stable: int
    new: int
    at_start: Totals
    ended_at: float | None = None


ROLLOUTS = Memory[Rollout | None](AppRecord, None)


def track_rollout(state: ClusterState, app: AppRecord) -> Effects:
    """Remember the counts at which a rollout began, and when it ended."""
    rollout = ROLLOUTS.of(state, app.name)
    if rollout and rollout.new == app.current:
        if not app.rolling and rollout.ended_at is None:
            yield ROLLOUTS.set(app.name, rollout._replace(ended_at=state.now))
    elif app.stable is not None and app.rolling:
        yield ROLLOUTS.set(app.name, Rollout(app.stable, app.current, TOTALS.of(state, app.name)))
    elif rollout:
        yield ROLLOUTS.forget(app.name)


def _compare(state: ClusterState, app: AppRecord, rollout: Rollout) -> Comparison:
    now, then = TOTALS.of(state, app.name), rollout.at_start
    return Comparison(now.since(then, rollout.new), now.since(then, rollout.stable))


def too_many_errors(state: ClusterState, app: AppRecord) -> Failure | None:
    rollout, limit = ROLLOUTS.of(state, app.name), app.spec.max_error_rate
    if not rollout or not limit or not (found := _compare(state, app, rollout)).is_worse(limit):
        return None
    return Failure(cause=f"{found.describe(rollout.stable)}; max_error_rate is {limit:g}%")


def probation_s(state: ClusterState, app: AppRecord) -> float:
    """How long a new replica must be healthy before an old one may leave for it."""
    rollout, limit = ROLLOUTS.of(state, app.name), app.spec.max_error_rate
    if not rollout or not limit:
        return app.spec.min_healthy
    if _compare(state, app, rollout).looks_worse(limit):
        return max(app.spec.min_healthy, MAX_DOUBT_S)
    # The counts of its first requests have to arrive from every proxy.
    return max(app.spec.min_healthy, 2 * state.settings.report_interval)


def error_warnings(state: ClusterState, app: AppRecord) -> list[str]:
    rollout, limit = ROLLOUTS.of(state, app.name), app.spec.max_error_rate
    if not rollout or (rollout.ended_at is not None and state.now > rollout.ended_at + WARN_FOR_S):
        return []
    found = _compare(state, app, rollout)
    if not found.is_worse(limit or WARNING_PERCENT, MIN_REQUESTS_TO_WARN):
        return []
    remedy = f"`towpath rollback {app.name}` goes back"
    if not limit:
        remedy += ", and max_error_rate would do so by itself"
    return [f"revision {rollout.new} {found.describe(rollout.stable)}; {remedy}"]

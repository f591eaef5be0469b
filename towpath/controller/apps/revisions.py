"""An app's revisions: which is current, which is stable, and when one has failed."""

from towpath.controller.apps import preparations
from towpath.controller.apps.failures import lasting_failure_in
from towpath.controller.apps.probation import too_many_errors, track_rollout
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import AppRecord, FailedRevision, ReplicaRecord
from towpath.spec.app import AppSpec
from towpath.spec.run import RunSpec
from towpath.wire.report import Failure
from towpath.wire.status import Revision

KEPT_REVISIONS = 10


def with_new_revision(state: ClusterState, app: AppRecord, run: RunSpec) -> AppRecord:
    number = max((revision.number for revision in app.revisions), default=0) + 1
    revisions = [*app.revisions, Revision(number=number, created_at=round(state.wall, 3), run=run)]
    in_use = {app.stable, *(replica.revision for replica in state.replicas_of(app.name))}
    older = [kept for kept in revisions[:-KEPT_REVISIONS] if kept.number in in_use]
    return at_revision(app.but(revisions=older + revisions[-KEPT_REVISIONS:]), number)


def at_revision(app: AppRecord, number: int) -> AppRecord:
    """Make this revision current. An idle app starts one replica, to show now whether it works."""
    whole = whole_spec(app)
    spec = whole.running(app.run(number))
    loses_settings = dict(spec.running(whole.run)) != dict(whole)
    app = app.but(current=number, spec=spec, set_aside=whole if loses_settings else None)
    if number == app.stable:
        return app.but(restarted_at_event=0)  # A restart ends with the canary that it made.
    return app.but(scaled=max(app.scaled, 1))


def whole_spec(app: AppRecord) -> AppSpec:
    """The app's spec, with the settings that its current revision has ruled out put back."""
    if app.set_aside is None:
        return app.spec
    left = app.set_aside.running(app.spec.run)
    lost = {field: value for field, value in app.set_aside if value != getattr(left, field)}
    return app.spec.model_copy(update=lost)


def make_stable(state: ClusterState, app: AppRecord) -> None:
    revisions = [
        kept.model_copy(update={"proven": True}) if kept.number == app.current else kept
        for kept in app.revisions
    ]
    if app.rolling:
        state.note("finish rollout", f"revision {app.current} serves all requests", app=app.name)
    failed = app.failed if app.failed and app.failed.number != app.current else None
    state.put(
        app := app.but(stable=app.current, revisions=revisions, promoted=False, failed=failed)
    )
    track_rollout(state, app)


def lasting_failure(state: ClusterState, replica: ReplicaRecord) -> Failure | None:
    """How a replica ended, if it cannot start or keeps dying."""
    return lasting_failure_in(state.report_of(replica))


def why_hopeless(state: ClusterState, replica: ReplicaRecord) -> Failure | None:
    """Why a replica that is not ready has no claim to room that another app needs.

    A misconfigured one has not failed yet, and keeps its `start_timeout` if nothing needs the room.
    """
    if replica.ready:
        return None
    report = state.report_of(replica)
    if report and report.misconfigured and (check := report.failed_check):
        cause = f"kept failing its check ({check.reason})"
        return Failure(cause=cause, remedy=check.remedy)
    return lasting_failure_in(report)


def roll_back_if_failed(
    state: ClusterState, app: AppRecord, wanted: list[ReplicaRecord]
) -> AppRecord:
    track_rollout(state, app)
    if not app.rolling:
        return app
    for replica in wanted:
        if replica.revision == app.current and (failure := lasting_failure(state, replica)):
            return roll_back(state, app, failure, replica)
    if failure := preparations.worst_failure(state, app) or too_many_errors(state, app):
        return roll_back(state, app, failure)
    return app


def roll_back(
    state: ClusterState, app: AppRecord, failure: Failure, replica: ReplicaRecord | None = None
) -> AppRecord:
    reason = f"revision {app.current} {failure.cause}; returning to revision {app.stable}"
    state.note("roll back", reason, app=app.name, replica=replica)
    failed = FailedRevision(number=app.current, failure=failure)
    app = at_revision(app, app.stable or app.current).but(failed=failed)
    state.put(app)
    track_rollout(state, app)
    return app

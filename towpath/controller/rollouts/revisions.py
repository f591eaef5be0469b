"""An app's revisions: which is current, which is stable, and when one has failed."""

from towpath.controller.nodes.failures import lasting_failure_in
from towpath.controller.nodes.reports import replica_report
from towpath.controller.rollouts import preparations
from towpath.controller.rollouts.plan import Plan
from towpath.controller.rollouts.probation import too_many_errors
from towpath.controller.rollouts.secret_versions import is_up_to_date, todays_versions
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AddEvent, Effects, Memory, Outcome
from towpath.controller.state.records import AppRecord, FailedRevision, Move, ReplicaRecord
from towpath.spec.app import AppSpec
from towpath.spec.run import RunSpec
from towpath.wire.report import Failure
from towpath.wire.status import Revision

KEPT_REVISIONS = 10

PROVEN = Memory[int | None](AppRecord, None)
"""The last revision that had a proven replica before it was stable."""


def with_new_revision(state: ClusterState, app: AppRecord, run: RunSpec) -> AppRecord:
    number = max((revision.number for revision in app.revisions), default=0) + 1
    secrets = todays_versions(state, app.name, run)
    new = Revision(number=number, created_at=round(state.wall, 3), run=run, secrets=secrets)
    revisions, in_use = [*app.revisions, new], state.revisions_in_use(app)
    older = [kept for kept in revisions[:-KEPT_REVISIONS] if kept.number in in_use]
    return at_revision(app.but(revisions=older + revisions[-KEPT_REVISIONS:]), number)


def with_todays_secrets(state: ClusterState, app: AppRecord, number: int) -> AppRecord:
    """Go back to this revision, or to its like, so that no replaced secret is revived."""
    if is_up_to_date(state, app.revision(number)):
        return at_revision(app, number)
    return with_new_revision(state, app, app.run(number))


def at_revision(app: AppRecord, number: int) -> AppRecord:
    """Make this revision current. An idle app starts one replica, to show now whether it works."""
    whole = whole_spec(app)
    spec = whole.running(app.run(number))
    loses_settings = dict(spec.running(whole.run)) != dict(whole)
    app = app.but(current=number, spec=spec, move=None, set_aside=whole if loses_settings else None)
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


def finish_rollout(state: ClusterState, app: AppRecord, plan: Plan) -> Effects:
    """Make the current revision the stable one, once it has proven itself and serves alone."""
    proven = (member for member in plan.keep if member.proven and member.revision == app.current)
    needs_no_proof = app.spec.targets is not None or app.spec.kind == "job"
    if app.stable == app.current or not (needs_no_proof or any(proven)):
        return
    yield PROVEN.set(app.name, app.current)
    if app.move or (app.rolling and (app.in_canary or not plan.complete)):
        return
    revisions = [
        kept.model_copy(update={"proven": True}) if kept.number == app.current else kept
        for kept in app.revisions
    ]
    if app.rolling:
        yield AddEvent(
            "finish rollout", f"revision {app.current} serves all requests", app=app.name
        )
    failed = None if app.failed_to_start else app.failed
    yield app.but(stable=app.current, revisions=revisions, promoted=False, failed=failed)


def awaits_trial(state: ClusterState, app: AppRecord) -> bool:
    """Whether the app wants room to find out if its current revision starts."""
    return app.untried and not (app.in_canary and PROVEN.of(state, app.name) == app.current)


def lasting_failure(state: ClusterState, replica: ReplicaRecord) -> Failure | None:
    """How a replica ended, if it cannot start or keeps dying."""
    return lasting_failure_in(replica_report(state, replica))


def why_hopeless(state: ClusterState, replica: ReplicaRecord) -> Failure | None:
    """Why a replica that is not ready has no claim to room that another app needs.

    A misconfigured one has not failed yet, and keeps its `start_timeout` if nothing needs the room.
    """
    if replica.ready:
        return None
    report = replica_report(state, replica)
    if report and report.misconfigured and (check := report.failed_check):
        cause = f"kept failing its check ({check.reason})"
        return Failure(cause=cause, remedy=check.remedy)
    return lasting_failure_in(report)


def roll_back_if_failed(state: ClusterState, app: AppRecord) -> Effects:
    if app.rolling and (found := rollout_failure(state, app)):
        yield (yield from rolled_back(app, *found))


def rollout_failure(
    state: ClusterState, app: AppRecord
) -> tuple[Failure, ReplicaRecord | None] | None:
    new = (r for r in state.replicas_of(app.name) if r.active and r.revision == app.current)
    replica = next((each for each in new if lasting_failure(state, each)), None)
    failure = lasting_failure(state, replica) if replica else preparations.worst_failure(state, app)
    failure = failure or too_many_errors(state, app)
    return (failure, replica) if failure else None


def rolled_back(
    app: AppRecord, failure: Failure, replica: ReplicaRecord | None
) -> Outcome[AppRecord]:
    """Adds the event, and returns the record for the caller to store."""
    reason = f"revision {app.current} {failure.cause}; returning to revision {app.stable}"
    yield AddEvent("roll back", reason, replica, app=app.name)
    failed = FailedRevision(number=app.current, failure=failure)
    return at_revision(app, app.stable or app.current).but(failed=failed, move=returned(app))


def returned(app: AppRecord) -> Move | None:
    return app.move and Move(group=app.move.group, stage="returned")

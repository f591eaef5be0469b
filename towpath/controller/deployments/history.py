"""Each apply that changes something is kept as a deployment, which can be undone."""

from collections.abc import Mapping, Set
from typing import NamedTuple

from towpath.controller.rollouts.revisions import at_revision, whole_spec, with_new_revision
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Drop, Effects, Outcome
from towpath.controller.state.records import AppRecord, DeploymentRecord, UndoRecord
from towpath.controller.state.refusals import Conflict, NotFound
from towpath.controller.workloads import commands
from towpath.controller.workloads.drafts import Drafts
from towpath.controller.workloads.progress import PROGRESS
from towpath.spec.app import AppSpec
from towpath.wire.status import Change, Changes

KEPT_DEPLOYMENTS = 200
UNDOABLE = 10
"""For each project. The files of their sources are kept as long."""


class Origin(NamedTuple):
    by: str | None = None
    message: str | None = None
    commit: str | None = None
    project: str | None = None


def listed(state: ClusterState) -> list[DeploymentRecord]:
    return sorted(state.deployments.values(), key=lambda each: each.id)


def recording(
    state: ClusterState, change: Outcome[dict[str, Change]], origin: Origin
) -> Outcome[Changes]:
    changes = yield from change
    if not (apps := {n: c.revision for n, c in changes.items() if c.action != "unchanged"}):
        return Changes(apps=changes)
    earlier = listed(state)
    number = earlier[-1].id + 1 if earlier else 1
    fields = {name: changes[name].fields for name in apps if name in state.apps and apps[name]}
    at = round(state.wall, 3)
    yield DeploymentRecord(id=number, at=at, apps=apps, fields=fields, **origin._asdict())
    before = [state.apps[name] for name in apps if name in state.apps]
    yield UndoRecord(
        id=number,
        specs={
            app.name: whole_spec(app).running(app.run(_served(app) or app.current))
            for app in before
        },
        never_served=[a.name for a in before if not _served(a) and apps[a.name] != a.current],
        taken_from={a.name: a.project for a in before if a.project and a.project != origin.project},
    )
    forgotten = earlier[: 1 - KEPT_DEPLOYMENTS]
    final = [each for each in earlier if each.project == origin.project][: 1 - UNDOABLE]
    yield from map(Drop, forgotten)
    yield from (
        Drop(state.undos[k]) for k in sorted({e.key for e in final + forgotten} & {*state.undos})
    )
    return Changes(apps=changes, deployment=number)


def _served(app: AppRecord) -> int | None:
    """An app that is switched off proves no revision, and so keeps pace with its source."""
    return app.current if app.spec.replicas == 0 and not app.held else app.stable


def find_undo(state: ClusterState, number: int | None, project: str | None, by: str) -> UndoRecord:
    known = [each for each in listed(state) if project in (None, each.project)]
    if not (found := [each for each in known if number in (None, each.id)]):
        raise NotFound("There is no such deployment; `towpath deployments` lists them.")
    if found[-1].key not in state.undos:
        raise Conflict(
            f"Only the last {UNDOABLE} deployments can be undone, and none whose apps have been "
            "deleted; apply an earlier file."
        )
    if number is None and project is None:
        _check_is_own(state, found[-1], by)
    return state.undos[found[-1].key]


def _check_is_own(state: ClusterState, last: DeploymentRecord, by: str) -> None:
    """For an undo that names no deployment, and so could reverse a colleague's."""
    if last.by != by and any(each.project != last.project for each in state.deployments.values()):
        raise Conflict(
            f"The last deployment, {last.id}, was made by {last.by}, and this cluster has several "
            "projects; give its ID or your --project, as `towpath deployments` shows them."
        )


def undo(state: ClusterState, number: int, lookups: commands.Lookups, by: str) -> Outcome[Changes]:
    before = find_undo(state, number, None, by)
    deployment = state.deployments[before.key]
    if before.never_served:
        raise Conflict(
            f"No revision of {before.never_served[0]} had served before deployment {number}, "
            "so there is none to return to; apply a corrected file."
        )
    project = deployment.project
    ours = [n for n in deployment.apps if n not in state.apps or state.apps[n].project == project]
    apps = [
        _as_before(state, n, before.specs[n]).but(project=before.taken_from.get(n, project))
        for n in ours
        if n in before.specs
    ]
    created = [state.apps[name] for name in ours if name in state.apps and name not in before.specs]
    why = f"deployment {number} was undone"
    change = commands.replace_apps(state, apps, created, lookups, why, Drafts())
    return recording(state, change, Origin(by, f"undo deployment {number}", None, project))


def _as_before(state: ClusterState, name: str, spec: AppSpec) -> AppRecord:
    """There is no canary and no `pre_deploy` on the way back."""
    old = state.apps.get(name) or AppRecord(name=name, spec=spec, revisions=[], current=0)
    app = commands.with_settings(old, spec).but(set_aside=None, promoted=True)
    alike = [r for r in old.revisions if commands.is_like(state, r, spec.run)]
    if served := [
        r.number for r in alike if r.proven or (r.number == old.current and not old.held)
    ]:
        return at_revision(app, old.stable if old.stable in served else served[-1])
    return with_new_revision(state, app, spec.run)


def judge_deployments(state: ClusterState, waiting: Set[str]) -> Effects:
    """A deployment is not judged while one of its apps is `waiting` to be reconciled."""
    for deployment in state.deployments.values():
        if deployment.outcome == "RUNNING" and waiting.isdisjoint(deployment.apps.keys()):
            yield deployment.but(outcome=_outcome(state, deployment.apps))


def _outcome(state: ClusterState, revisions: Mapping[str, int | None]) -> str:
    found = set()
    for name, number in revisions.items():
        if number is None:
            continue
        if (app := state.apps.get(name)) is None:
            found.add("REPLACED")
        elif app.stable == number == app.current:
            continue
        elif (app.failed and app.failed.number == number) or PROGRESS.of(state, name).cannot_start:
            return "FAILED"
        elif app.current != number:
            found.add("REPLACED")
        elif app.count or app.move:
            found.add("RUNNING")
    return next((each for each in ("RUNNING", "REPLACED") if each in found), "SUCCEEDED")


def kept_sources(state: ClusterState) -> set[str]:
    runs = [revision.run for app in state.apps.values() for revision in app.revisions]
    runs += [spec for each in state.undos.values() for spec in each.specs.values()]
    return {run.source for run in runs if run.source}

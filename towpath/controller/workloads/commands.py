"""What operators ask of apps."""

import difflib
from collections.abc import Iterator, Mapping

from towpath.config.app import MAX_APPS, command_warnings
from towpath.controller.nodes.protocol import check_apps
from towpath.controller.nodes.shutdown import resume
from towpath.controller.rollouts import preparations
from towpath.controller.rollouts.moves import at_stage, lacks_pre_deploy, with_move
from towpath.controller.rollouts.node_history import FAILED_NODES
from towpath.controller.rollouts.revisions import (
    at_revision,
    returned,
    whole_spec,
    with_new_revision,
    with_todays_secrets,
)
from towpath.controller.rollouts.secret_versions import is_up_to_date
from towpath.controller.serving import certificates, routes, static_targets
from towpath.controller.serving.endpoint import endpoint_warnings
from towpath.controller.serving.features import check_limit_can_hold, unsupported
from towpath.controller.serving.offers import check_fallbacks, provider_warnings
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AddEvent, Drop, Outcome, collect
from towpath.controller.state.records import AppRecord, Lookup
from towpath.controller.state.refusals import Conflict, Invalid, NotFound
from towpath.controller.workloads import replicas
from towpath.controller.workloads.drafts import Drafts
from towpath.controller.workloads.ownership import check_links, check_project
from towpath.spec.app import AppSpec, Autoscaling
from towpath.spec.run import RunSpec
from towpath.wire.status import Change, Revision

Lookups = Mapping[str, Lookup]
"""What the host names in targets resolve to. An app is never published without its addresses."""

_NO_LOOKUPS: Lookups = {}
_MOST_COMPARED = 300
"""Among more apps than this, a search for a similar name would delay other requests."""


def find(state: ClusterState, name: str) -> AppRecord:
    if name not in state.apps:
        if owners := state.models.get(name):
            raise NotFound(f"There is no app {name!r}; that is a model of app {min(owners)}.")
        compared = state.apps if len(state.apps) <= _MOST_COMPARED else ()
        near = difflib.get_close_matches(name[:100], compared, n=1)
        remedy = f"did you mean {near[0]}?" if near else "`towpath status` lists the apps."
        raise NotFound(f"There is no app {name[:100]!r}; {remedy}")
    return state.apps[name]


def apply(
    state: ClusterState,
    specs: Mapping[str, AppSpec],
    lookups: Lookups = _NO_LOOKUPS,
    *,
    prune: bool = False,
    project: str | None = None,
    take_over: bool = False,
    drafts: Drafts | None = None,
) -> Outcome[dict[str, Change]]:
    drafts = drafts or Drafts()
    drafts.rebase(state)
    if not take_over:
        check_project(state, specs, project)
    others = (state.apps[name] for name in sorted(state.apps.keys() - specs)) if prune else ()
    pruned = [app for app in others if app.project == project]

    def record(name: str) -> AppRecord:
        return _with_spec(state, name, specs[name]).but(project=project)

    apps = [drafts.get(name, "record", record, name) for name in specs]
    return replace_apps(state, apps, pruned, lookups, "it was applied", drafts)


def replace_apps(
    state: ClusterState,
    apps: list[AppRecord],
    pruned: list[AppRecord],
    lookups: Lookups,
    why: str,
    drafts: Drafts,
) -> Outcome[dict[str, Change]]:
    added = sum(app.name not in state.apps for app in apps)
    if len(state.apps) + added - len(pruned) > MAX_APPS:
        raise Invalid(f"A cluster has at most {MAX_APPS:,} apps; delete some first.")
    for app in apps:
        check_limit_can_hold(state, app.name, app.spec)
    check_apps(state, apps)
    changes = yield from _store_with_routes(state, apps, pruned, lookups, why, drafts)
    for app in pruned:
        changes[app.name] = yield from _delete(state, app)
    yield from certificates.hurry(state, apps)
    yield from resume(state)
    return changes


def _with_spec(state: ClusterState, name: str, spec: AppSpec) -> AppRecord:
    if (old := state.apps.get(name)) is None:
        app = AppRecord(name=name, spec=spec, revisions=[], current=0)
        return with_move(state, with_new_revision(state, app, spec.run))
    app = with_settings(old, spec)
    if old.awaits_apply or not is_like(state, old.revision(old.current), spec.run):
        app = app.but(set_aside=None)
        if old.stable and is_like(state, old.revision(old.stable), spec.run):
            app = at_revision(app, old.stable)
        else:
            app = with_move(state, with_new_revision(state, app, spec.run).but(promoted=False))
        earlier = whole_spec(old)
        loses_command = spec.targets is not None and earlier.targets is None
        if loses_command or not set(earlier.protocols) <= set(spec.protocols):
            app = app.but(set_aside=earlier)
    elif old.rolling and not old.in_canary:
        app = app.but(promoted=True)  # Adding `canary` does not turn a running rollout into one.
    return app


def with_settings(old: AppRecord, spec: AppSpec) -> AppRecord:
    app = old.but(spec=spec)
    if (spec.schedule, spec.timezone) != (old.spec.schedule, old.spec.timezone):
        app = app.but(ticked_at=None)
    # Autoscaling starts from the app's present count.
    return app.but(scaled=old.count) if isinstance(spec.replicas, Autoscaling) else app


def is_like(state: ClusterState, revision: Revision, run: RunSpec) -> bool:
    return dict(run) == dict(revision.run) and is_up_to_date(state, revision)


def _store_with_routes(
    state: ClusterState,
    apps: list[AppRecord],
    pruned: list[AppRecord],
    lookups: Lookups,
    why: str,
    drafts: Drafts,
) -> Outcome[dict[str, Change]]:
    """Routes are checked as they will be afterwards, so that two apps can swap theirs."""
    apps = [
        drafts.get(app.name, "lookups", static_targets.with_lookups, app, lookups) for app in apps
    ]
    taking = routes.taking_served_paths(state, {app.name: app.spec for app in apps})
    after, changes = state.after(apps, dropped=pruned), {}
    check_links(after, apps, [app.name for app in pruned])
    check_fallbacks(state, after, {app.name for app in apps})
    for app in apps:
        routes.check_route_is_free(after, app)
        if app.name in taking and not routes.may_take_route(after, app):
            app = app.but(route_pending=True)
        storing, part = _store_with_warnings(state, after, app, why), ("effects", app.route_pending)
        effects, changes[app.name] = drafts.get(app.name, part, collect, storing)
        yield from effects
    return changes


def _store_with_warnings(
    state: ClusterState, after: ClusterState, app: AppRecord, why: str
) -> Outcome[Change]:
    warnings = endpoint_warnings(after, app) + provider_warnings(app)
    warnings += [f"{field} {text}" for field, text in command_warnings(app.spec)]
    if wait := static_targets.unresolved(app):
        warnings.append(wait.reason)
    change = yield from _store(state, app, why, *warnings)
    yield from static_targets.lookup_events(state.apps.get(app.name), app)
    return change


def _store(state: ClusterState, app: AppRecord, why: str, *more_warnings: str) -> Outcome[Change]:
    old, warnings = state.apps.get(app.name), [*unsupported(state, app.spec), *more_warnings]
    yield app if app.awaits_apply else app.but(failed=None)
    prepares = state.wall if app.spec.prepare or app.spec.pre_deploy else None
    yield FAILED_NODES.forget(app.name)  # The operator may have repaired them.
    if old is None:
        yield AddEvent("create app", why, app=app.name)
        return Change(
            action="created", revision=app.current, warnings=warnings, prepares_from=prepares
        )
    fields = [field for field, value in app.spec if value != getattr(old.spec, field)]
    fields += ["project"] if app.project != old.project else []
    if app.current != old.current or (old.in_canary and not app.in_canary):
        yield AddEvent("start rollout", f"to revision {app.current}, as {why}", app=app.name)
        return Change(
            action="rollout",
            revision=app.current,
            fields=fields,
            restarts=sum(
                r.started and r.revision != app.current for r in state.replicas_of(app.name)
            ),
            canary=app.in_canary and app.restarted_at_event == old.restarted_at_event,
            prepares_from=prepares,
            warnings=warnings,
        )
    if fields:
        yield AddEvent("update app", f"{', '.join(fields)} changed, as {why}", app=app.name)
    action = "updated" if fields else "unchanged"
    return Change(action=action, revision=app.current, fields=fields, warnings=warnings)


def delete(state: ClusterState, name: str) -> Outcome[Change]:
    app = find(state, name)
    check_links(after := state.after([], dropped=[app]), [], [name])
    check_fallbacks(state, after, ())
    for undo in state.undos.values():  # These would keep the app's sources in the store.
        if name in undo.specs and after.apps.keys().isdisjoint(undo.specs):
            yield Drop(undo)
    return (yield from _delete(state, app))


def _delete(state: ClusterState, app: AppRecord) -> Outcome[Change]:
    name = app.name
    yield from (Drop(app), AddEvent("delete app", "an operator asked", app=name))
    yield from map(Drop, state.runs_of(name))
    yield from preparations.cancel(state.preparations_of(name), "its app was deleted")
    for replica in [*state.replicas_of(name), *state.run_replicas_of(name)]:
        if replica.active or replica.resting or replica.dismissed:
            yield from replicas.stop(app, replica, "its app was deleted")
    return Change(action="deleted")


def _with_command(state: ClusterState, name: str, verb: str) -> AppRecord:
    app = find(state, name)
    if app.spec.targets is not None:
        what = "a provider" if app.spec.provider else "targets"
        raise Conflict(f"Cannot {verb} {name}: it has {what}, which someone else runs.")
    return app


def scale(state: ClusterState, name: str, count: int | Autoscaling) -> Outcome[Change]:
    app, warnings = _with_command(state, name, "scale"), []
    if app.spec.kind == "job":
        raise Conflict(f"Cannot scale {name}: it is a job, which `towpath run {name}` starts.")
    if isinstance(count, Autoscaling):
        if app.spec.kind == "worker":
            raise Conflict(f"{name} is a worker, with no requests to autoscale by; give a count.")
        scaled = with_settings(app, app.spec.model_copy(update={"replicas": count}))
        return _store(state, scaled, f"it was scaled to between {count.min} and {count.max}")
    if isinstance(app.spec.replicas, Autoscaling):
        warnings.append("autoscaling is now off; apply the app's file to turn it on again")
    scaled = app.but(spec=app.spec.model_copy(update={"replicas": count}))
    return _store(state, scaled, f"it was scaled to {count}", *warnings)


def restart(state: ClusterState, name: str, why: str = "it was restarted") -> Outcome[Change]:
    """The new revision has today's secrets. If the last one waited for something, so does it."""
    app = _with_command(state, name, "restart")
    restarted = with_new_revision(state, app, app.spec.run).but(promoted=not app.in_canary)
    if app.move:
        if app.awaits_apply:
            raise Conflict(f"The deployment of {name} failed before it served; apply it again.")
        restarted = at_stage(restarted.but(move=app.move), "prepare" if app.held else "roll")
    if app.in_canary:
        # The new revision replaces only the canary, so the stable replicas are marked as well.
        restarted = restarted.but(restarted_at_event=state.last_event + 1)
        yield from preparations.cancel(state.preparations_of(name), "its app was restarted")
    return (yield from _store(state, restarted, why))


def rollback(
    state: ClusterState, name: str, number: int | None = None, lookups: Lookups = _NO_LOOKUPS
) -> Outcome[Change]:
    app = find(state, name)
    kept = [revision.number for revision in app.revisions]
    if number is None:
        # One that differs only in its secrets would, with today's, be the current one again.
        earlier = [
            old.number
            for old in app.revisions
            if old.proven and old.number < app.current
            if is_up_to_date(state, old) or dict(old.run) != dict(app.spec.run)
        ]
        number = app.stable if app.rolling else max(earlier, default=None)
        if number is None:
            raise Conflict(f"{name} has no earlier revision that served; apply a new spec.")
    elif number not in kept:
        listed = ", ".join(map(str, kept))
        raise NotFound(f"{name} has no revision {number}; those kept are {listed}.")
    if lacks_pre_deploy(state, app, number):
        raise Conflict(f"The pre_deploy of revision {number} has not succeeded; apply it again.")
    apps = [with_todays_secrets(state, app, number).but(promoted=True, move=returned(app))]
    for other, its_number in () if app.move else _returning_too(state, app, app.run(number)):
        apps.append(with_todays_secrets(state, other, its_number).but(promoted=True))
    changes = yield from _store_with_routes(
        state, apps, [], lookups, "it was rolled back", Drafts()
    )
    return changes.pop(name).model_copy(update={"together": changes})


def _returning_too(
    state: ClusterState, app: AppRecord, earlier: RunSpec
) -> Iterator[tuple[AppRecord, int]]:
    """The apps that have this one's source, each with its last revision of the earlier source."""
    if app.spec.source in (None, earlier.source):
        return
    for name, other in sorted(state.apps.items()):
        if name != app.name and (other.spec.source, other.project) == (
            app.spec.source,
            app.project,
        ):
            served = (r for r in other.revisions if r.proven and r.run.source == earlier.source)
            if number := max((revision.number for revision in served), default=None):
                yield other, number


def promote(state: ClusterState, name: str, number: int | None = None) -> Outcome[Change]:
    app = find(state, name)
    if not app.in_canary:
        raise Conflict(f"{name} has no canary to promote; apply a change with `canary` set.")
    if number not in (None, app.current):
        raise Conflict(
            f"The canary of {name} is revision {app.current}, not {number}; "
            f"`towpath revisions {name}` shows what changed.",
            "revision",
        )
    return _store(state, app.but(promoted=True), "it was promoted")

"""What operators ask of apps. A command that raises is undone whole."""

import difflib
from collections.abc import Mapping

from towpath.config.app import MAX_APPS, command_warnings
from towpath.controller.apps import preparations, replicas, routes
from towpath.controller.apps.endpoint import endpoint_warnings
from towpath.controller.apps.features import check_limit_can_hold, unsupported
from towpath.controller.apps.revisions import at_revision, whole_spec, with_new_revision
from towpath.controller.nodes.shutdown import resume
from towpath.controller.refusals import Conflict, Invalid, NotFound
from towpath.controller.state.cluster_state import AppView, ClusterState
from towpath.controller.state.records import AppRecord
from towpath.spec.app import AppSpec, Autoscaling
from towpath.wire.status import Change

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
    state: ClusterState, specs: Mapping[str, AppSpec], *, prune: bool = False
) -> dict[str, Change]:
    if not prune and len(state.apps) + sum(name not in state.apps for name in specs) > MAX_APPS:
        raise Invalid(f"A cluster has at most {MAX_APPS:,} apps; delete some first.")
    taking = routes.taking_served_paths(state, specs)
    changes = {name: _put(state, name, spec) for name, spec in specs.items()}
    for name in sorted(state.apps.keys() - specs.keys()) if prune else ():
        changes[name] = delete(state, name)
    # Routes are checked last, so that two apps can swap theirs in one apply.
    for name in specs:
        routes.check_route_is_free(state, app := state.apps[name])
        check_limit_can_hold(state, name, app.spec)
        warnings = [*changes[name].warnings, *endpoint_warnings(state, app)]
        warnings += [f"{field} {text}" for field, text in command_warnings(app.spec)]
        changes[name] = changes[name].model_copy(update={"warnings": warnings})
    routes.defer_routes(state, taking)
    resume(state)
    return changes


def _put(state: ClusterState, name: str, spec: AppSpec) -> Change:
    old = state.apps.get(name)
    if old is None:
        state.app_views[name] = AppView()  # An app of this name may have been deleted just now.
        app = AppRecord(name=name, spec=spec, revisions=[], current=0)
        return _store(state, None, with_new_revision(state, app, spec.run), "it was applied")
    app = old.but(spec=spec)
    if isinstance(spec.replicas, Autoscaling):
        app = app.but(scaled=old.count)  # Autoscaling starts from the app's present count.
    if dict(spec.run) != dict(old.spec.run):
        app = app.but(set_aside=None)
        if old.stable and dict(spec.run) == dict(old.run(old.stable)):
            app = at_revision(app, old.stable)
        else:
            app = with_new_revision(state, app, spec.run).but(promoted=False)
        if spec.targets is not None and (earlier := whole_spec(old)).targets is None:
            app = app.but(set_aside=earlier)
    elif old.rolling and not old.in_canary:
        app = app.but(promoted=True)  # Adding `canary` does not turn a running rollout into one.
    return _store(state, old, app, "it was applied")


def _store(state: ClusterState, old: AppRecord | None, app: AppRecord, why: str) -> Change:
    if (app := app.but(failed=None)) != old:
        state.put(app)
    state.agenda.add("app", app.name)
    state.review(state.replicas_of(app.name))
    state.departures.pop(f"app/{app.name}", None)
    # The operator may have repaired the nodes that failed.
    state.app_views[app.name].failed_nodes.clear()
    warnings = unsupported(state, app.spec)
    if old is None:
        state.note("create app", why, app=app.name)
        return Change(action="created", revision=app.current, warnings=warnings)
    fields = [field for field, value in app.spec if value != getattr(old.spec, field)]
    if app.current != old.current or (old.in_canary and not app.in_canary):
        state.note("start rollout", f"to revision {app.current}, as {why}", app=app.name)
        wanted = [replica for replica in state.replicas_of(app.name) if replica.stage == "wanted"]
        return Change(
            action="rollout",
            revision=app.current,
            fields=fields,
            restarts=sum(replica.revision != app.current for replica in wanted),
            canary=app.in_canary and app.restarted_at_event == old.restarted_at_event,
            warnings=warnings,
        )
    if fields:
        state.note("update app", f"{', '.join(fields)} changed, as {why}", app=app.name)
    action = "updated" if fields else "unchanged"
    return Change(action=action, revision=app.current, fields=fields, warnings=warnings)


def delete(state: ClusterState, name: str) -> Change:
    app = find(state, name)
    state.drop(app)
    state.note("delete app", "an operator asked", app=name)
    preparations.cancel_all(state, name, "its app was deleted")
    for replica in state.replicas_of(name):
        if replica.active or replica.resting or replica.dismissed:
            replicas.stop(state, replica, app.spec.drain_timeout, "its app was deleted")
    state.agenda.add("app", name)
    return Change(action="deleted")


def _with_command(state: ClusterState, name: str, verb: str) -> AppRecord:
    app = find(state, name)
    if app.spec.targets is not None:
        raise Conflict(f"Cannot {verb} {name}: it has targets, which someone else runs.")
    return app


def scale(state: ClusterState, name: str, count: int) -> Change:
    app = _with_command(state, name, "scale")
    scaled = app.but(spec=app.spec.model_copy(update={"replicas": count}))
    change = _store(state, app, scaled, f"it was scaled to {count}")
    if isinstance(app.spec.replicas, Autoscaling):
        warning = "autoscaling is now off; apply the app's file to turn it on again"
        return change.model_copy(update={"warnings": [*change.warnings, warning]})
    return change


def restart(state: ClusterState, name: str) -> Change:
    app = _with_command(state, name, "restart")
    restarted = with_new_revision(state, app, app.spec.run).but(promoted=not app.in_canary)
    if app.in_canary:
        # The new revision replaces only the canary, so the stable replicas are marked as well.
        restarted = restarted.but(restarted_at_event=state.last_event + 1)
        preparations.cancel_all(state, name, "its app was restarted")
    return _store(state, app, restarted, "it was restarted")


def rollback(state: ClusterState, name: str, number: int | None = None) -> Change:
    app = find(state, name)
    kept = [revision.number for revision in app.revisions]
    if number is None:
        earlier = [old.number for old in app.revisions if old.proven and old.number < app.current]
        number = app.stable if app.rolling else max(earlier, default=None)
        if number is None:
            raise Conflict(f"{name} has no earlier revision that served; apply a new spec.")
    elif number not in kept:
        listed = ", ".join(map(str, kept))
        raise NotFound(f"{name} has no revision {number}; those kept are {listed}.")
    earlier_app = at_revision(app, number).but(promoted=True)
    taking = routes.taking_served_paths(state, {name: earlier_app.spec})
    change = _store(state, app, earlier_app, "it was rolled back")
    routes.check_route_is_free(state, state.apps[name])
    routes.defer_routes(state, taking)
    return change


def promote(state: ClusterState, name: str, number: int | None = None) -> Change:
    app = find(state, name)
    if not app.in_canary:
        raise Conflict(f"{name} has no canary to promote; apply a change with `canary` set.")
    if number not in (None, app.current):
        raise Conflict(
            f"The canary of {name} is revision {app.current}, not {number}; "
            f"`towpath revisions {name}` shows what changed.",
            "revision",
        )
    return _store(state, app, app.but(promoted=True), "it was promoted")

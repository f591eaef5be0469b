"""What operators ask of apps."""

import difflib
from collections.abc import Mapping

from towpath.config.app import MAX_APPS, command_warnings
from towpath.controller.nodes.protocol import check_app
from towpath.controller.nodes.shutdown import resume
from towpath.controller.rollouts import preparations
from towpath.controller.rollouts.node_history import FAILED_NODES
from towpath.controller.rollouts.revisions import at_revision, whole_spec, with_new_revision
from towpath.controller.serving import routes, static_targets
from towpath.controller.serving.endpoint import endpoint_warnings
from towpath.controller.serving.features import check_limit_can_hold, unsupported
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AddEvent, Drop, Outcome
from towpath.controller.state.records import AppRecord, Lookup
from towpath.controller.state.refusals import Conflict, Invalid, NotFound
from towpath.controller.workloads import replicas
from towpath.spec.app import AppSpec, Autoscaling
from towpath.wire.status import Change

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
) -> Outcome[dict[str, Change]]:
    if not prune and len(state.apps) + sum(name not in state.apps for name in specs) > MAX_APPS:
        raise Invalid(f"A cluster has at most {MAX_APPS:,} apps; delete some first.")
    for name, spec in specs.items():
        check_limit_can_hold(state, name, spec)
        check_app(state, name, spec)
    pruned = [app for name, app in sorted(state.apps.items()) if name not in specs] if prune else []
    apps = [_with_spec(state, name, spec) for name, spec in specs.items()]
    changes = yield from _store_with_routes(state, apps, pruned, lookups, "it was applied")
    for app in pruned:
        changes[app.name] = yield from delete(state, app.name)
    yield from resume(state)
    return changes


def _with_spec(state: ClusterState, name: str, spec: AppSpec) -> AppRecord:
    if (old := state.apps.get(name)) is None:
        app = AppRecord(name=name, spec=spec, revisions=[], current=0)
        return with_new_revision(state, app, spec.run)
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
    return app


def _store_with_routes(
    state: ClusterState, apps: list[AppRecord], pruned: list[AppRecord], lookups: Lookups, why: str
) -> Outcome[dict[str, Change]]:
    """Routes are checked as they will be afterwards, so that two apps can swap theirs."""
    apps = [static_targets.with_lookups(app, lookups) for app in apps]
    taking = routes.taking_served_paths(state, {app.name: app.spec for app in apps})
    after, changes = state.after(apps, dropped=pruned), {}
    for app in apps:
        routes.check_route_is_free(after, app)
        if app.name in taking and not routes.may_take_route(after, app):
            app = app.but(route_pending=True)
        warnings = endpoint_warnings(after, app)
        warnings += [f"{field} {text}" for field, text in command_warnings(app.spec)]
        if wait := static_targets.unresolved(app):
            warnings.append(wait.reason)
        changes[app.name] = yield from _store(state, app, why, *warnings)
        yield from static_targets.lookup_events(state.apps.get(app.name), app)
    return changes


def _store(state: ClusterState, app: AppRecord, why: str, *more_warnings: str) -> Outcome[Change]:
    old, warnings = state.apps.get(app.name), [*unsupported(state, app.spec), *more_warnings]
    yield app.but(failed=None)
    yield FAILED_NODES.forget(app.name)  # The operator may have repaired them.
    if old is None:
        yield AddEvent("create app", why, app=app.name)
        return Change(action="created", revision=app.current, warnings=warnings)
    fields = [field for field, value in app.spec if value != getattr(old.spec, field)]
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
            warnings=warnings,
        )
    if fields:
        yield AddEvent("update app", f"{', '.join(fields)} changed, as {why}", app=app.name)
    action = "updated" if fields else "unchanged"
    return Change(action=action, revision=app.current, fields=fields, warnings=warnings)


def delete(state: ClusterState, name: str) -> Outcome[Change]:
    app = find(state, name)
    yield from (Drop(app), AddEvent("delete app", "an operator asked", app=name))
    yield from preparations.cancel(state.preparations_of(name), "its app was deleted")
    for replica in state.replicas_of(name):
        if replica.active or replica.resting or replica.dismissed:
            yield from replicas.stop(app, replica, "its app was deleted")
    return Change(action="deleted")


def _with_command(state: ClusterState, name: str, verb: str) -> AppRecord:
    app = find(state, name)
    if app.spec.targets is not None:
        raise Conflict(f"Cannot {verb} {name}: it has targets, which someone else runs.")
    return app


def scale(state: ClusterState, name: str, count: int) -> Outcome[Change]:
    app, warnings = _with_command(state, name, "scale"), []
    if isinstance(app.spec.replicas, Autoscaling):
        warnings.append("autoscaling is now off; apply the app's file to turn it on again")
    scaled = app.but(spec=app.spec.model_copy(update={"replicas": count}))
    return _store(state, scaled, f"it was scaled to {count}", *warnings)


def restart(state: ClusterState, name: str) -> Outcome[Change]:
    app = _with_command(state, name, "restart")
    restarted = with_new_revision(state, app, app.spec.run).but(promoted=not app.in_canary)
    if app.in_canary:
        # The new revision replaces only the canary, so the stable replicas are marked as well.
        restarted = restarted.but(restarted_at_event=state.last_event + 1)
        yield from preparations.cancel(state.preparations_of(name), "its app was restarted")
    return (yield from _store(state, restarted, "it was restarted"))


def rollback(
    state: ClusterState, name: str, number: int | None = None, lookups: Lookups = _NO_LOOKUPS
) -> Outcome[Change]:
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
    changes = yield from _store_with_routes(state, [earlier_app], [], lookups, "it was rolled back")
    return changes[name]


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

"""Sets an autoscaled app's count from the load that the proxies report."""

import math

from towpath.controller.apps.autoscale import Autoscaler, autoscale
from towpath.controller.apps.demands import awaits_trial, failed_to_start
from towpath.controller.apps.revisions import lasting_failure
from towpath.controller.nodes.confirm import unheard_proxies, unheard_user
from towpath.controller.scheduler.outputs import Outlook
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import AppRecord, ReplicaRecord
from towpath.spec.app import Autoscaling


def rescale(state: ClusterState, app: AppRecord, active: list[ReplicaRecord]) -> AppRecord:
    config, view = app.spec.replicas, state.app_views[app.name]
    if failed_to_start(app) and any(state.ready_at.get(each.id) == state.now for each in active):
        state.put(app := app.but(failed=None))
    if not isinstance(config, Autoscaling):
        view.autoscaler = None
        return app
    # At a count of zero, any running requests are the last ones of an evicted replica.
    running = sum(view.running().values()) if app.count else 0
    load = max(view.waiting + running, int(view.woken))
    view.woken = False
    if _has_yet_to_serve(state, app, active):
        view.touch(state.now + state.settings.report_interval)
    memory = view.autoscaler
    count, after = autoscale(config, app.count, memory, load=load, certain=True, now=state.now)
    requests = "1 request is" if load == 1 else f"{load} requests are"
    reason = f"{requests} running or waiting" if count else "it is idle"
    if count and config.min == 0 and _waits_for_nobody(state, app, active):
        count, after, reason = 0, Autoscaler(0, False, state.now), "no request waits for it"
    if count < app.count and _may_be_used_unheard(state, app, active):
        count, after = autoscale(config, app.count, memory, load=load, certain=False, now=state.now)
    view.autoscaler = after
    if count and (due := after.next_change(config)) < math.inf:
        state.agenda.add_at(due, "app", app.name)
    # An app that cannot get room goes up and down with every request. That is said only once.
    if count != app.count and app.name not in state.scheduling.refused:
        state.note("autoscale", f"from {app.count} to {count}, as {reason}", app=app.name)
    if not count and _can_never_fit(state, app):
        state.scheduling.refused.add(app.name)
    app = app.but(scaled=count)
    state.put(app)
    return app


def _may_be_used_unheard(state: ClusterState, app: AppRecord, active: list[ReplicaRecord]) -> bool:
    unheard = unheard_proxies(state)
    for node in unheard:
        state.agenda.add_after(node, ("app", app.name))
    return any(unheard_user(state, unheard, each.id) for each in active if each.served)


def _can_never_fit(state: ClusterState, app: AppRecord) -> bool:
    unmet = state.scheduling.unmet.get(app.name)
    return unmet is not None and unmet.outlook is Outlook.NEVER


def _has_yet_to_serve(state: ClusterState, app: AppRecord, active: list[ReplicaRecord]) -> bool:
    """An app does not count as idle while it starts, wakes or rolls out, unless it cannot."""
    if _can_never_fit(state, app):
        return False
    if any((not r.served or r.sleep) and not lasting_failure(state, r) for r in active):
        return True
    return app.count > 0 and (not active or (app.rolling and not app.in_canary))


def _waits_for_nobody(state: ClusterState, app: AppRecord, active: list[ReplicaRecord]) -> bool:
    """Whether the app still lacks room for its first replica, but no request waits any more."""
    view, unmet = state.app_views[app.name], state.scheduling.unmet.get(app.name)
    # A trial that would have to evict a higher priority is put off until the first request.
    on_trial = awaits_trial(state, app) and not (unmet and unmet.outranked)
    if on_trial or any(replica.stage == "wanted" for replica in active):
        return False
    if state.now < view.woken_until:
        state.agenda.add_at(view.woken_until, "app", app.name)
    lacks_room = bool(active or unmet)
    return lacks_room and not view.awaited(state.now)

"""Sets an autoscaled app's count from the load that the proxies report."""

import math
from dataclasses import replace

from towpath.controller.nodes.confirm import unheard_proxies, unheard_user
from towpath.controller.nodes.load import LOAD, Load
from towpath.controller.rollouts.revisions import awaits_trial, lasting_failure
from towpath.controller.scheduler.inventory import UNMET
from towpath.controller.scheduler.outputs import Outlook
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AddEvent, Await, AwaitTime, Effects, Memory
from towpath.controller.state.lifecycle import Life
from towpath.controller.state.records import AppRecord, ReplicaRecord
from towpath.controller.workloads.autoscale import Autoscaler, autoscale
from towpath.spec.app import Autoscaling

AUTOSCALERS = Memory[Autoscaler | None](AppRecord, None)
REFUSED = Memory(AppRecord, False)
"""The app gave up its last demand because it could never be met."""


def rescale(state: ClusterState, app: AppRecord) -> Effects:
    if not isinstance(config := app.spec.replicas, Autoscaling):
        if AUTOSCALERS.of(state, app.name):
            yield AUTOSCALERS.forget(app.name)
        return
    load, active = LOAD.of(state, app.name), [r for r in state.replicas_of(app.name) if r.active]
    # At a count of zero, any running requests are the last ones of an evicted replica.
    running = sum(load.running().values()) if app.count else 0
    requests = max(load.waiting + running, int(load.woken))
    if load.woken:
        yield LOAD.set(app.name, replace(load, woken=False))
    before = _autoscaler(state, app, load, active)
    count, after = autoscale(config, app.count, before, load=requests, certain=True, now=state.now)
    counted = "1 request is" if requests == 1 else f"{requests} requests are"
    reason = f"{counted} running or waiting" if count else "it is idle"
    if count and config.min == 0 and _lacks_its_first_replica(state, app, active):
        if state.now < load.woken_until:
            yield AwaitTime(load.woken_until)
        elif not load.waiting:
            count, after, reason = 0, Autoscaler(0, False, state.now), "no request waits for it"
    if count < app.count and (node := _unheard_user(state, active)):
        count, after = autoscale(
            config, app.count, before, load=requests, certain=False, now=state.now
        )
        yield Await(node)
    yield AUTOSCALERS.set(app.name, after)
    if count and (due := after.next_change(config)) < math.inf:
        yield AwaitTime(due)
    # An app that cannot get room goes up and down with every request. That is said only once.
    if count != app.count and not REFUSED.of(state, app.name):
        yield AddEvent("autoscale", f"from {app.count} to {count}, as {reason}", app=app.name)
    if not count and _can_never_fit(state, app):
        yield REFUSED.set(app.name, True)
    if count != app.scaled:
        yield app.but(scaled=count)


def _autoscaler(
    state: ClusterState, app: AppRecord, load: Load, active: list[ReplicaRecord]
) -> Autoscaler | None:
    """The autoscaler, with all that has postponed scaling to zero since it last ran."""
    if (last := AUTOSCALERS.of(state, app.name)) is None:
        return None
    times = [last.active_at, load.arrived_at, *(state.stamp(r).at for r in active if r.ready)]
    if _has_yet_to_serve(state, app, active):
        times.append(state.now + state.settings.report_interval)
    return replace(last, active_at=max(times))


def _unheard_user(state: ClusterState, active: list[ReplicaRecord]) -> str | None:
    unheard = unheard_proxies(state)
    users = (unheard_user(state, unheard, each.id) for each in active if each.served)
    return next(filter(None, users), None)


def _can_never_fit(state: ClusterState, app: AppRecord) -> bool:
    unmet = UNMET.of(state, app.name)
    return unmet is not None and unmet.outlook is Outlook.NEVER


def _has_yet_to_serve(state: ClusterState, app: AppRecord, active: list[ReplicaRecord]) -> bool:
    """An app does not count as idle while it starts, wakes or rolls out, unless it cannot."""
    if _can_never_fit(state, app):
        return False
    coming = (each for each in active if not each.ready and each.state is not Life.UNREADY)
    if any(not lasting_failure(state, each) for each in coming):
        return True
    return app.count > 0 and (not active or (app.rolling and not app.in_canary))


def _lacks_its_first_replica(
    state: ClusterState, app: AppRecord, active: list[ReplicaRecord]
) -> bool:
    """Whether the app waits for room for one replica, which only a request would need."""
    unmet = UNMET.of(state, app.name)
    # A trial that would have to evict a higher priority is put off until the first request.
    on_trial = awaits_trial(state, app) and not (unmet and unmet.outranked)
    return bool(active or unmet) and not on_trial and not any(each.started for each in active)

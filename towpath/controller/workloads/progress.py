"""Works out what an app waits for, and its replicas' stats. Status and proxies are told both."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from pydantic import JsonValue

from towpath.controller.nodes.reports import replica_report
from towpath.controller.rollouts import moves, preparations
from towpath.controller.rollouts.plan import Plan
from towpath.controller.scheduler.inventory import UNMET
from towpath.controller.scheduler.outputs import Outlook, Unmet
from towpath.controller.serving import static_targets
from towpath.controller.state.cluster_state import ClusterState, Wait
from towpath.controller.state.effects import AwaitTime, Effects, Memory
from towpath.controller.state.records import AppRecord, ReplicaRecord
from towpath.controller.workloads.demands import why_unmet
from towpath.controller.workloads.other_nodes import RETRYING, why_cannot_start
from towpath.controller.workloads.placement import is_displaced, who_must_leave
from towpath.wire.report import Failure


class Progress(NamedTuple):
    wait: Wait | None
    lacks_room: bool = False
    cannot_start: Failure | None = None
    """Why requests are refused and not held, once no other node is left to try."""


class Stats(NamedTuple):
    by_replica: Mapping[str, dict[str, JsonValue]]
    at: float


PROGRESS = Memory(AppRecord, Progress(Wait("recovering")))
STATS = Memory(AppRecord, Stats({}, -math.inf))


def record_progress(state: ClusterState, app: AppRecord, plan: Plan) -> Effects:
    coming = [state.replicas[member.id] for member in plan.keep if not member.ready]
    without_room = any(each.queued or is_displaced(state, each) for each in coming)
    lacks_room = without_room or UNMET.of(state, app.name) is not None
    wait = static_targets.waiting_for(state, app) or _wait(state, app, plan, coming)
    yield PROGRESS.set(app.name, Progress(wait, lacks_room, why_cannot_start(state, app)))
    if plan.complete:
        yield RETRYING.forget(app.name)


def _wait(
    state: ClusterState, app: AppRecord, plan: Plan, coming: list[ReplicaRecord]
) -> Wait | None:
    if (app.held or not plan.complete) and (preparing := preparations.waiting_for(state, app)):
        return preparing
    if app.move and (app.held or plan.complete) and (others := moves.waiting_for(state, app)):
        return others
    # A coming replica is reported first. A lack of room would refuse the requests held for it.
    if queued := next((replica for replica in coming if replica.queued), None):
        return Wait(f"waiting for room: {who_must_leave(state, queued)}")
    if (unmet := why_unmet(state, app)) and app.spec.kind != "job":
        return _lacking_room(app, plan, unmet)
    if not plan.complete:
        return _counts(app, plan)
    if not (plan.lingering or plan.retire):
        return None
    if app.evicted_for and not plan.goal.count:
        return Wait(f"it is leaving to make room for app {app.evicted_for}")
    return Wait("old replicas are leaving")


def _counts(app: AppRecord, plan: Plan) -> Wait:
    new = sum(member.proven and member.revision == app.current for member in plan.keep)
    wanted = plan.goal.wanted[app.current]
    if app.rolling and (new < wanted or not app.in_canary):
        return Wait(f"{new} of {wanted} new replicas have been healthy for min_healthy")
    ready = sum(member.proven for member in plan.keep)
    return Wait(f"{ready} of {sum(plan.goal.wanted.values())} replicas are ready")


def _lacking_room(app: AppRecord, plan: Plan, unmet: Unmet) -> Wait:
    if unmet.outlook is not Outlook.NEVER:
        return Wait(f"waiting for room: {unmet.reason}")
    # A replica that is still starting will let an old one go, and so make room.
    blocked = not (plan.outgoing and not all(member.proven for member in plan.keep))
    if any(member.revision != app.current for member in plan.outgoing):
        remedy = "add capacity, or raise max_unavailable to stop an old replica first"
        return Wait(f"no room to surge: {unmet.reason}; {remedy}", blocked)
    if plan.outgoing:
        remedy = "add capacity, raise max_unavailable, or drain with --force"
        return Wait(
            f"replicas have nowhere to go, and keep serving: {unmet.reason}; {remedy}", blocked
        )
    return Wait(f"no room for a replica: {unmet.reason}", blocked)


def refresh_stats(state: ClusterState, app: AppRecord) -> Effects:
    """Stats change all the time, so they are published at most once in `stats_interval`."""
    active = (each for each in state.replicas_of(app.name) if each.active) if app.spec.info else ()
    reports = {replica.id: replica_report(state, replica) for replica in active}
    stats = {name: r.info.stats for name, r in reports.items() if r and r.info and r.info.stats}
    if stats != (last := STATS.of(state, app.name)).by_replica:
        due = last.at + state.settings.stats_interval
        yield STATS.set(app.name, Stats(stats, state.now)) if state.now >= due else AwaitTime(due)

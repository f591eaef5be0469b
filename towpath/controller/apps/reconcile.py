"""Reconciles one app: takes in its replicas' reports, sets its count, retires and demands."""

import math
from collections import Counter
from collections.abc import Sequence

from towpath.controller.apps import (
    preparations,
    replicas,
    retirement,
    rollout,
    static_targets,
    stop_first,
)
from towpath.controller.apps.demands import (
    declare_demands,
    declare_offer,
    one_replica,
    withdraw_offer,
)
from towpath.controller.apps.inventory import ClusterInventory, node_choice
from towpath.controller.apps.lifecycle import Life, become, life_of
from towpath.controller.apps.node_history import remember_nodes
from towpath.controller.apps.other_nodes import try_other_nodes, why_cannot_start
from towpath.controller.apps.probation import probation_s
from towpath.controller.apps.revisions import make_stable, roll_back_if_failed
from towpath.controller.apps.rollout import Goal, Member, Plan
from towpath.controller.apps.routes import release_route
from towpath.controller.apps.scaling import rescale
from towpath.controller.apps.scheduling import advance_queued
from towpath.controller.apps.sleepers import follow_sleepers, recall_dismissed
from towpath.controller.nodes.confirm import slowest
from towpath.controller.nodes.homes import reconcile_homes
from towpath.controller.scheduler import planner
from towpath.controller.scheduler.inputs import Location, NodeChoice
from towpath.controller.scheduler.outputs import Outlook, Unmet
from towpath.controller.state.cluster_state import AppView, ClusterState, Wait
from towpath.controller.state.records import AppRecord, ReplicaRecord


def reconcile_app(state: ClusterState, name: str) -> None:
    app = state.apps.get(name)
    preparations.follow(state, name)
    for replica in state.replicas_of(name):
        if replica.stage in ("draining", "stopping"):
            replicas.advance_drain(state, replica)
        elif (
            app
            and replica.stage == "wanted"
            and replica.id in state.app_views[name].changed_replicas
        ):
            replicas.observe(state, app, replica)
    if app is None:
        _forget_once_gone(state, name)
        return
    follow_sleepers(state, app)
    active = [replica for replica in state.replicas_of(name) if replica.active]
    active = try_other_nodes(state, app, active)
    app = remember_nodes(state, app, active)
    app = roll_back_if_failed(state, app, active)
    app = rescale(state, app, active)
    app = recall_dismissed(state, app, goal_of(state, app))
    active = [replica for replica in state.replicas_of(name) if replica.active]
    app = reconcile_homes(state, app)
    app = release_route(state, app)
    wait = _converge(state, app, active)
    state.app_views[name].wait = static_targets.waiting_for(state, app) or wait
    state.app_views[name].cannot_start = why_cannot_start(state, app)
    _refresh_stats(state, app, active)
    state.groups_to_republish.add(name)
    # This comes last, because after an exception these replicas must be looked at again.
    state.app_views[name].changed_replicas.clear()


def _forget_once_gone(state: ClusterState, name: str) -> None:
    """A deleted app stays in status until its replicas have ended and no proxy routes to it."""
    withdraw_offer(state, name)
    if name in state.scheduling.demands:
        state.agenda.add("schedule")
    state.scheduling.forget(name)
    leaving = state.replicas_of(name)
    if not leaving and name not in state.app_views:
        return
    state.app_views[name] = AppView()  # A new app with the same name must not inherit these counts.
    if leaving:
        return
    position = state.departure(f"app/{name}", ("app", name)).position
    if position is None:
        return
    if (behind := slowest(state)) and behind[0] < position:
        state.agenda.add_after(behind[1], ("app", name))
    else:
        del state.app_views[name], state.departures[f"app/{name}"]


def goal_of(state: ClusterState, app: AppRecord) -> Goal:
    count = 0 if state.cluster.shutdown in ("replicas", "done") else app.count
    wanted = {app.current: count}
    if app.in_canary and app.spec.canary and app.stable:
        canaries = wanted[app.current] = math.ceil(count * app.spec.canary / 100)
        if app.run(app.stable).targets is None:
            # The stable revision comes first, so that it gets the room if only one replica fits.
            wanted = {app.stable: count and max(count - canaries, 1), **wanted}
    surge = rollout.share_of(app.spec.max_surge, count, round_up=True)
    unavailable = rollout.share_of(app.spec.max_unavailable, count, round_up=False)
    return Goal(count, wanted, surge, unavailable if surge else max(unavailable, 1), app.stable)


def _member(
    state: ClusterState, app: AppRecord, choice: NodeChoice, replica: ReplicaRecord, running: int
) -> Member:
    node = state.nodes[replica.node]
    proven = replica.ready
    if proven and app.rolling and replica.revision != app.stable:
        since, _ = state.healthy_since.get(replica.id, (math.inf, 0))
        if not (proven := state.now >= (due := since + probation_s(state, app))):
            state.agenda.add_at(due, "app", app.name)
    return Member(
        id=replica.id,
        revision=replica.revision,
        ready=replica.ready,
        proven=proven,
        node=replica.node,
        zone=node.facts.zone or "",
        running=running,
        misplaced=replica.moving
        or node.draining
        or not choice.allows(node.name, node.facts.labels),
        outdated=replica.since_event < app.restarted_at_event,
        lost=node.lost,
    )


def _converge(state: ClusterState, app: AppRecord, active: list[ReplicaRecord]) -> Wait | None:
    """Retire what the app has too much of, and demand what it lacks. Returns what it waits for."""
    view, goal = state.app_views[app.name], goal_of(state, app)
    goal = stop_first.keep_serving_while_preparing(state, app, goal, active)
    running, choice = view.running(), node_choice(app)
    members = [_member(state, app, choice, each, running.get(each.id, 0)) for each in active]
    leaving = [
        r for r in state.replicas_of(app.name) if not r.active and not (r.resting and r.asleep)
    ]
    lingering = sum(replicas.lingers(state, replica) for replica in leaving)
    plan = rollout.plan(goal, members, lingering)
    retirement.retire_surplus(state, app, goal, plan)
    stop_first.make_way_for_port(state, app, plan)
    unmet = declare_demands(state, app, goal, plan)
    if preparing := preparations.waiting_for(state, app):
        unmet = None  # The nodes that are being prepared were left out of the demand.
    retirement.leave_draining_nodes(state, app, goal, plan, unmet)
    queued = advance_queued(state, app, plan.keep)
    declare_offer(state, app, goal, plan)
    view.may_be_uneven |= bool(plan.start or plan.retire)

    proven = sum(member.proven for member in plan.keep)
    complete = proven == sum(goal.wanted.values()) and not plan.outgoing
    tried = app.spec.targets is not None or any(
        member.proven and member.revision == app.current for member in plan.keep
    )
    if tried:
        view.tried = app.current
    done = complete and not app.in_canary
    if tried and app.stable != app.current and (done or app.stable is None):
        make_stable(state, app)
    if complete:
        view.retrying = False
        preparations.cancel_failing(state, app)
    elif preparing:
        return preparing
    no_room = _lacking_room(state, app, plan, unmet) if unmet else None
    if queued or no_room:
        # Report a coming replica first. A lack of room would refuse the requests held for it.
        return queued or no_room
    if not complete:
        return _progress(app, goal, plan.keep)
    if lingering or plan.retire:
        if app.evicted_for and not goal.count:
            return Wait(f"it is leaving to make room for app {app.evicted_for}")
        return Wait("old replicas are leaving")
    return _spread(state, app, plan.keep) if view.may_be_uneven else None


def _progress(app: AppRecord, goal: Goal, kept: Sequence[Member]) -> Wait:
    new = sum(member.proven and member.revision == app.current for member in kept)
    wanted = goal.wanted[app.current]
    if app.rolling and (new < wanted or not app.in_canary):
        return Wait(f"{new} of {wanted} new replicas have been healthy for min_healthy")
    ready = sum(member.proven for member in kept)
    return Wait(f"{ready} of {sum(goal.wanted.values())} replicas are ready")


def _lacking_room(state: ClusterState, app: AppRecord, plan: Plan, unmet: Unmet) -> Wait:
    for member in plan.outgoing:
        if (replica := state.replicas.get(member.id)) and life_of(replica) is Life.MOVING:
            state.put(become(replica, Life.READY))  # Its move is off: the room has gone.
            state.app_views[app.name].may_be_uneven = False
            state.agenda.add("app", app.name)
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


def _spread(state: ClusterState, app: AppRecord, members: list[Member]) -> Wait | None:
    """Move one replica at a time, and only to a strictly better node, so that moves end."""
    if len(members) > 1 and not app.rolling and state.cluster.shutdown == "no":
        demand = one_replica(state, app, app.current, members)
        for member in _crowded(members):
            here = Location(member.node, member.zone)
            if there := planner.better_location(ClusterInventory(state), demand, here):
                replica = state.replicas[member.id]
                state.put(become(replica, Life.MOVING))
                state.note("move replica", f"node {there.node} has fewer", replica=replica)
                state.agenda.add("app", app.name)
                return Wait("spreading replicas over nodes")
    state.app_views[app.name].may_be_uneven = False
    return None


def _crowded(members: Sequence[Member]) -> list[Member]:
    """Replicas worth moving: the least busy on each zone's fullest node, fullest zone first."""
    in_zone = Counter(member.zone for member in members)
    on_node = Counter(member.node for member in members)
    ordered = sorted(members, key=lambda m: (-in_zone[m.zone], -on_node[m.node], m.running, m.id))
    firsts: dict[str, Member] = {}
    for member in ordered:
        firsts.setdefault(member.zone, member)
    return list(firsts.values())


def _refresh_stats(state: ClusterState, app: AppRecord, wanted: list[ReplicaRecord]) -> None:
    view = state.app_views[app.name]
    reports = {replica.id: state.report_of(replica) for replica in wanted if app.spec.info}
    stats = {name: r.info.stats for name, r in reports.items() if r and r.info and r.info.stats}
    if stats == view.stats:
        return
    if state.now >= (due := view.stats_at + state.settings.stats_interval):
        view.stats, view.stats_at = stats, state.now
    else:
        state.agenda.add_at(due, "app", app.name)

"""One look at one app: take in what its replicas say, then plan, place and retire."""

import math
from collections.abc import Sequence

from towpath.config.app import Autoscaling
from towpath.controller.apps import replicas, rollout
from towpath.controller.apps.autoscale import autoscale
from towpath.controller.apps.probation import probation_s
from towpath.controller.apps.revisions import lasting_failure, make_stable, roll_back_if_failed
from towpath.controller.apps.rollout import Goal, Member, Plan
from towpath.controller.apps.routes import release_route
from towpath.controller.nodes.confirm import may_route, slowest
from towpath.controller.nodes.homes import reconcile_homes
from towpath.controller.scheduler.placement import Placer, crowded, has_labels
from towpath.controller.state.cluster_state import AppView, ClusterState, Wait
from towpath.controller.state.records import AppRecord, ReplicaRecord


def reconcile_app(state: ClusterState, name: str) -> None:
    app = state.apps.get(name)
    _note_incidents(state, name)
    for replica in state.replicas_of(name):
        if replica.stage != "wanted":
            replicas.advance_drain(state, replica)
        elif app and replica.id in state.app_views[name].changed_replicas:
            replicas.observe(state, app, replica)
    if app is None:
        _forget_once_gone(state, name)
        return
    wanted = [replica for replica in state.replicas_of(name) if replica.stage == "wanted"]
    app = roll_back_if_failed(state, app, wanted)
    app = _autoscale(state, app, wanted)
    app = reconcile_homes(state, app)
    app = release_route(state, app)
    state.app_views[name].wait = _converge(state, app, wanted)
    _refresh_stats(state, app, wanted)
    state.groups_to_republish.add(name)
    state.app_views[name].changed_replicas.clear()  # Last, as a fault undoes what was made of it.


def _note_incidents(state: ClusterState, name: str) -> None:
    view = state.app_views.get(name)
    while view and view.incidents:
        replica, action, reason = view.incidents.popleft()
        state.note(action, reason, replica=replica)


def _forget_once_gone(state: ClusterState, name: str) -> None:
    """A deleted app stays in status until its replicas have ended and no proxy routes to it."""
    leaving = state.replicas_of(name)
    if not leaving and name not in state.app_views:
        return
    state.app_views[name] = AppView()  # An app that takes the name inherits no figures.
    if leaving:
        return
    position = state.departure(f"app/{name}", ("app", name)).position
    if position is None:
        return
    if (behind := slowest(state)) and behind[0] < position:
        state.agenda.add_after(behind[1], ("app", name))
    else:
        del state.app_views[name], state.departures[f"app/{name}"]


def _autoscale(state: ClusterState, app: AppRecord, wanted: list[ReplicaRecord]) -> AppRecord:
    config, view = app.spec.replicas, state.app_views[app.name]
    if not isinstance(config, Autoscaling):
        view.autoscaler = None
        return app
    load = max(view.waiting + sum(view.running().values()), int(view.woken))
    view.woken = False
    # An app is not idle before it has had the chance to serve.
    warming = any(not replica.served and not lasting_failure(state, replica) for replica in wanted)
    warming |= app.count > 0 and (not wanted or (app.rolling and not app.in_canary))
    if warming and app.name not in state.apps_awaiting_capacity:
        view.touch(state.now + state.settings.report_interval)
    memory = view.autoscaler
    count, after = autoscale(config, app.count, memory, load=load, certain=True, now=state.now)
    if count < app.count and (unheard := _unheard_proxy(state)):
        count, after = autoscale(config, app.count, memory, load=load, certain=False, now=state.now)
        state.agenda.add_after(unheard, ("app", app.name))
    view.autoscaler = after
    if count and (due := after.next_change(config)) < math.inf:
        state.agenda.add_at(due, "app", app.name)
    if count != app.count:
        requests = "1 request is" if load == 1 else f"{load} requests are"
        reason = f"{requests} running or waiting" if count else "it is idle"
        state.note("autoscale", f"from {app.count} to {count}, as {reason}", app=app.name)
    app = app.but(scaled=count)
    state.put(app)
    return app


def _unheard_proxy(state: ClusterState) -> str | None:
    for name, node in state.nodes.items():
        if not state.heard(name) and may_route(state, node):
            return name
    return None


def goal_of(state: ClusterState, app: AppRecord) -> Goal:
    count = 0 if state.cluster.shutdown in ("replicas", "done") else app.count
    wanted = {app.current: count}
    if app.in_canary and app.spec.canary and app.stable and count:
        wanted[app.current] = math.ceil(count * app.spec.canary / 100)
        if app.run(app.stable).targets is None:
            wanted[app.stable] = max(count - wanted[app.current], 1)
    surge = rollout.share_of(app.spec.max_surge, count, round_up=True)
    unavailable = rollout.share_of(app.spec.max_unavailable, count, round_up=False)
    return Goal(count, wanted, surge, unavailable if surge else max(unavailable, 1), app.stable)


def _member(state: ClusterState, app: AppRecord, replica: ReplicaRecord, running: int) -> Member:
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
        misplaced=replica.moving or node.draining or not has_labels(node, app.spec.node_labels),
        lost=node.lost,
    )


def _converge(state: ClusterState, app: AppRecord, wanted: list[ReplicaRecord]) -> Wait | None:
    view, goal = state.app_views[app.name], goal_of(state, app)
    running = view.running()
    members = [_member(state, app, replica, running.get(replica.id, 0)) for replica in wanted]
    leaving = [replica for replica in state.replicas_of(app.name) if replica.stage != "wanted"]
    lingering = sum(replicas.lingers(state, replica) for replica in leaving)
    plan = rollout.plan(goal, members, lingering)
    # A replica that only has to move may recover where it is, so it waits for a place to go.
    _retire(state, app, goal, [member for member in plan.retire if not _may_recover(goal, member)])
    if not (no_room := _place(state, app, plan)):
        _retire(state, app, goal, [member for member in plan.retire if _may_recover(goal, member)])
    view.may_be_uneven |= bool(plan.start or plan.retire)

    proven = sum(member.proven for member in plan.keep)
    complete = proven == sum(goal.wanted.values()) and not plan.outgoing
    tried = app.spec.targets is not None or any(
        member.proven and member.revision == app.current for member in plan.keep
    )
    done = complete and not app.in_canary
    if tried and app.stable != app.current and (done or app.stable is None):
        make_stable(state, app)
    if no_room:
        return no_room
    if not complete:
        return _progress(app, goal, plan.keep)
    if lingering or plan.retire:
        return Wait("old replicas are leaving")
    return _spread(state, app, plan.keep) if view.may_be_uneven else None


def _progress(app: AppRecord, goal: Goal, kept: Sequence[Member]) -> Wait:
    new = sum(member.proven and member.revision == app.current for member in kept)
    wanted = goal.wanted[app.current]
    if app.rolling and (new < wanted or not app.in_canary):
        return Wait(f"{new} of {wanted} new replicas have been healthy for min_healthy")
    ready = sum(member.proven for member in kept)
    return Wait(f"{ready} of {sum(goal.wanted.values())} replicas are ready")


def _may_recover(goal: Goal, member: Member) -> bool:
    return member.misplaced and member.revision in goal.wanted and not (member.ready or member.lost)


def _retire(state: ClusterState, app: AppRecord, goal: Goal, members: list[Member]) -> None:
    for member in members:
        reason = _why_leaving(state, app, goal, member)
        replicas.retire(state, state.replicas[member.id], app.spec.drain_timeout, reason)


def _why_leaving(state: ClusterState, app: AppRecord, goal: Goal, member: Member) -> str:
    if member.lost:
        return "its node is lost"
    if state.cluster.shutdown != "no":
        return "the cluster is shutting down"
    if member.revision not in goal.wanted:
        return f"revision {app.current} replaces revision {member.revision}"
    if state.nodes[member.node].draining:
        return "its node is draining"
    if state.replicas[member.id].moving:
        return "it has been replaced on a node where the app had fewer"
    if member.misplaced:
        return "its node's labels no longer fit"
    return f"revision {member.revision} needs only {goal.wanted[member.revision]}"


def _place(state: ClusterState, app: AppRecord, plan: Plan) -> Wait | None:
    staying, no_room = list(plan.keep), None
    for revision in dict.fromkeys(plan.start):
        placer = Placer(state, app.run(revision), app.spec.node_labels, staying)
        kept = sum(member.revision == revision for member in staying)
        for has in range(kept, kept + plan.start.count(revision)):
            if (placement := placer.take()) is None:
                no_room = placer.why_not()
                break
            reason = f"revision {revision} lacks replicas"
            if plan.outgoing:
                reason = f"revision {revision} has {has} that can stay, and others must be replaced"
            new = replicas.start(state, app, revision, placement, reason)
            staying.append(_member(state, app, new, 0))
    if no_room is None:
        state.apps_awaiting_capacity.discard(app.name)
        return None
    state.apps_awaiting_capacity.add(app.name)
    for member in plan.outgoing:
        if (replica := state.replicas[member.id]).moving:
            state.put(replica.but(moving=False))
            state.agenda.add("app", app.name)
    # A replica that is still starting will let an old one go, and so make room.
    blocked = no_room.blocked and not (plan.outgoing and not all(m.proven for m in staying))
    if any(member.revision != app.current for member in plan.outgoing):
        remedy = "add capacity, or raise max_unavailable to stop an old replica first"
        return Wait(f"no room to surge: {no_room.reason}; {remedy}", blocked)
    if plan.outgoing:
        return Wait(f"replicas have nowhere to go, and keep serving: {no_room.reason}", blocked)
    return Wait(f"no room for a replica: {no_room.reason}", blocked)


def _spread(state: ClusterState, app: AppRecord, members: list[Member]) -> Wait | None:
    """One move at a time, and only to a strictly better place, so that moves come to an end."""
    if len(members) > 1 and not app.rolling and state.cluster.shutdown == "no":
        placer = Placer(state, app.run(app.current), app.spec.node_labels, members)
        for member in crowded(members):
            if placement := placer.better_than(member):
                replica = state.replicas[member.id]
                state.put(replica.but(moving=True))
                state.note("move replica", f"node {placement.node.name} has fewer", replica=replica)
                state.agenda.add("app", app.name)
                return Wait("spreading replicas over nodes")
    state.app_views[app.name].may_be_uneven = False
    return None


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

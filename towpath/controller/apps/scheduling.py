"""Runs the scheduler, carries out its decisions, and starts replicas once their room is free."""

from collections.abc import Iterator, Sequence

from towpath.controller.apps import preparations, replicas
from towpath.controller.apps.demands import is_last_stable, one_replica
from towpath.controller.apps.inventory import (
    ClusterInventory,
    room_is_vacated,
    room_will_be_vacated,
    why_not_its_port,
)
from towpath.controller.apps.lifecycle import Life, become
from towpath.controller.apps.node_history import can_be_met
from towpath.controller.apps.revisions import roll_back, why_hopeless
from towpath.controller.apps.rollout import Member
from towpath.controller.nodes.confirm import unheard_proxies
from towpath.controller.scheduler import planner
from towpath.controller.scheduler.inputs import IN_USE_S
from towpath.controller.scheduler.outputs import Eviction, Outlook, Placement
from towpath.controller.scheduler.victims import load_yields
from towpath.controller.state.cluster_state import ClusterState, Wait
from towpath.controller.state.records import AppRecord, Dismissal, FailedRevision, ReplicaRecord

_RETRY_S = 1.0
"""An app that falls idle causes no event, so demands that wait for one are tried this often."""
_PATIENCE_S = 2.0
"""After this long, a queued replica gives up its reservation if room is free elsewhere."""


def schedule(state: ClusterState, _: str = "") -> None:
    """Plan for all demands. One that could never fit is skipped until capacity changes."""
    scheduling = state.scheduling
    if _end_a_load_in_the_way(state):
        state.agenda.add("schedule")  # The plan waits until that app has corrected its offer.
        return
    hopeless = {app for app, unmet in scheduling.unmet.items() if unmet.outlook is Outlook.NEVER}
    skipped = set() if scheduling.capacity_changed else hopeless
    demands = [d for app, each in scheduling.demands.items() if app not in skipped for d in each]
    for app, decision in planner.plan(ClusterInventory(state), demands).items():
        unmet = decision.unmet
        if decision.placements:
            scheduling.decisions[app] = decision
            state.agenda.add("place", app)
        elif unmet:
            if unmet != scheduling.unmet.get(app):
                state.agenda.add("app", app)
            scheduling.unmet[app] = unmet
            if unmet.outlook is not Outlook.NEVER:
                state.agenda.add_at(min(unmet.retry_at, state.now + _RETRY_S), "schedule")
    scheduling.capacity_changed = False
    for node in unheard_proxies(state) if scheduling.unmet and scheduling.offers else ():
        state.agenda.add_after(node, ("schedule", ""))


def _end_a_load_in_the_way(state: ClusterState) -> bool:
    """Evict one load that must yield to a neighbour which waits for it. Returns whether one was."""
    for offer in state.scheduling.offers.values():
        for load in offer.loads:
            for neighbour in _waiting_behind(state, state.replicas[load.id]):
                priority = state.apps[neighbour.app].spec.priority
                if load_yields(offer, load, priority, state.now):
                    _evict(state, Eviction(load.id, sleep=False), neighbour.app)
                    return True
                if state.now < (idle_at := offer.used_at + IN_USE_S):
                    state.agenda.add_at(idle_at, "schedule")
    return False


def _waiting_behind(state: ClusterState, load: ReplicaRecord) -> Iterator[ReplicaRecord]:
    """Other apps' needed replicas that cannot start or wake until this load ends.

    An agent lets the replicas that share a GPU by size, or that sleep, load one at a time.
    """
    report = state.report_of(load)
    if not (_takes_turns(load) and report and report.phase == "starting") or report.waiting_for:
        return
    for other in state.replicas_on(load.node):
        is_neighbour = other.app != load.app and not set(other.gpus).isdisjoint(load.gpus)
        if not (is_neighbour and other.active and _takes_turns(other)):
            continue
        offer, its_report = state.scheduling.offers.get(other.app), state.report_of(other)
        unneeded = [each.id for each in offer.loads if each.condition != "loading"] if offer else []
        waits = other.stage == "queued" or (its_report and its_report.waiting_for)
        if waits and other.id not in unneeded:
            yield other


def _takes_turns(replica: ReplicaRecord) -> bool:
    return replica.gpu_memory > 0 or replica.asleep_gpu_memory is not None


def place(state: ClusterState, name: str) -> None:
    """Carry out the decision for one app. The app then declares anew what it still lacks."""
    if (decision := state.scheduling.decisions.pop(name, None)) is None:
        return
    state.scheduling.withdraw_demands(name)
    state.scheduling.refused.discard(name)
    for placement in decision.placements:
        app, revision = state.apps[name], placement.revision
        if not (placement.wakes or preparations.is_prepared(state, app, revision, placement.node)):
            preparations.begin(state, app, revision, placement.node)
            continue
        for eviction in placement.evictions:
            _evict(state, eviction, name)
        _reserve(state, state.apps[name], placement)
    state.put(state.apps[name].but(evicted_for=None))
    state.app_views[name].may_be_uneven = True
    state.agenda.add("app", name)


def _reserve(state: ClusterState, app: AppRecord, placement: Placement) -> None:
    if placement.wakes:
        replica = become(state.replicas[placement.wakes], Life.QUEUED_TO_WAKE)
    else:
        replica = replicas.new_queued(state, app, placement)
    state.put(replica)
    state.placed_at[replica.id] = state.now
    reason = f"revision {placement.revision} lacks replicas"
    if room_is_vacated(state, replica):
        replicas.start(state, app, replica, reason)
    else:
        state.note("reserve room", f"{reason}, and others must leave first", replica=replica)


def _evict(state: ClusterState, eviction: Eviction, beneficiary: str) -> None:
    replica = state.replicas[eviction.replica]
    app, reason = state.apps[replica.app], f"to make room for app {beneficiary}"
    state.note("evict replica", reason, replica=replica)
    state.scheduling.evictions[app.name] += 1
    if scales_down := replica.active and app.name != beneficiary:
        _scale_down(state, app, replica, beneficiary)
    why: Dismissal = "evicted" if scales_down else "surplus"
    replicas.dismiss(state, replica, why, "it was evicted", sleep=eviction.sleep)


def _scale_down(
    state: ClusterState, app: AppRecord, victim: ReplicaRecord, beneficiary: str
) -> None:
    """Lower a victim's count, so that only new requests make its app ask for the room back."""
    active = sum(each.active for each in state.replicas_of(app.name))
    count = min(app.count, active) - 1
    if is_last_stable(state, app, victim):
        count = 0  # The canary leaves too, or it would get every request.
    elif app.in_canary and victim.revision == app.current and active > 1:
        count = max(count, min(app.count, 1))  # A count of 1 has a canary and a stable replica.
    # A revision that is not marked as failed would be tried again, and take the room back.
    if victim.revision == app.current and (failure := why_hopeless(state, victim)):
        if app.rolling:
            app, count = roll_back(state, app, failure, victim), min(app.count, active - 1)
        else:
            app = app.but(failed=FailedRevision(number=victim.revision, failure=failure))
    # A trial that was cut short waits for a request, or it would evict and be evicted without end.
    still_to_try = app.untried and not app.in_canary and victim.served
    state.put(app.but(scaled=max(count, int(still_to_try)), evicted_for=beneficiary))
    state.app_views[app.name].autoscaler = None


def advance_queued(state: ClusterState, app: AppRecord, kept: Sequence[Member]) -> Wait | None:
    """Start or wake the app's queued replicas whose room is free. Returns what the rest await."""
    state.scheduling.queued.discard(app.name)
    wait = None
    for member in kept:
        if member.ready:
            continue
        if state.replicas[member.id].gpus:
            state.agenda.add("schedule")  # A load on its GPUs may be in its way.
        if (replica := state.replicas[member.id]).stage != "queued":
            _move_if_displaced(state, app, replica)
        elif room_is_vacated(state, replica):
            replicas.start(state, app, replica, "the room that was reserved for it is free")
            state.agenda.add("app", app.name)
        elif not room_will_be_vacated(state, replica):
            replicas.retire(state, replica, 0, "its room has gone to something else")
        elif _has_room_elsewhere(state, app, replica):
            replicas.retire(state, replica, 0, "room has come free elsewhere")
        else:
            state.scheduling.queued.add(app.name)
            wait = wait or Wait(f"waiting for room: {_who_leaves(state, replica)}")
    return wait


def _move_if_displaced(state: ClusterState, app: AppRecord, replica: ReplicaRecord) -> None:
    """Give up a start or wake that waits for memory which another program has taken since.

    With no other room in sight it waits on, as the driver may only be late in freeing the memory.
    """
    report = state.report_of(replica)
    if not (replica.active and report and report.waiting_for):
        return
    if room_will_be_vacated(state, replica):
        return
    if can_be_met(state, one_replica(state, app, replica.revision, [])):
        replicas.retire(
            state, replica, app.spec.drain_timeout, "its room has gone to something else"
        )
    else:
        state.scheduling.queued.add(app.name)


def _has_room_elsewhere(state: ClusterState, app: AppRecord, replica: ReplicaRecord) -> bool:
    # Free room may be earmarked for an app that has waited longer.
    if replica.asleep or any(u.outlook is Outlook.SOON for u in state.scheduling.unmet.values()):
        return False
    if state.now < (due := state.placed_at.get(replica.id, state.began_at) + _PATIENCE_S):
        state.agenda.add_at(due, "app", app.name)
        return False
    demand = one_replica(state, app, replica.revision, [])
    return planner.best_free_location(ClusterInventory(state), demand) is not None


def _who_leaves(state: ClusterState, queued: ReplicaRecord) -> str:
    if reason := why_not_its_port(state, queued):
        return f"{queued.node} {reason}"
    leaving = [
        other
        for other in state.replicas_on(queued.node)
        if not other.active and not (other.asleep and other.resting)
    ]
    on_its_gpus = [other for other in leaving if set(other.gpus) & set(queued.gpus)]
    in_the_way = on_its_gpus or leaving
    apps = sorted({other.app for other in in_the_way})
    names = " and ".join(f"app {app}" for app in apps[:3])
    busy = any(state.app_views[other.app].running().get(other.id) for other in in_the_way)
    when = ", once running requests have ended" if busy else ""
    return f"on {queued.node}, {names} must leave first{when}"

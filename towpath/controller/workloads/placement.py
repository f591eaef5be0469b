"""Carries out the scheduler's decisions, and starts replicas once their room is free."""

from towpath.controller.nodes.confirm import unheard_proxies
from towpath.controller.nodes.encryption import can_guard
from towpath.controller.nodes.load import LOAD
from towpath.controller.nodes.reports import replica_report
from towpath.controller.rollouts import preparations
from towpath.controller.rollouts.plan import Plan
from towpath.controller.scheduler import planner
from towpath.controller.scheduler.inventory import (
    DEMANDS,
    OFFERS,
    UNMET,
    ClusterInventory,
    can_be_met,
    needs_of,
    room_is_vacated,
    room_will_be_vacated,
    why_not_its_port,
)
from towpath.controller.scheduler.outputs import Outlook, Placement
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import (
    ROOM,
    AddEvent,
    Await,
    AwaitTime,
    Effects,
    Memory,
    Outcome,
)
from towpath.controller.state.lifecycle import Life
from towpath.controller.state.records import AppRecord, ReplicaRecord
from towpath.controller.workloads import replicas
from towpath.controller.workloads.demands import job_without_room, one_replica
from towpath.controller.workloads.scaling import REFUSED

_RETRY_S = 1.0
"""An app that falls idle causes no event, so demands that wait for one are tried this often."""
_PATIENCE_S = 2.0
"""After this long, a queued replica gives up its reservation if room is free elsewhere."""

PLACEMENTS = Memory[tuple[Placement, ...]](AppRecord, ())
"""What the scheduler has decided for an app, and is yet to be carried out."""


def schedule(state: ClusterState, *, room_changed: bool) -> Effects:
    """Plan for all demands.

    A demand that could never fit is skipped until the room changes. An app that gets a placement
    declares anew what it still lacks.
    """
    hopeless = {app for app, u in UNMET.all(state).items() if u and u.outlook is Outlook.NEVER}
    skipped = set() if room_changed else hopeless
    demands = [d for app, each in DEMANDS.all(state).items() if app not in skipped for d in each]
    for app, decision in planner.plan(ClusterInventory(state), demands).items():
        if decision.placements:
            yield PLACEMENTS.set(app, tuple(decision.placements))
            yield from (DEMANDS.forget(app), UNMET.forget(app), REFUSED.forget(app))
        elif unmet := decision.unmet:
            yield UNMET.set(app, unmet)
            if unmet.outlook is not Outlook.NEVER:
                yield AwaitTime(min(unmet.retry_at, state.now + _RETRY_S))
    if DEMANDS.all(state) and OFFERS.all(state):
        yield from map(Await, unheard_proxies(state))


def is_prepared(state: ClusterState, name: str, placement: Placement) -> bool:
    app, revision, node = state.apps[name], placement.revision, placement.node
    return bool(placement.wakes) or preparations.is_prepared(state, app, revision, node)


def reserve(state: ClusterState, app: AppRecord, placement: Placement) -> Effects:
    if placement.wakes:
        replica = state.replicas[placement.wakes].become(Life.QUEUED_TO_WAKE)
    else:
        replica = _new_replica(state, app, placement)
    reason = f"revision {placement.revision} lacks replicas"
    if (job := job_without_room(state, app)) and job.revision == placement.revision:
        yield replica.but(id=job.id, is_run=True)
    elif room_is_vacated(state, replica):
        yield from _start(replica, reason)
    else:
        yield replica
        yield AddEvent("reserve room", f"{reason}, and others must leave first", replica)
    if app.evicted_for:
        yield app.but(evicted_for=None)


def _new_replica(state: ClusterState, app: AppRecord, placement: Placement) -> ReplicaRecord:
    run = app.run(placement.revision)
    needs = needs_of(run)
    return ReplicaRecord(
        id=state.new_id(app.name, placement.node),
        app=app.name,
        revision=placement.revision,
        node=placement.node,
        ip=state.nodes[placement.node].facts.address,
        ports=placement.ports,
        guarded=bool(placement.ports) and can_guard(state, app, state.nodes[placement.node]),
        gpus=placement.gpus,
        gpu_share=needs.gpu_share,
        gpu_memory=needs.gpu_memory,
        cpus=needs.cpus,
        memory=needs.memory,
        asleep_gpu_memory=run.sleep.gpu_memory if run.sleep else None,
        state=Life.QUEUED,
        since_event=state.last_event,
    )


def _start(replica: ReplicaRecord, reason: str) -> Effects:
    yield replica.become(Life.WAKING if replica.asleep else Life.STARTING)
    yield AddEvent("wake replica" if replica.asleep else "start replica", reason, replica)


def advance_queued(state: ClusterState, app: AppRecord, plan: Plan) -> Effects:
    """Start or wake the replicas whose room is free, and give up room that will not be."""
    changed: set[str] = set()  # What happens to one replica changes the room of the next there.
    for replica in (state.replicas[member.id] for member in plan.keep if not member.ready):
        if replica.node in changed or not (replica.queued or is_displaced(state, replica)):
            continue
        if not replica.queued:
            # With no other room in sight it waits on, as the driver may only be late in freeing.
            is_gone = can_be_met(state, one_replica(state, app, replica.revision))
        elif room_is_vacated(state, replica):
            yield from _start(replica, "the room that was reserved for it is free")
            changed.add(replica.node)
            continue
        else:
            is_gone = not room_will_be_vacated(state, replica)
        if is_gone or (yield from _has_room_elsewhere(state, app, replica)):
            reason = (
                "its room has gone to something else" if is_gone else "room has come free elsewhere"
            )
            yield from replicas.retire(app, replica, reason)
            changed.add(replica.node)
        yield Await(ROOM)


def is_displaced(state: ClusterState, replica: ReplicaRecord) -> bool:
    """Whether a start or wake waits for memory that another program has taken since."""
    report = replica_report(state, replica)
    return bool(report and report.waiting_for) and not room_will_be_vacated(state, replica)


def _has_room_elsewhere(
    state: ClusterState, app: AppRecord, replica: ReplicaRecord
) -> Outcome[bool]:
    # Free room may be earmarked for an app that has waited longer.
    earmarked = any(unmet and unmet.outlook is Outlook.SOON for unmet in UNMET.all(state).values())
    if replica.state is not Life.QUEUED or earmarked:
        return False
    if state.now < (due := state.stamp(replica).at + _PATIENCE_S):
        yield AwaitTime(due)
        return False
    demand = one_replica(state, app, replica.revision)
    return planner.best_free_location(ClusterInventory(state), demand) is not None


def who_must_leave(state: ClusterState, queued: ReplicaRecord) -> str:
    if reason := why_not_its_port(state, queued):
        return f"{queued.node} {reason}"
    there = state.replicas_on(queued.node)
    leaving = [other for other in there if not other.active and other.state is not Life.ASLEEP]
    in_the_way = [other for other in leaving if set(other.gpus) & set(queued.gpus)] or leaving
    names = " and ".join(f"app {app}" for app in sorted({other.app for other in in_the_way})[:3])
    busy = any(LOAD.of(state, other.app).running().get(other.id) for other in in_the_way)
    when = ", once running requests have ended" if busy else ""
    return f"on {queued.node}, {names} must leave first{when}"

"""Evicts replicas: those that the scheduler has chosen, and loads that hold up a neighbour."""

from collections.abc import Iterator

from towpath.controller.nodes.load import IN_USE_S
from towpath.controller.nodes.reports import replica_report
from towpath.controller.rollouts.revisions import rolled_back, why_hopeless
from towpath.controller.scheduler.inventory import OFFERS
from towpath.controller.scheduler.outputs import Eviction
from towpath.controller.scheduler.victims import load_yields
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AddEvent, AwaitTime, Effects
from towpath.controller.state.records import AppRecord, FailedRevision, ReplicaRecord
from towpath.controller.workloads import replicas
from towpath.controller.workloads.offers import is_last_stable
from towpath.controller.workloads.scaling import AUTOSCALERS

EVICT = "evict replica"


def evict(state: ClusterState, eviction: Eviction, beneficiary: str) -> Effects:
    replica = state.replicas[eviction.replica]
    app = state.apps[replica.app]
    yield AddEvent(EVICT, f"to make room for app {beneficiary}", replica)
    if scales_down := replica.active and app.name != beneficiary:
        yield from _scale_down(state, app, replica, beneficiary)
    yield from replicas.dismiss(
        app,
        replica,
        "evicted" if scales_down else "surplus",
        "it was evicted",
        sleep=eviction.sleep,
    )


def _scale_down(
    state: ClusterState, app: AppRecord, victim: ReplicaRecord, beneficiary: str
) -> Effects:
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
            count = min(app.count, active - 1)
            app = yield from rolled_back(app, failure, victim)
        else:
            app = app.but(failed=FailedRevision(number=victim.revision, failure=failure))
    # A trial that was cut short waits for a request, or it would evict and be evicted without end.
    still_to_try = app.untried and not app.in_canary and victim.served
    yield app.but(scaled=max(count, int(still_to_try)), evicted_for=beneficiary)
    yield AUTOSCALERS.forget(app.name)


def evict_a_load_in_the_way(state: ClusterState) -> Effects:
    for offer in filter(None, OFFERS.all(state).values()):
        for load in offer.loads:
            for neighbour in _waiting_behind(state, state.replicas[load.id]):
                if load_yields(offer, load, state.apps[neighbour.app].spec.priority, state.now):
                    yield from evict(state, Eviction(load.id, sleep=False), neighbour.app)
                    return
                if state.now < (idle_at := offer.used_at + IN_USE_S):
                    yield AwaitTime(idle_at)


def _waiting_behind(state: ClusterState, load: ReplicaRecord) -> Iterator[ReplicaRecord]:
    """Other apps' needed replicas that cannot start or wake until this load ends.

    An agent lets the replicas that share a GPU by size, or that sleep, load one at a time.
    """
    report = replica_report(state, load)
    if not (_takes_turns(load) and report and report.phase == "starting") or report.waiting_for:
        return
    for other in state.replicas_on(load.node):
        is_neighbour = other.app != load.app and not set(other.gpus).isdisjoint(load.gpus)
        if not (is_neighbour and other.active and _takes_turns(other)):
            continue
        offer, its_report = OFFERS.of(state, other.app), replica_report(state, other)
        unneeded = [each.id for each in offer.loads if each.condition != "loading"] if offer else []
        waits = other.queued or (its_report and its_report.waiting_for)
        if waits and other.id not in unneeded:
            yield other


def _takes_turns(replica: ReplicaRecord) -> bool:
    return replica.gpu_memory > 0 or replica.asleep_gpu_memory is not None

"""Gives up on a node where a revision cannot be prepared or started, if another can be tried."""

from towpath.controller.nodes.failures import failed_start, lasting_failure_in
from towpath.controller.nodes.reports import replica_report
from towpath.controller.rollouts import preparations
from towpath.controller.rollouts.node_history import FAILED_NODES, FailedNode, failed_nodes
from towpath.controller.scheduler.inventory import can_be_met
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Effects, Memory
from towpath.controller.state.lifecycle import Life
from towpath.controller.state.records import AppRecord, PreparationRecord, ReplicaRecord
from towpath.controller.workloads import replicas
from towpath.controller.workloads.demands import one_replica
from towpath.wire.report import Failure

OTHER_NODES = 2
"""How many further nodes each replica is tried on."""
FAILED_RUNS = 2
"""A node is given up after this many failures. One may be chance, and three cause a rollback."""

RETRYING = Memory(AppRecord, False)
"""A start was given up on one node, and the app has lacked replicas ever since."""

_Attempt = ReplicaRecord | PreparationRecord


def move_failed_replicas(state: ClusterState, app: AppRecord) -> Effects:
    """Retire them. The app then demands them anew, and avoids their nodes."""
    everyone = state.replicas_of(app.name)
    attempts: list[_Attempt] = [r for r in everyone if not r.ready and _is_starting(state, app, r)]
    attempts += preparations.under_way(state, app.name)
    given_up: dict[tuple[int, str], FailedNode] = {}
    for attempt in attempts:
        if (failure := _failure_of(state, attempt)) is None:
            continue
        revision, failed = attempt.revision, failed_nodes(state, app, attempt.revision)
        if (here := failed.get(attempt.node)) and attempt.since_event > here.event:
            continue  # It was sent back to this node, because no other had room.
        avoided = {
            *failed,
            *(node for number, node in given_up if number == revision),
            attempt.node,
        }
        # A revision that serves somewhere is not broken, so any number of nodes may be at fault.
        works = any(each.ready and each.revision == revision for each in everyone)
        if not works and len(avoided) > OTHER_NODES * sum(a.revision == revision for a in attempts):
            continue
        if can_be_met(state, one_replica(state, app, revision).excluding(avoided)):
            given_up[revision, attempt.node] = FailedNode(
                state.now, state.last_event, failure.cause
            )
            reason = f"it {failure.cause}, so another node is tried"
            if isinstance(attempt, ReplicaRecord):
                yield from replicas.stop(app, attempt, reason)
            else:
                yield from preparations.cancel([attempt], reason)
    if given_up:
        yield FAILED_NODES.set(app.name, {**FAILED_NODES.of(state, app.name), **given_up})
        yield RETRYING.set(app.name, True)


def why_cannot_start(state: ClusterState, app: AppRecord) -> Failure | None:
    """One of the failures, if every start and `prepare` of the app has failed with no other node
    left to try. Otherwise None."""
    if app.rolling:
        return None  # A rollback will start the stable revision.
    attempts: list[_Attempt] = [each for each in state.replicas_of(app.name) if each.started]
    failure = None
    for attempt in attempts + preparations.under_way(state, app.name):
        if (failure := _failure_of(state, attempt)) is None:
            break
    return failure


def _failure_of(state: ClusterState, attempt: _Attempt) -> Failure | None:
    if isinstance(attempt, ReplicaRecord):
        return failed_start(replica_report(state, attempt), FAILED_RUNS)
    return preparations.failure_of(state, attempt, FAILED_RUNS)


def _is_starting(state: ClusterState, app: AppRecord, replica: ReplicaRecord) -> bool:
    """That includes a ready one that now keeps failing, unless a rollback will replace it."""
    if replica.state is not Life.UNREADY or (app.rolling and replica.revision == app.current):
        return replica.state is Life.STARTING
    return lasting_failure_in(replica_report(state, replica)) is not None

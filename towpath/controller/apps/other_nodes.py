"""Gives up on a node where a revision cannot be prepared or started, if another can be tried."""

from collections.abc import Sequence

from towpath.controller.apps import preparations, replicas
from towpath.controller.apps.demands import one_replica
from towpath.controller.apps.failures import failed_start, lasting_failure_in
from towpath.controller.apps.lifecycle import Life, life_of
from towpath.controller.apps.node_history import can_be_met, excluding, failed_nodes
from towpath.controller.state.cluster_state import ClusterState, FailedNode
from towpath.controller.state.records import AppRecord, PreparationRecord, ReplicaRecord
from towpath.wire.report import Failure

OTHER_NODES = 2
"""How many further nodes each replica is tried on."""
FAILED_RUNS = 2
"""A node is given up after this many failures. One may be chance, and three cause a rollback."""

_Attempt = ReplicaRecord | PreparationRecord


def try_other_nodes(
    state: ClusterState, app: AppRecord, active: Sequence[ReplicaRecord]
) -> list[ReplicaRecord]:
    """Return the replicas that stay. The app then demands the others anew."""
    unready = (each for each in active if not each.ready)
    attempts: list[_Attempt] = [each for each in unready if life_of(each) is Life.STARTING]
    attempts += (each for each in active if _cannot_start_again(state, app, each))
    attempts += preparations.under_way(state, app.name)
    given_up = set()
    for attempt in attempts:
        if isinstance(attempt, ReplicaRecord):
            failure = failed_start(state.report_of(attempt), FAILED_RUNS)
        else:
            failure = preparations.failure_of(state, attempt, FAILED_RUNS)
        if failure is None:
            continue
        # A revision that serves somewhere is not broken, so any number of nodes may be at fault.
        works = any(each.ready and each.revision == attempt.revision for each in active)
        together = sum(each.revision == attempt.revision for each in attempts)
        if _may_leave(state, app, attempt, len(state.nodes) if works else OTHER_NODES * together):
            _give_up(state, app, attempt, failure)
            given_up.add(attempt.id)
    return [replica for replica in active if replica.id not in given_up]


def why_cannot_start(state: ClusterState, app: AppRecord) -> Failure | None:
    """One of the failures, if every start and `prepare` of the app has failed. Otherwise None.

    Call this after `try_other_nodes`, so that only attempts with no other node to try are left.
    """
    if app.rolling:
        return None  # A rollback will start the stable revision.
    wanted = [replica for replica in state.replicas_of(app.name) if replica.stage == "wanted"]
    failures: list[Failure | None] = []
    for replica in wanted:
        failures.append(failure := failed_start(state.report_of(replica), FAILED_RUNS))
        if failure is None:
            return None
    for preparation in preparations.under_way(state, app.name):
        failures.append(preparations.failure_of(state, preparation, FAILED_RUNS))
    return failures[0] if failures and all(failures) else None


def _cannot_start_again(state: ClusterState, app: AppRecord, replica: ReplicaRecord) -> bool:
    """Whether a replica that has been ready keeps failing, and no rollback will replace it."""
    if life_of(replica) is not Life.UNREADY or (app.rolling and replica.revision == app.current):
        return False
    return lasting_failure_in(state.report_of(replica)) is not None


def _may_leave(
    state: ClusterState, app: AppRecord, attempt: _Attempt, most_failed_nodes: int
) -> bool:
    failed = failed_nodes(state, app.name, attempt.revision)
    if (here := failed.get(attempt.node)) and attempt.since_event > here.event:
        return False  # It was sent back to this node, because no other had room.
    if len({*failed, attempt.node}) > most_failed_nodes:
        return False
    return can_be_met(
        state, excluding(one_replica(state, app, attempt.revision, []), {attempt.node})
    )


def _give_up(state: ClusterState, app: AppRecord, attempt: _Attempt, failure: Failure) -> None:
    view = state.app_views[app.name]
    view.retrying = True
    view.failed_nodes[attempt.revision, attempt.node] = FailedNode(
        state.now, state.last_event, failure.cause
    )
    reason = f"it {failure.cause}, so another node is tried"
    if isinstance(attempt, ReplicaRecord):
        replicas.retire(state, attempt, app.spec.drain_timeout, reason)
    else:
        preparations.cancel(state, attempt, reason)

"""Moves the apps that share a source together: prepare everywhere, `pre_deploy`, then roll out.

None of them finishes its rollout before all can, so each still has its old revision to return to.
"""

from collections.abc import Mapping

from towpath.controller.rollouts import moves, preparations
from towpath.controller.rollouts.moves import at_stage
from towpath.controller.rollouts.plan import Plan
from towpath.controller.rollouts.revisions import returned, rolled_back, rollout_failure
from towpath.controller.runs.life import new_run, some_node
from towpath.controller.scheduler.inventory import find_open_nodes
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AddEvent, Effects
from towpath.controller.state.records import AppRecord, FailedRevision
from towpath.controller.workloads.demands import one_replica
from towpath.wire.report import Failure


def advance_move(state: ClusterState, app: AppRecord) -> Effects:
    if app.move is None or app.move.stage == "failed":
        return
    peers = state.peers(app)
    stages = {peer.name: peer.move.stage for peer in peers if peer.move}
    if "returned" in stages.values():
        yield from _return_together(peers, stages)
    elif failure := _failure(state, app, peers):
        yield from _give_up(app, failure)
    elif state.cluster.shutdown != "no":
        return
    elif app.move.stage == "prepare":
        yield from _prepare(state, app)
    elif app.move.stage == "prepared" and "prepare" not in stages.values():
        yield from _pre_deploy_and_roll(state, app, peers)
    elif not app.held and not any(peer.rolling for peer in peers):
        yield app.but(move=None)  # None of them has anything to return to.
    elif set(stages.values()) == {"done"}:
        yield from (peer.but(move=None) for peer in peers)


def note_done(state: ClusterState, app: AppRecord, plan: Plan) -> Effects:
    if app.move and app.move.stage == "roll" and plan.complete and not app.in_canary:
        yield at_stage(app, "done")


def _prepare(state: ClusterState, app: AppRecord) -> Effects:
    """Where its replicas run, or else on one node. Others are prepared when they are needed."""
    own = {p.node: p.done for p in state.preparations_of(app.name) if p.revision == app.current}
    nodes: set[str] = set()
    if app.spec.needs_preparation:
        demand = one_replica(state, app, app.current)
        usable = {name for zone in find_open_nodes(state, demand.nodes).values() for name in zone}
        nodes = usable & {each.node for each in state.replicas_of(app.name) if each.started}
        if not (nodes or own) and (name := some_node(state, app, demand)):
            nodes = {name}
    for name in sorted(nodes - own.keys()):
        yield from preparations.begin(state, app, app.current, name)
    if nodes <= own.keys() and all(own.values()):
        yield at_stage(app, "prepared")


def _pre_deploy_and_roll(state: ClusterState, app: AppRecord, peers: list[AppRecord]) -> Effects:
    if moves.running_pre_deploy(state, peers):
        return
    for peer in peers:
        if peer.held and peer.move and moves.lacks_pre_deploy(state, peer, peer.current):
            key = moves.pre_deploy_key(peer, peer.current)
            last = state.runs.get(peer.move.pre_deploy_run or "")
            if last is None or last.pre_deploy_key != key:  # Its project may have changed.
                run = yield from new_run(
                    state, peer, peer.current, "pre_deploy", pre_deploy_key=key
                )
                yield peer.but(move=peer.move.model_copy(update={"pre_deploy_run": run.id}))
            return
    if not moves.awaited_canary(state, app):
        yield at_stage(app, "roll").but(scaled=max(app.scaled, 1))


def _failure(state: ClusterState, app: AppRecord, peers: list[AppRecord]) -> Failure | None:
    """What fails the move, apart from a rollout's own rollback."""
    if app.move and (run := state.runs.get(app.move.pre_deploy_run or "")) and run.failure:
        return run.failure.model_copy(
            update={"cause": f"has a pre_deploy that {run.failure.cause}"}
        )
    if not app.rolling and any(peer.rolling for peer in peers):
        return found[0] if (found := rollout_failure(state, app)) else None
    return None


def _give_up(app: AppRecord, failure: Failure) -> Effects:
    if app.rolling:
        yield (yield from rolled_back(app, failure, None))
    else:
        yield AddEvent("stop app", f"revision {app.current} {failure.cause}", app=app.name)
        yield app.but(
            move=returned(app), failed=FailedRevision(number=app.current, failure=failure)
        )


def _return_together(peers: list[AppRecord], stages: Mapping[str, str]) -> Effects:
    first = next(name for name, stage in stages.items() if stage == "returned")
    failure = Failure(cause=f"has the source of {first}, which failed or was rolled back")
    if others := [peer for peer in peers if stages[peer.name] != "returned"]:
        for peer in others:
            yield from _give_up(peer, failure)
    else:
        for peer in peers:
            yield at_stage(peer, "failed") if peer.failed_to_start else peer.but(move=None)

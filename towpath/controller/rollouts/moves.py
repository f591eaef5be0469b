"""What is known of apps that move together. `runs/moving.py` takes them from stage to stage."""

import hashlib
import json

from towpath.controller.state.cluster_state import ClusterState, Wait
from towpath.controller.state.records import AppRecord, Move, RunRecord


def with_move(state: ClusterState, app: AppRecord) -> AppRecord:
    """For an app that an apply has given a new revision."""
    needs_one = app.spec.source or app.spec.pre_deploy or running_pre_deploy(state, [app])
    return app.but(move=Move(group=app.spec.source or app.name)) if needs_one else app


def at_stage(app: AppRecord, stage: str) -> AppRecord:
    assert app.move is not None
    return app.but(move=app.move.model_copy(update={"stage": stage}))


def pre_deploy_key(app: AppRecord, revision: int) -> str | None:
    """A `pre_deploy` with this key must succeed once."""
    run = app.run(revision)
    text = json.dumps([app.project, run.source or app.name, run.cwd, run.pre_deploy])
    return hashlib.sha256(text.encode()).hexdigest()[:16] if run.pre_deploy else None


def lacks_pre_deploy(state: ClusterState, app: AppRecord, revision: int) -> bool:
    key = pre_deploy_key(app, revision)
    if key is None or key in app.pre_deployed or app.revision(revision).proven:
        return False
    return not any(key in other.pre_deployed for other in state.apps.values())


def goes_on(state: ClusterState, run: RunRecord) -> bool:
    """That includes a cancelled run whose processes have yet to end."""
    return run.state == "RUNNING" or (run.id in state.replicas and run.state != "LOST")


def running_pre_deploy(state: ClusterState, apps: list[AppRecord]) -> RunRecord | None:
    runs = (run for app in apps for run in state.runs_of(app.name))
    return next((run for run in runs if run.purpose == "pre_deploy" and goes_on(state, run)), None)


def awaited_canary(state: ClusterState, app: AppRecord) -> str | None:
    """The app whose promotion this one waits for. A new app waits for none."""
    canaries = (peer.name for peer in state.peers(app) if peer.in_canary)
    return next(canaries, None) if app.rolling and not app.in_canary else None


def waiting_for(state: ClusterState, app: AppRecord) -> Wait | None:
    """Why the move goes no further, when the app itself has nothing left to do."""
    if app.awaits_apply:
        return Wait("it waits for another apply", blocked=True)
    peers = state.peers(app)
    if run := running_pre_deploy(state, peers):
        where = f"runs on {run.node}" if run.node else "waits for a node"
        return Wait(f"the pre_deploy of {run.app} {where}")
    in_canary = any(peer.in_canary for peer in peers)
    for peer in peers:
        if peer.move and peer.move.stage == "prepare":
            return Wait(f"{peer.name} is being prepared")
        if peer.move and peer.move.stage == "roll" and peer is not app and not in_canary:
            return Wait(f"{peer.name}, which has the same source, is still rolling out")
    return None

"""One replica's life: wanted, draining, stopping, gone."""

from towpath.controller.apps.failures import why_not_ready
from towpath.controller.nodes.confirm import answers, has_proxy, who_uses
from towpath.controller.nodes.ports import release_ports
from towpath.controller.scheduler.placement import Placement
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import AppRecord, ReplicaRecord
from towpath.wire.report import ReplicaReport
from towpath.wire.targets import ReplicaInfo

LINGER_S = 5.0
"""For this long a leaving replica holds up a rollout. After it, only long requests keep it."""


def start(
    state: ClusterState, app: AppRecord, revision: int, placement: Placement, reason: str
) -> ReplicaRecord:
    run = app.run(revision)
    replica = ReplicaRecord(
        id=state.new_replica_id(app.name),
        app=app.name,
        revision=revision,
        node=placement.node.name,
        ip=placement.node.facts.address,
        ports=placement.ports,
        gpus=placement.gpus,
        gpu_share=min(run.gpus, 1),
        cpus=run.cpus,
        memory=run.memory,
    )
    state.put(replica)
    state.placed_at[replica.id] = state.now
    state.note("start replica", reason, replica=replica)
    return replica


def retire(
    state: ClusterState, replica: ReplicaRecord, drain_timeout_s: float, reason: str
) -> None:
    stage = "draining" if replica.served else "stopping"
    state.put(replica.but(stage=stage, ready=False, drain_timeout_s=drain_timeout_s))
    state.note("drain replica" if replica.served else "stop replica", reason, replica=replica)
    state.agenda.add("app", replica.app)
    state.capacity_changed()  # Not yet, but what waits for room may no longer be blocked.


def remove(state: ClusterState, replica: ReplicaRecord) -> None:
    state.drop(replica)
    release_ports(state, replica)
    state.agenda.add("app", replica.app)
    state.agenda.add("node", replica.node)
    state.agenda.add("shutdown")
    state.capacity_changed()


def observe(state: ClusterState, app: AppRecord, replica: ReplicaRecord) -> None:
    """Publish or withdraw a wanted replica, by what its node says."""
    node, view = state.nodes[replica.node], state.node_views[replica.node]
    if replica.ip != node.facts.address:
        # Its agent now starts and probes it at the new address, so health says nothing of this one.
        retire(state, replica, app.spec.drain_timeout, "its node has another address")
        return
    if node.lost:
        # Only its agent may have gone, so it serves on until it is replaced or stops answering.
        alive = answers(state, node) if has_proxy(state, node) else view.replicas_answer
        if replica.ready and not alive:
            state.put(replica.but(ready=False))
        return
    if view.report is None:
        return
    report = state.report_of(replica)
    if report and report.phase == "port_taken":
        port = report.taken_port
        reason = f"another program holds port {port}"
        retire(state, replica.but(taken_port=port), app.spec.drain_timeout, reason)
    elif report and report.phase == "stopped":
        retire(state, replica, app.spec.drain_timeout, "its node has already stopped it")
    elif report and report.phase == "healthy":
        _publish(state, app, replica, report)
    else:
        state.healthy_since.pop(replica.id, None)
        if replica.ready:
            state.put(replica.but(ready=False))
            state.note("withdraw replica", _why_down(report), replica=replica)


def _why_down(report: ReplicaReport | None) -> str:
    if report is None:
        return "its node no longer runs it"
    return f"it {why_not_ready(report, with_output=False) or 'is starting again'}"


def _publish(
    state: ClusterState, app: AppRecord, replica: ReplicaRecord, report: ReplicaReport
) -> None:
    if state.healthy_since.get(replica.id, (0, None))[1] != report.restarts:
        state.healthy_since[replica.id] = (state.now, report.restarts)
    info = replica.info if app.spec.info else None
    if app.spec.info and report.info:
        info = ReplicaInfo(model_ids=report.info.model_ids, metadata=report.info.metadata)
    if not replica.ready or info != replica.info:
        state.put(replica.but(ready=True, served=True, info=info))
    if not replica.served:
        state.app_views[app.name].touch(state.now)
    if not replica.ready:
        state.note("publish replica", "it passed its health check", replica=replica)
    if (placed_at := state.placed_at.pop(replica.id, None)) is not None:
        state.app_views[app.name].start_s = state.now - placed_at
        state.measurements.append(("replica_start", state.now - placed_at))


def advance_drain(state: ClusterState, replica: ReplicaRecord) -> None:
    """Move a leaving replica on. It is signalled only when every live proxy has let go."""
    departure = state.departure(replica.path, ("app", replica.app))
    lost = state.nodes[replica.node].lost
    if replica.stage == "stopping":
        report = state.report_of(replica)
        if lost or (report and report.phase == "stopped"):
            remove(state, replica)
        return
    if departure.position is None:
        return
    departure.blocked_by = who_uses(state, departure, replica.addresses)
    deadline = departure.since + replica.drain_timeout_s
    if departure.blocked_by and state.now < deadline:
        state.agenda.add_at(deadline, "app", replica.app)
    elif lost:
        # If the node returns, it reports the replica, which is then drained anew.
        remove(state, replica)
    else:
        reason = "every proxy has let go of it"
        if departure.blocked_by:
            reason = f"drain_timeout passed while node {departure.blocked_by} still used it"
        state.put(replica.but(stage="stopping"))
        state.note("stop replica", reason, replica=replica)
        # It may have ended while it drained, and then no further report would tell of it.
        state.agenda.add("app", replica.app)


def lingers(state: ClusterState, replica: ReplicaRecord) -> bool:
    until = state.departure(replica.path, ("app", replica.app)).since + LINGER_S
    if state.now >= until or state.nodes[replica.node].lost:
        return False
    state.agenda.add_at(until, "app", replica.app)
    return True


def adopt_strays(state: ClusterState, node: str) -> None:
    """Drain what a node runs and no record names, such as what was replaced while it was lost."""
    report = state.node_views[node].report
    for name, stray in report.replicas.items() if report else ():
        if name in state.replicas or stray.phase == "stopped":
            continue
        app = state.apps.get(stray.app)
        replica = ReplicaRecord(
            id=name,
            app=stray.app,
            revision=stray.revision,
            node=node,
            ip=state.nodes[node].facts.address,
            ports=stray.ports,
            gpus=stray.gpus,
            served=True,
        )
        timeout_s = app.spec.drain_timeout if app else replica.drain_timeout_s
        retire(state, replica, timeout_s, "its node runs it, and it is no longer wanted")

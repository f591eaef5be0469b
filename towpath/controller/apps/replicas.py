"""Moves one replica through its life (`lifecycle.py`), by command and by what its node reports."""

from towpath.controller.apps.failures import why_not_ready
from towpath.controller.apps.inventory import has_lost_its_gpu, needs_of
from towpath.controller.apps.lifecycle import Life, become, life_of
from towpath.controller.nodes.confirm import answers, has_proxy, who_needs, who_uses
from towpath.controller.nodes.ports import release_ports
from towpath.controller.scheduler.outputs import Placement
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import AppRecord, Dismissal, ReplicaRecord
from towpath.wire.report import ReplicaReport
from towpath.wire.targets import ReplicaInfo

LINGER_S = 5.0
"""How long a draining replica counts toward `max_surge`. Long requests must not stall a rollout."""
_MAY_HAVE_REQUESTS = (Life.READY, Life.MOVING, Life.UNREADY, Life.DISMISSED, Life.DRAINING_TO_SLEEP)


def new_queued(state: ClusterState, app: AppRecord, placement: Placement) -> ReplicaRecord:
    run = app.run(placement.revision)
    needs = needs_of(run)
    return ReplicaRecord(
        id=state.new_replica_id(app.name),
        app=app.name,
        revision=placement.revision,
        node=placement.node,
        ip=state.nodes[placement.node].facts.address,
        ports=placement.ports,
        gpus=placement.gpus,
        gpu_share=needs.gpu_share,
        gpu_memory=needs.gpu_memory,
        cpus=needs.cpus,
        memory=needs.memory,
        asleep_gpu_memory=run.sleep.gpu_memory if run.sleep else None,
        stage="queued",
        since_event=state.last_event,
    )


def start(state: ClusterState, app: AppRecord, replica: ReplicaRecord, reason: str) -> None:
    """Order a queued replica's node to start it, or to wake it."""
    state.put(become(replica, Life.WAKING if replica.asleep else Life.STARTING))
    _review_dismissed(state, replica.node)
    state.placed_at[replica.id] = state.now
    state.note("wake replica" if replica.asleep else "start replica", reason, replica=replica)


def retire(
    state: ClusterState, replica: ReplicaRecord, drain_timeout_s: float, reason: str
) -> None:
    """Take a replica out of its app's count. One that waits to be woken simply sleeps on."""
    if life_of(replica) is Life.QUEUED_TO_WAKE:
        _leave(state, become(replica, Life.ASLEEP), "release room", reason)
    else:
        stop(state, replica, drain_timeout_s, reason)


def stop(state: ClusterState, replica: ReplicaRecord, drain_timeout_s: float, reason: str) -> None:
    """Begin to end a replica: by a drain if a proxy may still use it, and otherwise at once."""
    life = life_of(replica)
    if life is Life.QUEUED:
        state.drop(replica)
        state.note("release room", reason, replica=replica)
        _after_removal(state, replica)
    elif life in _MAY_HAVE_REQUESTS:
        state.departures.pop(replica.path, None)  # The timeout of a dismissed replica begins now.
        draining = become(replica, Life.DRAINING, drain_timeout_s=drain_timeout_s)
        _leave(state, draining, "drain replica", reason)
    else:
        stopping = become(replica, Life.STOPPING, drain_timeout_s=drain_timeout_s)
        _leave(state, stopping, "stop replica", reason)


def dismiss(
    state: ClusterState, replica: ReplicaRecord, why: Dismissal, reason: str, *, sleep: bool
) -> None:
    """Begin to stop a replica, or to put it to sleep, without cutting any of its requests."""
    timeout_s = state.apps[replica.app].spec.drain_timeout
    if life_of(replica) not in _MAY_HAVE_REQUESTS:
        stop(state, replica, timeout_s, reason)
        return
    life = Life.DRAINING_TO_SLEEP if sleep else Life.DISMISSED
    dismissed = become(replica, life, dismissed=replica.dismissed or why, drain_timeout_s=timeout_s)
    _leave(state, dismissed, "drain replica", reason)


def recall(state: ClusterState, replica: ReplicaRecord, reason: str) -> None:
    """Make a dismissed replica a target again."""
    state.put(become(replica, Life.READY))
    state.departures.pop(replica.path, None)
    state.note("recall replica", reason, replica=replica)
    state.review([replica])
    state.capacity_changed()


def _leave(state: ClusterState, replica: ReplicaRecord, action: str, reason: str) -> None:
    state.put(replica)
    state.note(action, reason, replica=replica)
    state.healthy_since.pop(replica.id, None)
    state.agenda.add("app", replica.app)
    state.capacity_changed()  # The room is not free yet, but others can now reserve it.
    _review_dismissed(state, replica.node)


def _review_dismissed(state: ClusterState, node: str) -> None:
    """Let the node's dismissed replicas see whether anything still waits for their room."""
    state.review(each for each in state.replicas_on(node) if each.dismissed)


def remove(state: ClusterState, replica: ReplicaRecord) -> None:
    state.drop(replica)
    release_ports(state, replica)
    _after_removal(state, replica)


def _after_removal(state: ClusterState, replica: ReplicaRecord) -> None:
    state.agenda.add("app", replica.app)
    state.agenda.add("node", replica.node)
    state.agenda.add("shutdown")
    state.capacity_changed()
    _review_dismissed(state, replica.node)


def observe(state: ClusterState, app: AppRecord, replica: ReplicaRecord) -> None:
    """Publish or withdraw a wanted replica, by what its node says."""
    node, view = state.nodes[replica.node], state.node_views[replica.node]
    if replica.ip != node.facts.address:
        # Its agent now checks it at the new address, so its report says nothing of the old one.
        retire(state, replica, app.spec.drain_timeout, "its node has another address")
        return
    if node.lost:
        # Perhaps only the agent died, so the replica serves until it is replaced or unreachable.
        alive = answers(state, node) if has_proxy(state, node) else view.replicas_answer
        if replica.ready and not alive:
            state.put(become(replica, Life.UNREADY))
        return
    if view.report is None:
        return
    report = state.report_of(replica)
    if has_lost_its_gpu(state, replica):
        retire(state, replica, app.spec.drain_timeout, "its GPU is lost")
    elif report and report.phase == "port_taken":
        port = report.taken_port
        reason = f"another program uses port {port}"
        retire(state, replica.but(taken_port=port), app.spec.drain_timeout, reason)
    elif report and report.phase == "stopped":
        failure = report.failure if replica.sleep else None
        reason = f"it {failure.cause}" if failure else "its node has already stopped it"
        retire(state, replica, app.spec.drain_timeout, reason)
    elif report and report.phase == "healthy":
        _publish(state, app, replica, report)
    else:
        state.healthy_since.pop(replica.id, None)
        if replica.ready:
            state.put(become(replica, Life.UNREADY))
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
        state.put(
            replica.but(info=info) if replica.ready else become(replica, Life.READY, info=info)
        )
    if life_of(replica) in (Life.STARTING, Life.WAKING):
        _begin_uptime(state, replica)
    if not replica.ready:
        state.note("publish replica", "it passed its health check", replica=replica)
    if (placed_at := state.placed_at.pop(replica.id, None)) is not None and not replica.sleep:
        state.app_views[app.name].start_s = state.now - placed_at
        state.measurements.append(("replica_start", state.now - placed_at))


def _begin_uptime(state: ClusterState, replica: ReplicaRecord) -> None:
    view = state.app_views[replica.app]
    view.touch(state.now)
    state.ready_at[replica.id] = state.now
    if view.waiting and sum(each.ready for each in state.replicas_of(replica.app)) == 1:
        view.owed = view.waiting


def advance_drain(state: ClusterState, replica: ReplicaRecord) -> None:
    """Advance a leaving replica's drain. It is stopped only when no live proxy uses it."""
    departure = state.departure(replica.path, ("app", replica.app))
    lost = state.nodes[replica.node].lost
    if replica.stage == "stopping":
        report = state.report_of(replica)
        if lost or (report and report.phase == "stopped"):
            remove(state, replica)
        return
    if departure.position is None:
        return
    deadline = departure.since + replica.drain_timeout_s
    overdue = state.now >= deadline
    user = departure.blocked_by = who_uses(state, departure, replica.addresses)
    if user and replica.dismissed:
        departure.blocked_by = who_needs(state, departure, replica, overdue=overdue)
    if departure.blocked_by and (replica.dismissed or not overdue):
        if not overdue:
            state.agenda.add_at(deadline, "app", replica.app)
    elif lost:
        # If the node returns, it reports the replica, which is then drained anew.
        remove(state, replica)
    elif replica.sleep and not user:
        # A sleeping server may crash at a request, so it sleeps only if no proxy can send one.
        state.put(become(replica, Life.FALLING_ASLEEP))
        state.note("sleep replica", "every proxy has let go of it", replica=replica)
        state.agenda.add("app", replica.app)
    else:
        state.put(become(replica, Life.STOPPING))
        state.capacity_changed()
        state.note("stop replica", _why_drain_ended(state, replica, user), replica=replica)
        # It may have ended while it drained, and then no further report would tell of it.
        state.agenda.add("app", replica.app)


def _why_drain_ended(state: ClusterState, replica: ReplicaRecord, user: str | None) -> str:
    if user is None:
        return "every proxy has let go of it"
    if not replica.dismissed:
        return f"drain_timeout passed while node {user} still used it"
    if state.heard(user):
        return "drain_timeout passed, and only WebSockets still used it"
    return f"it has no request, not even through node {user}, whose agent is silent"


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
            gpu_share=stray.gpu_share,
            gpu_memory=stray.gpu_memory,
            cpus=stray.cpus,
            memory=stray.memory,
            served=True,
        )
        timeout_s = app.spec.drain_timeout if app else replica.drain_timeout_s
        retire(state, replica, timeout_s, "its node runs it, and it is no longer wanted")

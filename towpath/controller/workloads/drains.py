"""Ends drains. A replica is stopped or put to sleep only when no live proxy uses it."""

from towpath.controller.nodes.confirm import slowest, who_needs, who_uses
from towpath.controller.nodes.ports import remove_replicas
from towpath.controller.nodes.reports import heard, replica_report
from towpath.controller.state import lifecycle
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import (
    PUBLICATION,
    AddEvent,
    Await,
    AwaitTime,
    Effects,
    Memory,
)
from towpath.controller.state.lifecycle import Life
from towpath.controller.state.records import ReplicaRecord

PUBLISHED_AT = Memory[int | None](None, None)
"""By app, the position of TARGET_GROUPS that has its last change. It outlasts a deleted app."""


def blocker(state: ClusterState, replica: ReplicaRecord) -> str | None:
    """The node for which a draining replica waits."""
    if not replica.ports:
        return None
    since, position = state.stamp(replica)
    overdue = state.now >= since + replica.drain_timeout_s
    if position is not None and replica.dismissed:
        return who_needs(state, position, replica, overdue=overdue)
    return None if position is None or overdue else who_uses(state, position, replica.addresses)


def advance_drains(state: ClusterState, app: str) -> Effects:
    gone = []
    for replica in [*state.replicas_of(app), *state.run_replicas_of(app)]:
        if replica.state in lifecycle.STOPPING:
            report = replica_report(state, replica)
            if state.nodes[replica.node].lost or (report and report.phase == "stopped"):
                gone.append(replica)
        elif replica.state in lifecycle.DRAINING:
            since, position = state.stamp(replica)
            if position is None:
                yield Await(PUBLICATION)
            elif node := blocker(state, replica):
                yield Await(node)
                if state.now < since + replica.drain_timeout_s:
                    yield AwaitTime(since + replica.drain_timeout_s)
            elif state.nodes[replica.node].lost:
                gone.append(replica)  # If the node returns, it reports the replica as a stray.
            elif not replica.ports:
                yield replica.become(Life.STOPPING)
                yield AddEvent("stop replica", "it has no requests to wait for", replica)
            else:
                yield from _end_drain(state, replica, who_uses(state, position, replica.addresses))
    if gone:
        yield from remove_replicas(state, gone)


def _end_drain(state: ClusterState, replica: ReplicaRecord, user: str | None) -> Effects:
    if user is None:
        reason = "every proxy has let go of it"
    elif not replica.dismissed:
        reason = f"drain_timeout passed while node {user} still used it"
    elif heard(state, user):
        reason = "drain_timeout passed, and only WebSockets still used it"
    else:
        reason = f"it has no request, not even through node {user}, whose agent is silent"
    # A sleeping server may crash at a request, so it sleeps only if no proxy can send one.
    sleeps = replica.state is Life.DRAINING_TO_SLEEP and user is None
    yield replica.become(Life.FALLING_ASLEEP if sleeps else Life.STOPPING)
    yield AddEvent("sleep replica" if sleeps else "stop replica", reason, replica)


def forget_deleted_app(state: ClusterState, app: str) -> Effects:
    """A deleted app stays in status until its replicas have ended and no proxy routes to it."""
    has_processes = state.replicas_of(app) or state.run_replicas_of(app)
    if (position := PUBLISHED_AT.of(state, app)) is not None and not has_processes:
        behind = slowest(state)
        yield Await(behind[1]) if behind and behind[0] < position else PUBLISHED_AT.forget(app)

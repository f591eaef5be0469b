"""Answers agents' reports. One that changes no record is answered without waiting for a step."""

from functools import partial

from towpath.controller.endpoint import keys, usage
from towpath.controller.leader import Leader
from towpath.controller.nodes import membership, protocol, reports
from towpath.controller.publish.status import drain_is_over
from towpath.controller.state.cluster_state import ClusterState
from towpath.wire.report import Receipt, Report
from towpath.wire.status import ProxyState
from towpath.wire.targets import TARGET_GROUPS


async def receive(leader: Leader, name: str, report: Report) -> Receipt:
    protocol.check_agent(name, report.facts)
    state = leader.state
    if reports.needs_admission(state, name, report):
        await leader.command(partial(_admit, leader, name, report))
    else:
        leader.observe(partial(_take, leader, name, report))
    node = state.nodes.get(name)
    if node and node.proxy is ProxyState.STARTING:
        leader.on_node(name)
    may_change = report.stopping or (node is not None and node.drain_by_agent)
    if may_change and await leader.read(partial(membership.agents_drain_changes, name=name)):
        await leader.command(partial(membership.change_agents_drain, name=name))
    await _take_endpoint_news(leader, name, report)
    return Receipt(
        cluster=state.cluster.id,
        term=state.cluster.term,
        limit_use=state.gateways.limits.elsewhere(report.facts.agent_id, state.wall),
        may_stop=report.stopping and await leader.read(partial(drain_is_over, name=name)),
    )


async def _take_endpoint_news(leader: Leader, name: str, report: Report) -> None:
    if gateway := report.gateway:
        leader.observe(lambda state: usage.take_report(state, name, gateway))
        if any(counter.ended for counter in gateway.counters.values()):
            await leader.command(usage.store_reported)  # The answer lets the node delete them.
    if (revoked := report.revoked_keys) is not None:
        await leader.command(lambda state: keys.revoke_again(state, revoked))


def _admit(leader: Leader, name: str, report: Report, state: ClusterState) -> None:
    # In one step, so that nothing is placed on a returning node before its replicas are known.
    membership.admit(state, name, report.facts)
    _take(leader, name, report, state)


def _take(leader: Leader, name: str, report: Report, state: ClusterState) -> None:
    if name not in state.nodes or state.nodes[name].lost:
        return  # A step has given the node up while this report was queued. The next readmits it.
    applied, saved = _position(leader, report.applied), _position(leader, report.saved)
    if applied > state.node_views[name].applied >= 0:
        leader.metrics.applied(applied)
    reports.take_report(state, name, report, applied, saved)


def _position(leader: Leader, cursor: str | None) -> int:
    """-1 for a cursor that this leader did not give out."""
    position = leader.feeds.position_of(TARGET_GROUPS, cursor)
    return -1 if position is None else position

"""Nodes: joining, returning, draining and being forgotten."""

import ipaddress

from towpath.controller.apps import replicas
from towpath.controller.nodes.proxies import reconcile_proxy
from towpath.controller.refusals import Conflict, NotFound
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import NodeRecord
from towpath.wire.report import NodeFacts

MAX_NODES = 5000
_GATHER_S = 0.5
"""Nodes often join together, so rebalancing waits this long and then runs once for all."""


def _node(state: ClusterState, name: str) -> NodeRecord:
    if name not in state.nodes:
        raise NotFound(f"There is no node {name!r}; `towpath status` lists the nodes.")
    return state.nodes[name]


def _check_newcomer(state: ClusterState, name: str, facts: NodeFacts) -> None:
    old = state.nodes.get(name)
    if old and old.facts.agent_id != facts.agent_id and not state.silent(name):
        raise Conflict(
            f"The node name {name} is in use by the agent at {old.facts.address}; "
            "give this one another with --node.",
        )
    if old is None and len(state.nodes) >= MAX_NODES:
        raise Conflict(f"A cluster has at most {MAX_NODES} nodes; forget some first.")
    others = [node for node in state.nodes.values() if node.name != name]
    for other in others:
        if other.facts.address == facts.address:
            raise Conflict(
                f"Node {other.name} already has the address {facts.address}; give this one its "
                f"own --address, or run `towpath forget {other.name}` if that node has gone.",
            )
    loopback = ipaddress.ip_address(facts.address).is_loopback
    if others and ipaddress.ip_address(others[0].facts.address).is_loopback != loopback:
        raise Conflict(
            f"Nodes on loopback and on other addresses cannot reach each other ({facts.address} "
            f"here, {others[0].facts.address} on {others[0].name}); give every agent an "
            "--address that the others can reach.",
        )


def admit(state: ClusterState, name: str, facts: NodeFacts) -> None:
    """Register a node that is new, has returned, or has changed."""
    old = state.nodes.get(name)
    if old is None or old.facts != facts:
        _check_newcomer(state, name, facts)
    state.put_checked((old or NodeRecord(name=name, facts=facts)).but(facts=facts, lost=False))
    if old is None:
        state.note("add node", f"its agent reported from {facts.address}", node=name)
    elif old.lost:
        state.note("readmit node", "it reports again", node=name)
    state.node_views[name].seen_at = state.now
    state.agenda.add("liveness")
    state.agenda.add("homes")
    state.agenda.news_of(name)
    _review(state, name)


def _review(state: ClusterState, name: str) -> None:
    state.agenda.add("node", name)
    state.review(state.replicas_on(name))
    state.capacity_changed()
    state.agenda.add_at(state.now + _GATHER_S, "spread")


def review_spread(state: ClusterState, _: str = "") -> None:
    for name, app in state.apps.items():
        if app.count > 1:
            state.app_views[name].may_be_uneven = True
            state.agenda.add("app", name)


def reconcile_node(state: ClusterState, name: str) -> None:
    if node := state.nodes.get(name):
        if not node.lost:
            replicas.adopt_strays(state, name)
        reconcile_proxy(state, node)


def set_draining(state: ClusterState, name: str, draining: bool, *, force: bool = False) -> None:
    node = _node(state, name)
    if (node.draining, node.drain_forced, node.drain_by_agent) != (draining, force, False):
        state.put(node.but(draining=draining, drain_forced=force, drain_by_agent=False))
        reason = "an operator asked, with --force" if force else "an operator asked"
        state.note("drain node" if draining else "undrain node", reason, node=name)
        _review(state, name)


def agents_drain_changes(state: ClusterState, name: str) -> bool:
    """Whether the node's last report begins or ends a drain. An operator's drain stays."""
    node = state.nodes.get(name)
    if node is None or (report := state.node_views[name].report) is None:
        return False
    return not node.draining if report.stopping else node.drain_by_agent


def change_agents_drain(state: ClusterState, name: str) -> None:
    if agents_drain_changes(state, name):
        draining = not state.nodes[name].draining
        state.put(state.nodes[name].but(draining=draining, drain_by_agent=draining))
        reason = "it is about to stop" if draining else "it has started again"
        state.note("drain node" if draining else "undrain node", reason, node=name)
        _review(state, name)


def reload_proxy(state: ClusterState, name: str) -> None:
    node = _node(state, name)
    if not node.runs_proxy:
        raise Conflict(f"Node {name} runs no proxy, so there is nothing to reload.")
    state.put(node.but(proxy_reloads=node.proxy_reloads + 1))
    state.note("reload proxy", "an operator asked", node=name)


def forget(state: ClusterState, name: str) -> None:
    node = _node(state, name)
    if not state.silent(name):
        if state.node_views[name].report is None:
            raise Conflict(
                f"Node {name} has not yet had time to report since the controller's start or "
                "the restore; try again in a few seconds."
            )
        raise Conflict(
            f"Node {name} still reports, and would join again; "
            "drain it, stop its agent, and try again in a few seconds.",
        )
    for replica in state.replicas_on(name):
        replicas.remove(state, replica)
    state.drop(node)
    state.forget_traffic(name)
    state.note("forget node", "an operator asked", node=name)
    state.agenda.add("homes")
    state.agenda.add("shutdown")
    state.agenda.news_of(name)
    state.capacity_changed()

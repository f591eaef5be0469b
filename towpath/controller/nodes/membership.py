"""Nodes: joining, returning, draining and being forgotten."""

import ipaddress

from pydantic import ValidationError

from towpath.controller.nodes.encryption import revoke_credentials
from towpath.controller.nodes.load import forget_traffic
from towpath.controller.nodes.ports import remove_replicas
from towpath.controller.nodes.reports import node_report, silent
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AddEvent, Drop, Effects
from towpath.controller.state.records import NodeRecord
from towpath.controller.state.refusals import Conflict, Invalid, NotFound
from towpath.wire.report import NodeFacts

MAX_NODES = 5000


def _node(state: ClusterState, name: str) -> NodeRecord:
    if name not in state.nodes:
        raise NotFound(f"There is no node {name!r}; `towpath status` lists the nodes.")
    return state.nodes[name]


def check_name_is_free(state: ClusterState, name: str, agent_id: str) -> None:
    """Another machine may take the name of a silent node."""
    old = state.nodes.get(name)
    if old and old.facts.agent_id != agent_id and not silent(state, name):
        raise Conflict(
            f"The node name {name} is in use by the agent at {old.facts.address}; "
            "give this one another with --node.",
        )


def _check_newcomer(state: ClusterState, name: str, facts: NodeFacts) -> None:
    old = state.nodes.get(name)
    check_name_is_free(state, name, facts.agent_id)
    if old is None and len(state.nodes) >= MAX_NODES:
        raise Conflict(f"A cluster has at most {MAX_NODES} nodes; forget some first.")
    if holders := state.nodes_by_address.get(facts.address, {}).keys() - {name}:
        raise Conflict(
            f"Node {min(holders)} already has the address {facts.address}; give this one its "
            f"own --address, or run `towpath forget {min(holders)}` if that node has gone.",
        )
    loopback = ipaddress.ip_address(facts.address).is_loopback
    other = next((node for node in state.nodes.values() if node.name != name), None)
    if other and ipaddress.ip_address(other.facts.address).is_loopback != loopback:
        raise Conflict(
            f"Nodes on loopback and on other addresses cannot reach each other ({facts.address} "
            f"here, {other.facts.address} on {other.name}); give every agent an "
            "--address that the others can reach.",
        )


def admit(state: ClusterState, name: str, facts: NodeFacts) -> Effects:
    """Register a node that is new, has returned, or has changed."""
    old = state.nodes.get(name)
    if old is None or old.facts != facts:
        _check_newcomer(state, name, facts)
    node = (old or NodeRecord(name=name, facts=facts)).but(facts=facts, lost=False)
    try:
        node.model_validate_json(node.text())  # An unreadable record would stop the next leader.
    except ValidationError as error:
        field = error.errors()[0]["loc"][-1]
        raise Invalid(
            f"The {field} of {name} is too large or too precise to store; round it."
        ) from None
    yield node
    if old is None:
        yield AddEvent("add node", f"its agent reported from {facts.address}", node=name)
    elif old.lost:
        yield AddEvent("readmit node", "it reports again", node=name)


def set_draining(state: ClusterState, name: str, draining: bool, *, force: bool = False) -> Effects:
    node = _node(state, name)
    if (node.draining, node.drain_forced, node.drain_by_agent) != (draining, force, False):
        yield node.but(draining=draining, drain_forced=force, drain_by_agent=False)
        reason = "an operator asked, with --force" if force else "an operator asked"
        yield AddEvent("drain node" if draining else "undrain node", reason, node=name)


def drain_for_agent(state: ClusterState, name: str) -> Effects:
    """Drain a node that is about to stop, until it has started again. An operator's drain stays."""
    node, report = state.nodes[name], node_report(state, name)
    if report and report.stopping and not node.draining:
        yield node.but(draining=True, drain_by_agent=True)
        yield AddEvent("drain node", "it is about to stop", node=name)
    elif report and not report.stopping and node.drain_by_agent:
        yield node.but(draining=False, drain_by_agent=False)
        yield AddEvent("undrain node", "it has started again", node=name)


def reload_proxy(state: ClusterState, name: str) -> Effects:
    node = _node(state, name)
    if not node.runs_proxy:
        raise Conflict(f"Node {name} runs no proxy, so there is nothing to reload.")
    yield node.but(proxy_reloads=node.proxy_reloads + 1)
    yield AddEvent("reload proxy", "an operator asked", node=name)


def forget(state: ClusterState, name: str) -> Effects:
    node = _node(state, name)
    if not silent(state, name):
        if node_report(state, name) is None:
            raise Conflict(
                f"Node {name} has not yet had time to report since the controller's start or "
                "the restore; try again in a few seconds."
            )
        raise Conflict(
            f"Node {name} still reports, and would join again; "
            "drain it, stop its agent, and try again in a few seconds.",
        )
    yield from remove_replicas(state, state.replicas_on(name))
    yield from forget_traffic(state, name)
    yield from revoke_credentials(state, name)
    yield from map(Drop, filter(None, (node, state.credentials.get(name))))
    yield AddEvent("forget node", "an operator asked", node=name)

"""What the controller's own checks of a node have found. They do not pass through its agent."""

from dataclasses import replace
from typing import Literal, NamedTuple

from towpath.controller.nodes.load import LOAD
from towpath.controller.nodes.reports import REPORTS, silent
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Effects, Memory
from towpath.controller.state.records import NodeRecord, ReplicaRecord

FAILED_CHECKS = 3

Answer = Literal["ready", "answered", "refused", "silent"]


class ProxyChecks(NamedTuple):
    last: Answer | None = None
    failed: int = 0


CHECKS = Memory(NodeRecord, ProxyChecks())
REPLICAS_ANSWER = Memory(NodeRecord, True)
"""For a lost node without a proxy: whether a replica's port still accepted when last tried."""
UNREPORTED_USE = Memory[frozenset[str] | None](NodeRecord, None)
"""While a node's agent is silent: the replicas that its proxy is using, if the proxy has said."""


def has_proxy(state: ClusterState, node: NodeRecord) -> bool:
    """Whether the node should run a proxy, last reported one, or has one that answers checks."""
    if node.runs_proxy:
        return True
    if report := REPORTS.of(state, node.name).report:
        return report.proxy.pid is not None
    return CHECKS.of(state, node.name).last in ("ready", "answered")


def may_have_proxy(state: ClusterState, node: NodeRecord) -> bool:
    """Also true before a node's first report, as its agent may have died and left a proxy."""
    return has_proxy(state, node) or REPORTS.of(state, node.name).report is None


def answers(state: ClusterState, node: NodeRecord) -> bool:
    """Whether the node's proxy answers the controller's checks, even if its agent is silent."""
    return has_proxy(state, node) and CHECKS.of(state, node.name).failed < FAILED_CHECKS


def may_route(state: ClusterState, node: NodeRecord) -> bool:
    """Whether the node has a live proxy, or may start one with the last routes that it got."""
    return answers(state, node) if node.lost else has_proxy(state, node)


def serves_clients(state: ClusterState, node: NodeRecord) -> bool:
    """Like `may_route`, but without a proxy that only leads to the node's guarded replicas."""
    peer_only = REPORTS.of(state, node.name).proxy.peer_only and not node.runs_proxy
    return may_route(state, node) and not peer_only


def most_are_silent(state: ClusterState) -> bool:
    present = [name for name, node in state.nodes.items() if not node.lost]
    return 2 * sum(silent(state, name) for name in present) > len(present)


def take_checks(
    state: ClusterState,
    name: str,
    answer: Answer | None,
    replicas_answer: bool = True,
    in_use: set[str] | None = None,
) -> Effects:
    """`answer` is that of the proxy's `/-/healthz`, and `in_use` has the servers that it uses."""
    # If most nodes are silent, the fault may well be in this controller's own network.
    unheard = answer == "silent" and silent(state, name) and not state.nodes[name].lost
    if answer and not (unheard and most_are_silent(state)):
        failed = CHECKS.of(state, name).failed + 1 if answer in ("refused", "silent") else 0
        yield CHECKS.set(name, ProxyChecks(answer, min(failed, FAILED_CHECKS)))
    yield REPLICAS_ANSWER.set(name, replicas_answer)
    used = [r for r in state.replicas.values() if in_use & _known_as(state, r)] if in_use else []
    yield UNREPORTED_USE.set(name, None if in_use is None else frozenset(r.id for r in used))
    for app in sorted({replica.app for replica in used if replica.app in state.apps}):
        yield LOAD.set(app, replace(LOAD.of(state, app), arrived_at=state.now))


def _known_as(state: ClusterState, replica: ReplicaRecord) -> set[str]:
    """The names and addresses that the replica may have among a proxy's servers."""
    # A gRPC server has neither a guarded replica's name nor its address.
    through_peer = replica.guarded and "grpc" in replica.ports
    ways = [state.nodes[replica.node].peer_address] if through_peer else []
    return {replica.id, *replica.addresses, *ways}

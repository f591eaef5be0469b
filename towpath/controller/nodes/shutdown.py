"""Stopping the whole cluster: first the proxies drain, then the replicas stop."""

from towpath.controller.nodes.checks import serves_clients
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AddEvent, Await, Effects


def shut_down(state: ClusterState) -> Effects:
    if state.cluster.shutdown == "no":
        yield AddEvent("shut down", "an operator asked")
        yield state.cluster.but(shutdown="proxies")


def resume(state: ClusterState) -> Effects:
    if state.cluster.shutdown != "no":
        yield AddEvent("resume", "the cluster is wanted again")
        yield state.cluster.but(shutdown="no")


def proxies_left(state: ClusterState) -> list[str]:
    return sorted(name for name, node in state.nodes.items() if serves_clients(state, node))


def advance_shutdown(state: ClusterState) -> Effects:
    if state.cluster.shutdown == "proxies":
        left = proxies_left(state)
        yield Await(left[0]) if left else state.cluster.but(shutdown="replicas")
    elif state.cluster.shutdown == "replicas" and not state.replicas:
        yield AddEvent("finish shutdown", "every proxy and replica has gone")
        yield state.cluster.but(shutdown="done", shut_down_at=state.wall)

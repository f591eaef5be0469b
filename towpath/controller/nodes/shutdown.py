"""Stopping the whole cluster: first the proxies drain, then the replicas stop."""

from towpath.controller.nodes.confirm import may_route
from towpath.controller.state.cluster_state import ClusterState


def _enter(state: ClusterState, stage: str) -> None:
    state.put(state.cluster.but(shutdown=stage))
    for name in state.nodes:
        state.agenda.add("node", name)
    for name in state.apps:
        state.agenda.add("app", name)
    state.agenda.add("shutdown")


def shut_down(state: ClusterState) -> None:
    if state.cluster.shutdown == "no":
        state.note("shut down", "an operator asked")
        _enter(state, "proxies")


def resume(state: ClusterState) -> None:
    if state.cluster.shutdown != "no":
        state.note("resume", "the cluster is wanted again")
        _enter(state, "no")


def proxies_left(state: ClusterState) -> list[str]:
    return sorted(name for name, node in state.nodes.items() if may_route(state, node))


def reconcile_shutdown(state: ClusterState, _: str = "") -> None:
    if state.cluster.shutdown == "proxies":
        if left := proxies_left(state):
            state.agenda.add_after(left[0], ("shutdown", ""))
        else:
            _enter(state, "replicas")
    elif state.cluster.shutdown == "replicas" and not state.replicas:
        state.note("finish shutdown", "every proxy and replica has gone")
        state.put(state.cluster.but(shutdown="done", shut_down_at=state.wall))

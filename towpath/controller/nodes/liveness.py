"""Declares a silent node lost.

If most nodes are silent at once, the controller's own network is the likelier fault. It then
declares none lost for `SUSPICION_S`, or for as long as it hears from no node at all.
"""

from towpath.controller.state.cluster_state import ClusterState

SUSPICION_S = 60.0


def _present(state: ClusterState) -> list[str]:
    return [name for name, node in state.nodes.items() if not node.lost]


def most_are_silent(state: ClusterState) -> bool:
    present = _present(state)
    return 2 * sum(state.silent(name) for name in present) > len(present)


def reconcile_liveness(state: ClusterState, _: str = "") -> None:
    if state.cluster.restored:
        _await_reports(state)
    if _suspects_itself(state):
        state.agenda.add_at(state.now + state.settings.report_interval / 2, "liveness")
        return
    for name in _present(state):
        if state.overdue(name):
            _lose(state, name)
    if present := _present(state):
        left_s = state.settings.node_timeout - max(state.silence(name) for name in present)
        state.agenda.add_at(state.now + max(left_s, 0.001), "liveness")


def _await_reports(state: ClusterState) -> None:
    """Keep a restored cluster marked as such until every live node has reported.

    The backup may name a port that has since gone to another app, which only its node knows.
    """
    for name in _present(state):
        if state.node_views[name].report is None and not state.overdue(name):
            state.agenda.add_after(name, ("liveness", ""))
            return
    state.put(state.cluster.but(restored=False))


def _suspects_itself(state: ClusterState) -> bool:
    if not most_are_silent(state):
        if state.suspicious_since is not None:
            # Nodes that are still silent get a full node_timeout from now to reconnect.
            state.suspicious_since, state.listening_since = None, state.now
            state.note("resume decisions", "most nodes report again")
        return False
    if state.suspicious_since is None:
        if not any(map(state.overdue, _present(state))):
            return False
        state.suspicious_since = state.now
        state.note("suspend decisions", "most nodes fell silent at once")
    if all(state.silent(name) for name in _present(state)):
        state.suspicious_since = state.now
    if state.now < state.suspicious_since + SUSPICION_S:
        return True
    state.suspicious_since = None
    return False


def _lose(state: ClusterState, name: str) -> None:
    node = state.nodes[name]
    state.put(node.but(lost=True, routes_until_event=state.last_event))
    state.note("lose node", f"it has been silent for {state.silence(name):.0f}s", node=name)
    state.forget_traffic(name)
    state.review(state.replicas_on(name))
    state.agenda.add("node", name)
    state.agenda.add("homes")
    state.agenda.add("shutdown")
    state.agenda.news_of(name)

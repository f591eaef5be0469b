"""Declares a silent node lost.

If most nodes are silent at once, the controller's own network is the likelier fault. It then
declares none lost for `SUSPICION_S`, or for as long as it hears from no node at all.
"""

from towpath.controller.nodes.checks import CHECKS, most_are_silent
from towpath.controller.nodes.load import forget_traffic
from towpath.controller.nodes.reports import LISTENING_SINCE, node_report, overdue, silence, silent
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AddEvent, Await, AwaitTime, Effects, Memory

SUSPICION_S = 60.0

SUSPICIOUS_SINCE = Memory[float | None](None, None)


def _present(state: ClusterState) -> list[str]:
    return [name for name, node in state.nodes.items() if not node.lost]


def excuse_silence(state: ClusterState) -> Effects:
    """This process was paused, so nodes are not to blame for what it has not heard."""
    yield LISTENING_SINCE.set("", state.now)
    for name, checks in CHECKS.all(state).items():
        yield CHECKS.set(name, checks._replace(failed=0))


def finish_restore(state: ClusterState) -> Effects:
    """Keep a restored cluster marked as such until every live node has reported.

    The backup may name a port that has since gone to another app, which only its node knows.
    """
    if state.cluster.restored:
        unheard = (n for n in _present(state) if not (node_report(state, n) or overdue(state, n)))
        yield Await(node) if (node := next(unheard, None)) else state.cluster.but(restored=False)


def suspect_own_network(state: ClusterState) -> Effects:
    since, present = SUSPICIOUS_SINCE.of(state), _present(state)
    if not most_are_silent(state):
        if since is not None:
            # Nodes that are still silent get a full node_timeout from now to reconnect.
            yield from (SUSPICIOUS_SINCE.forget(""), LISTENING_SINCE.set("", state.now))
            yield AddEvent("resume decisions", "most nodes report again")
    elif since is None:
        if any(overdue(state, name) for name in present):
            yield SUSPICIOUS_SINCE.set("", state.now)
            yield AddEvent("suspend decisions", "most nodes fell silent at once")
    elif all(silent(state, name) for name in present):
        yield SUSPICIOUS_SINCE.set("", state.now)
    elif state.now >= since + SUSPICION_S:
        yield SUSPICIOUS_SINCE.forget("")


def lose_silent_nodes(state: ClusterState) -> Effects:
    if SUSPICIOUS_SINCE.of(state) is not None:
        yield AwaitTime(state.now + state.settings.report_interval / 2)
        return
    silences = {name: silence(state, name) for name in _present(state)}
    for name, silent_s in silences.items():
        if silent_s >= state.settings.node_timeout:
            yield state.nodes[name].but(lost=True, routes_until_event=state.last_event)
            yield AddEvent("lose node", f"it has been silent for {silent_s:.0f}s", node=name)
    if silences:
        left_s = state.settings.node_timeout - max(silences.values())
        yield AwaitTime(state.now + max(left_s, 0.001))


def forget_lost_traffic(state: ClusterState, name: str) -> Effects:
    if state.nodes[name].lost:
        yield from forget_traffic(state, name)

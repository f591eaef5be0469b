"""The states of a node's proxy, and the transitions between them."""

from collections.abc import Mapping
from typing import Final

from towpath.controller.nodes.confirm import FAILED_CHECKS, who_uses
from towpath.controller.nodes.liveness import most_are_silent
from towpath.controller.state.cluster_state import Check, ClusterState, Wait
from towpath.controller.state.records import NodeRecord
from towpath.wire.status import ProxyState

STARTING, HEALTHY, UNHEALTHY, DRAINING, DRAINED = ProxyState

TRANSITIONS: Final[Mapping[ProxyState | None, set[ProxyState | None]]] = {
    # None is a node without a proxy.
    None: {STARTING},
    STARTING: {HEALTHY, UNHEALTHY},
    HEALTHY: {DRAINING, UNHEALTHY},
    DRAINING: {HEALTHY, UNHEALTHY, DRAINED},
    UNHEALTHY: {STARTING, None},
    DRAINED: {STARTING},
}

Move = tuple[ProxyState | None, str]


def why_unwanted(state: ClusterState, node: NodeRecord) -> str | None:
    location = state.settings.proxy_location
    if state.cluster.shutdown != "no":
        return "the cluster is shutting down"
    if node.draining:
        return "its node is draining"
    if location == "disabled" or (location == "head-only" and not node.facts.head):
        return f"the proxy location is {location}"
    return None


def record_check(state: ClusterState, name: str, check: Check) -> None:
    """Take in the result of a request to the proxy's `/-/healthz`."""
    view = state.node_views[name]
    unheard = check == "silent" and state.silent(name) and not state.nodes[name].lost
    if unheard and most_are_silent(state):
        return  # The fault may well be in this controller's own network.
    failed = min(view.failed_checks + 1, FAILED_CHECKS) if check in ("refused", "silent") else 0
    if (check, failed) != (view.check, view.failed_checks):
        view.check, view.failed_checks = check, failed
        state.agenda.add("node", name)
        if state.nodes[name].lost:
            _review_lost(state, name)


def record_replica_check(state: ClusterState, name: str, accepts: bool) -> None:
    """Note whether a lost node without a proxy is still alive, judged by a replica's port."""
    if state.node_views[name].replicas_answer != accepts:
        state.node_views[name].replicas_answer = accepts
        _review_lost(state, name)


def _review_lost(state: ClusterState, name: str) -> None:
    state.agenda.news_of(name)
    state.review(state.replicas_on(name))


def reconcile_proxy(state: ClusterState, node: NodeRecord) -> None:
    view = state.node_views[node.name]
    view.wait = None
    move = _next(state, node)
    if move is None:
        return
    target, reason = move
    assert target in TRANSITIONS[node.proxy], f"{node.proxy} cannot become {target}"
    if target is DRAINED:
        state.measurements.append(("proxy_shutdown", state.now - view.proxy_since))
    if target is STARTING:
        view.check, view.failed_checks = None, 0
    view.proxy_since = state.now
    state.departures.pop(node.path, None)
    state.departures.pop(f"home/{node.name}", None)
    restarts = node.proxy_restarts + (node.proxy is UNHEALTHY and target is STARTING)
    state.put(node.but(proxy=target, proxy_restarts=restarts))
    state.note(f"proxy {target or 'removed'}", reason, node=node.name)
    state.agenda.add("node", node.name)
    state.agenda.add("homes")
    state.agenda.add("shutdown")
    state.agenda.news_of(node.name)


def _next(state: ClusterState, node: NodeRecord) -> Move | None:
    view, unwanted = state.node_views[node.name], why_unwanted(state, node)
    if not node.runs_proxy:
        return None if unwanted or node.lost else (STARTING, "the node should have a proxy")
    if node.proxy is STARTING:
        return _while_starting(state, node)
    if node.proxy is UNHEALTHY:
        if unwanted:
            return None, unwanted
        if not state.heard(node.name):
            state.agenda.add_after(node.name, ("node", node.name))
            return None
        return STARTING, "restarting it"
    if view.failed_checks >= FAILED_CHECKS:
        return UNHEALTHY, f"it failed {FAILED_CHECKS} checks in a row"
    if node.proxy is HEALTHY:
        return (DRAINING, unwanted) if unwanted else None
    return _while_draining(state, node) if unwanted else (HEALTHY, "it is wanted again")


def _while_starting(state: ClusterState, node: NodeRecord) -> Move | None:
    view = state.node_views[node.name]
    if view.check == "ready":
        return HEALTHY, "it answered its readiness check"
    allowed_s = state.settings.proxy_start_timeout * (1 + node.proxy_restarts)
    if state.now >= view.proxy_since + allowed_s:
        return UNHEALTHY, f"it was not ready within {allowed_s:g}s"
    state.agenda.add_at(view.proxy_since + allowed_s, "node", node.name)
    if view.check in ("refused", "silent") and view.proxy.pid:
        view.wait = Wait(f"the controller cannot reach its proxy at {node.peer_address}")
    return None


def _while_draining(state: ClusterState, node: NodeRecord) -> Move | None:
    view, name = state.node_views[node.name], node.name
    state.agenda.add_after(name, ("node", name))
    if not view.proxy.draining:
        view.wait = Wait("its agent has not yet begun to drain the proxy")
        return None
    # The period runs from when `/-/healthz` really fails.
    since = state.departure(node.path, ("node", name)).since
    if state.now < (until := since + state.settings.min_drain_period):
        state.agenda.add_at(until, "node", name)
        view.wait = Wait("the proxy serves on for min_drain_period, so that balancers can notice")
        return None
    if node.draining and state.cluster.shutdown == "no" and state.count_on(name):
        return None
    if not state.heard(name):
        return None  # Its agent is silent: its counts are stale, and it cannot stop the proxy.
    if (user := _who_forwards(state, node)) is None and view.proxy.idle:
        return DRAINED, "it is idle"
    # One endless connection must not block a drain forever.
    until += max((app.spec.drain_timeout for app in state.apps.values()), default=0)
    if state.now >= until:
        return DRAINED, "the longest drain_timeout has passed"
    state.agenda.add_at(until, "node", name)
    view.wait = Wait(f"{user} still forwards to it" if user else "the proxy still has requests")
    return None


def _who_forwards(state: ClusterState, node: NodeRecord) -> str | None:
    """Another proxy that may still send a limited app's requests to this one."""
    if any(app.homes[:1] == [node.name] for app in state.apps.values()):
        # There is no healthy proxy to take over, so this one stops when all proxies are idle.
        for name, other in state.nodes.items():
            if other.runs_proxy and not other.lost and not state.node_views[name].proxy.idle:
                state.agenda.add_after(name, ("node", node.name))
                return None if name == node.name else name
        return None
    if not any(app.homes for app in state.apps.values()):
        return None
    departure = state.departure(f"home/{node.name}", ("node", node.name))
    if departure.position is None:
        return "another proxy"
    return who_uses(state, departure, [node.peer_address])

"""The states of a node's proxy, and the transitions between them."""

from collections.abc import Mapping
from typing import Final

from towpath.controller.nodes.checks import CHECKS, FAILED_CHECKS
from towpath.controller.nodes.confirm import who_uses
from towpath.controller.nodes.reports import REPORTS, heard
from towpath.controller.state.cluster_state import ClusterState, Wait
from towpath.controller.state.effects import (
    PUBLICATION,
    AddEvent,
    Await,
    AwaitTime,
    Effects,
    Memory,
    Outcome,
)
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

PROXY_WAIT = Memory[Wait | None](NodeRecord, None)
_REFUSING_SINCE = Memory[float | None](NodeRecord, None)
"""When a draining proxy's `/-/healthz` really began to fail."""

Verdict = tuple[ProxyState | None, str] | Wait | None
"""The proxy's next state and the reason for it, or what it waits for, or nothing."""


def why_unwanted(state: ClusterState, node: NodeRecord) -> str | None:
    location = state.settings.proxy_location
    if state.cluster.shutdown != "no":
        return "the cluster is shutting down"
    if node.draining:
        return "its node is draining"
    if location == "disabled" or (location == "head-only" and not node.facts.head):
        return f"the proxy location is {location}"
    return None


def advance_proxy(state: ClusterState, name: str) -> Effects:
    node = state.nodes[name]
    verdict = yield from _next(state, node)
    yield PROXY_WAIT.set(name, verdict if isinstance(verdict, Wait) else None)
    if verdict is None or isinstance(verdict, Wait):
        return
    target, reason = verdict
    assert target in TRANSITIONS[node.proxy], f"{node.proxy} cannot become {target}"
    restarts = node.proxy_restarts + (node.proxy is UNHEALTHY and target is STARTING)
    yield node.but(proxy=target, proxy_restarts=restarts)
    yield AddEvent(f"proxy {target or 'removed'}", reason, node=name)
    yield _REFUSING_SINCE.forget(name)
    if target is STARTING:
        yield CHECKS.forget(name)


def _next(state: ClusterState, node: NodeRecord) -> Outcome[Verdict]:
    unwanted = why_unwanted(state, node)
    if not node.runs_proxy:
        return None if unwanted or node.lost else (STARTING, "the node should have a proxy")
    if node.proxy is STARTING:
        return (yield from _while_starting(state, node))
    if node.proxy is UNHEALTHY:
        yield Await(node.name)
        if unwanted:
            return None, unwanted
        return (STARTING, "restarting it") if heard(state, node.name) else None
    if CHECKS.of(state, node.name).failed >= FAILED_CHECKS:
        return UNHEALTHY, f"it failed {FAILED_CHECKS} checks in a row"
    if node.proxy is HEALTHY:
        return (DRAINING, unwanted) if unwanted else None
    return (
        (yield from _while_draining(state, node)) if unwanted else (HEALTHY, "it is wanted again")
    )


def _while_starting(state: ClusterState, node: NodeRecord) -> Outcome[Verdict]:
    answer = CHECKS.of(state, node.name).last
    if answer == "ready":
        return HEALTHY, "it answered its readiness check"
    if answer is None:  # When thousands start together, its first check may come late.
        return None
    allowed_s = state.settings.proxy_start_timeout * (1 + node.proxy_restarts)
    if state.now >= (deadline := state.stamp(node).at + allowed_s):
        return UNHEALTHY, f"it was not ready within {allowed_s:g}s"
    yield AwaitTime(deadline)
    if answer in ("refused", "silent") and REPORTS.of(state, node.name).proxy.pid:
        return Wait(f"the controller cannot reach its proxy at {node.peer_address}")
    return None


def _while_draining(state: ClusterState, node: NodeRecord) -> Outcome[Verdict]:
    name, proxy = node.name, REPORTS.of(state, node.name).proxy
    yield Await(name)
    if not proxy.draining:
        return Wait("its agent has not yet begun to drain the proxy")
    if (since := _REFUSING_SINCE.of(state, name)) is None:
        yield _REFUSING_SINCE.set(name, since := state.now)
    if state.now < (until := since + state.settings.min_drain_period):
        yield AwaitTime(until)
        return Wait("the proxy serves on for min_drain_period, so that balancers can notice")
    if node.draining and state.cluster.shutdown == "no" and state.replicas_on(name):
        return None
    if not heard(state, name):
        return None  # Its agent is silent: its counts are stale, and it cannot stop the proxy.
    if (user := (yield from _who_forwards(state, node))) is None and proxy.idle:
        return DRAINED, "it is idle"
    # One endless connection must not block a drain forever.
    until += max((app.spec.drain_timeout for app in state.apps.values()), default=0)
    if state.now >= until:
        return DRAINED, "the longest drain_timeout has passed"
    yield AwaitTime(until)
    return Wait(f"{user} still forwards to it" if user else "the proxy still has requests")


def _who_forwards(state: ClusterState, node: NodeRecord) -> Outcome[str | None]:
    """Another proxy that may still send a limited app's requests to this one."""
    limited = [app for app in state.apps.values() if app.homes]
    positions = [state.stamp(app).position for app in limited]
    if any(app.homes[0] == node.name for app in limited):
        # There is no healthy proxy to take over, so this one stops when all proxies are idle.
        live = (name for name, other in state.nodes.items() if other.runs_proxy and not other.lost)
        user = next((name for name in live if not REPORTS.of(state, name).proxy.idle), None)
    elif None in positions:
        yield Await(PUBLICATION)
        return "another proxy"
    else:
        moved_at = max(position or 0 for position in [0, *positions])
        user = who_uses(state, moved_at, [node.peer_address]) if limited else None
    if user:
        yield Await(user)
    return user

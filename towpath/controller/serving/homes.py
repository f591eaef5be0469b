"""The home proxy of each app with a limit, and its successors.

A home moves only when it fails or drains, and a proxy that returns becomes the last successor.
`home_term` counts the moves. Agents raise it too, so the controller follows a move that they made.
"""

import hashlib
from collections.abc import Mapping

from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AddEvent, Effects, Memory
from towpath.controller.state.records import AppRecord, NodeRecord
from towpath.wire.status import ProxyState

MAX_HOMES = 5

REPORTED_TERM = Memory(AppRecord, 0)
"""The highest `home_term` that any node has reported."""


def _fit(node: NodeRecord | None) -> bool:
    return bool(
        node
        and node.proxy is ProxyState.HEALTHY
        and node.facts.proxy == "haproxy"
        and not node.lost
    )


def _candidates(state: ClusterState) -> set[str]:
    """With no healthy proxy, one that is starting or draining is better than none."""
    nodes = [node for node in state.nodes.values() if node.facts.proxy == "haproxy"]
    return (
        {node.name for node in nodes if _fit(node)}
        or {node.name for node in nodes if node.runs_proxy and not node.lost}
        or {node.name for node in nodes if node.runs_proxy}
    )


def take_home_terms(state: ClusterState, terms: Mapping[str, int]) -> Effects:
    for app, term in terms.items():
        if app in state.apps and term > REPORTED_TERM.of(state, app):
            yield REPORTED_TERM.set(app, term)


def choose_homes(state: ClusterState, app: AppRecord) -> Effects:
    homes, term = app.homes, app.home_term
    if not app.spec.max_ongoing_requests:
        homes = []
    else:
        if (moves := REPORTED_TERM.of(state, app.name) - term) > 0 and homes:
            homes, term = homes[moves % len(homes) :] + homes[: moves % len(homes)], term + moves
        if len(homes) < MAX_HOMES or not all(_fit(state.nodes.get(name)) for name in homes):
            candidates = _candidates(state)
            term += next((i for i, name in enumerate(homes) if name in candidates), len(homes))
            newcomers = sorted(
                candidates.difference(homes),
                key=lambda node: hashlib.sha256(f"{app.name}/{node}".encode()).digest(),
            )
            homes = ([name for name in homes if name in candidates] + newcomers)[:MAX_HOMES]
    if homes and app.homes and homes[0] != app.homes[0]:
        reason = f"the proxy on {app.homes[0]} failed or is draining"
        yield AddEvent("move home", reason, app=app.name, node=homes[0])
    if (homes, term) != (app.homes, app.home_term):
        yield app.but(homes=homes, home_term=term)

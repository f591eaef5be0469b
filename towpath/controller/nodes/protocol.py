"""Which agents a controller works with: those of its own release, and of the one before."""

from collections.abc import Iterable

from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import AppRecord
from towpath.controller.state.refusals import Conflict
from towpath.spec.app import NEED_MODELS, AppSpec
from towpath.spec.hosts import is_wildcard
from towpath.system.tls import is_loopback
from towpath.system.trust import token_digest
from towpath.wire.report import PROTOCOL, NodeFacts

_SINCE_3 = (
    *("kind", "source", "secrets", "links", "pre_deploy", "https", "internal", "provider"),
    *NEED_MODELS,
)
"""The fields of an app that agents of protocol 2 would ignore."""


def check_agent(state: ClusterState, node: str, facts: NodeFacts) -> None:
    needs_tls = state.cluster.authority and state.cluster.encryption != "off"
    least = PROTOCOL if needs_tls and not is_loopback(facts.address) else PROTOCOL - 1
    if facts.protocol < least:
        raise Conflict(
            f"The agent on {node} speaks protocol {facts.protocol}, and this controller needs "
            f"{least} or later; upgrade that agent to the controller's release."
        )


def is_of_last_release(facts: NodeFacts) -> bool:
    """Such an agent takes no runs, checks no static targets, and knows no budgets."""
    return facts.protocol < 3


def check_apps(state: ClusterState, apps: Iterable[AppRecord]) -> None:
    old_node = next((n for n, node in state.nodes.items() if is_of_last_release(node.facts)), None)
    for app in apps if old_node else ():
        spec, fields = app.spec, AppSpec.model_fields
        used = [field for field in _SINCE_3 if getattr(spec, field) != fields[field].default]
        used += ["hosts"] if any(map(is_wildcard, spec.hosts)) else []
        if used:
            raise Conflict(
                f"The agent on {old_node} is too old for the {used[0]} of {app.name}; upgrade it.",
                f"apps.{app.name}.{used[0]}",
            )


def token_hashes(state: ClusterState, facts: NodeFacts) -> list[str]:
    digests = (token.digest for token in state.tokens.values())
    return sorted(digests if is_of_last_release(facts) else map(token_digest, digests))

"""Which agents a controller works with: those of its own release, and of the one before."""

from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.refusals import Conflict
from towpath.spec.app import AppSpec
from towpath.spec.hosts import is_wildcard
from towpath.system.tls import is_loopback
from towpath.system.trust import token_digest
from towpath.wire.report import PROTOCOL, NodeFacts


def check_agent(state: ClusterState, node: str, facts: NodeFacts) -> None:
    needs_tls = state.cluster.authority and state.cluster.encryption != "off"
    least = PROTOCOL if needs_tls and not is_loopback(facts.address) else PROTOCOL - 1
    if facts.protocol < least:
        raise Conflict(
            f"The agent on {node} speaks protocol {facts.protocol}, and this controller needs "
            f"{least} or later; upgrade that agent to the controller's release."
        )


def checks_static_targets(facts: NodeFacts) -> bool:
    return facts.protocol >= 3


def check_app(state: ClusterState, name: str, spec: AppSpec) -> None:
    if spec.https or any(map(is_wildcard, spec.hosts)):
        for node in state.nodes.values():
            if node.facts.protocol < 3:
                raise Conflict(
                    f"The agent on {node.name} is too old for the https or wildcard hosts of "
                    f"{name}; upgrade it first.",
                    f"apps.{name}.hosts",
                )


def token_hashes(state: ClusterState, facts: NodeFacts) -> list[str]:
    digests = (token.digest for token in state.tokens.values())
    return sorted(digests if facts.protocol < 3 else map(token_digest, digests))

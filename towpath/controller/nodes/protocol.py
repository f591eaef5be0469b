"""Which agents a controller works with: those of its own release, and of the one before."""

from towpath.controller.state.refusals import Conflict
from towpath.wire.report import PROTOCOL, NodeFacts


def check_agent(node: str, facts: NodeFacts) -> None:
    if facts.protocol < PROTOCOL - 1:
        raise Conflict(
            f"The agent on {node} speaks protocol {facts.protocol}, and this controller needs "
            f"{PROTOCOL - 1} or later; upgrade that agent to the controller's release."
        )


def checks_static_targets(facts: NodeFacts) -> bool:
    return facts.protocol >= 3

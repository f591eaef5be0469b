"""Keeps what an app uses within what every agent can read.

An agent that meets an unknown field or value ignores its whole feed, so one such app would freeze
every app on that node.
"""

from towpath.config.releases import SPEC_VERSION
from towpath.controller.refusals import Conflict
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import AppRecord
from towpath.wire.report import NodeFacts

_NAMED_NODES = 10


def _features(state: ClusterState, app: AppRecord) -> dict[str, int]:
    """What the app uses, in its spec and in the revisions that run or may be returned to."""
    running = {replica.revision for replica in state.replicas_of(app.name)}
    features = app.spec.later_features()
    for revision in app.revisions:
        if revision.number == app.stable or revision.number in running:
            features |= revision.run.later_features()
    return features


def _beyond(features: dict[str, int], version: int) -> list[str]:
    return sorted(name for name, needed in features.items() if needed > version)


def check_agents_can_read(state: ClusterState, app: AppRecord) -> None:
    """Refuse an app that some agent is too old for. A lost node is checked when it returns."""
    if not (features := app.spec.later_features()):
        return
    older = {
        name: node.facts.spec_version
        for name, node in state.nodes.items()
        if node.facts.spec_version < max(features.values()) and not node.lost
    }
    if older:
        unknown = _beyond(features, min(older.values()))
        more = len(older) - _NAMED_NODES
        named = ", ".join(sorted(older)[:_NAMED_NODES]) + (f" and {more} more" if more > 0 else "")
        raise Conflict(
            f"App {app.name} uses {', '.join(unknown)}, which the older agents on {named} cannot "
            "read; upgrade those agents first.",
            f"apps.{app.name}.{unknown[0].partition(':')[0]}",
        )


def check_agent_can_join(state: ClusterState, node: str, facts: NodeFacts) -> None:
    if facts.spec_version >= SPEC_VERSION:
        return
    for name, app in sorted(state.apps.items()):
        if unknown := _beyond(_features(state, app), facts.spec_version):
            raise Conflict(
                f"The agent on {node} is of an older release, and cannot read "
                f"{', '.join(unknown)}, which app {name} uses; upgrade it to the controller's."
            )

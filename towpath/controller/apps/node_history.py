"""Where an app has run and where it has failed, so that a start that fails is tried elsewhere."""

from collections.abc import Sequence
from dataclasses import replace

from towpath.controller.apps.inventory import ClusterInventory
from towpath.controller.scheduler import planner
from towpath.controller.scheduler.inputs import Demand
from towpath.controller.scheduler.outputs import Outlook
from towpath.controller.state.cluster_state import ClusterState, FailedNode
from towpath.controller.state.records import AppRecord, ReplicaRecord

AVOID_FOR_S = 600.0
"""A node where a revision has failed is tried again after this long. It may have been mended."""
MAX_REMEMBERED_NODES = 16


def remember_nodes(
    state: ClusterState, app: AppRecord, active: Sequence[ReplicaRecord]
) -> AppRecord:
    """Store the nodes where the app runs. A large app is skipped, to spare the store its writes."""
    if len(active) > MAX_REMEMBERED_NODES:
        return app
    if new := sorted({each.node for each in active if each.ready}.difference(app.ran_on)):
        state.put(app := app.but(ran_on=[*app.ran_on, *new][-MAX_REMEMBERED_NODES:]))
    return app


def failed_nodes(state: ClusterState, app: str, revision: int) -> dict[str, FailedNode]:
    """The nodes to avoid. A revision on trial forgets none of them: if its starts were slow to
    fail, it would go round the nodes for ever, and be neither rolled back nor reported."""
    on_trial = revision != state.apps[app].stable
    return {
        node: failed
        for (number, node), failed in state.app_views[app].failed_nodes.items()
        if number == revision and (on_trial or state.now < failed.at + AVOID_FOR_S)
    }


def can_be_met(state: ClusterState, demand: Demand) -> bool:
    """Whether one replica of this demand would get room, at once or within a bounded time."""
    unmet = planner.plan(ClusterInventory(state), [replace(demand, count=1)])[demand.app].unmet
    return unmet is None or unmet.outlook <= Outlook.SOON


def excluding(demand: Demand, nodes: set[str]) -> Demand:
    return replace(demand, nodes=replace(demand.nodes, excluded=demand.nodes.excluded | nodes))


def with_failed_nodes_if_needed(state: ClusterState, demand: Demand) -> Demand:
    """Allow the nodes where the revision has failed after all, if no other node has room."""
    if not demand.nodes.excluded or can_be_met(state, demand):
        return demand
    return replace(demand, nodes=replace(demand.nodes, excluded=frozenset()))

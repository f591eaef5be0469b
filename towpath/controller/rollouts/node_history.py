"""Where an app has run and where it has failed, so that a start that fails is tried elsewhere."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from towpath.controller.scheduler.inputs import Demand
from towpath.controller.scheduler.inventory import can_be_met
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Effects, Memory
from towpath.controller.state.records import AppRecord

AVOID_FOR_S = 600.0
"""A node where a revision has failed is tried again after this long. It may have been mended."""
MAX_REMEMBERED_NODES = 16


class FailedNode(NamedTuple):
    """When and why a revision was given up on a node."""

    at: float
    event: int
    """The sequence number of the last event before that."""
    cause: str


FAILED_NODES = Memory[Mapping[tuple[int, str], FailedNode]](AppRecord, {})
"""By revision and node."""


def remember_nodes(state: ClusterState, app: AppRecord) -> Effects:
    """Store the nodes where the app runs. A large app is skipped, to spare the store its writes."""
    active = [replica for replica in state.replicas_of(app.name) if replica.active]
    new = sorted({each.node for each in active if each.ready}.difference(app.ran_on))
    if new and len(active) <= MAX_REMEMBERED_NODES:
        yield app.but(ran_on=[*app.ran_on, *new][-MAX_REMEMBERED_NODES:])


def failed_nodes(state: ClusterState, app: AppRecord, revision: int) -> dict[str, FailedNode]:
    """The nodes to avoid. A revision on trial forgets none of them: if its starts were slow to
    fail, it would go round the nodes for ever, and be neither rolled back nor reported."""
    return {
        node: failed
        for (number, node), failed in FAILED_NODES.of(state, app.name).items()
        if number == revision and (revision != app.stable or state.now < failed.at + AVOID_FOR_S)
    }


def with_failed_nodes_if_needed(state: ClusterState, demand: Demand) -> Demand:
    """If only nodes where this revision has failed have room, stop excluding them."""
    if not demand.nodes.excluded or can_be_met(state, demand):
        return demand
    return replace(demand, nodes=replace(demand.nodes, excluded=frozenset()))

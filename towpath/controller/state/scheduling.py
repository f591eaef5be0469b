"""The scheduler's input and latest output. None of it is stored: a new leader works it out anew."""

from collections import Counter
from dataclasses import dataclass, field

from towpath.controller.scheduler.inputs import Demand, NodeChoice, NodeRoom, Offer
from towpath.controller.scheduler.outputs import Decision, Unmet


@dataclass
class Scheduling:
    demands: dict[str, list[Demand]] = field(default_factory=dict)
    """By app, the replicas that it lacks."""
    offers: dict[str, Offer] = field(default_factory=dict)
    """By app, the replicas that may be evicted."""
    decisions: dict[str, Decision] = field(default_factory=dict)
    """By app, what the scheduler has decided and is yet to be carried out."""
    unmet: dict[str, Unmet] = field(default_factory=dict)
    """By app, why its present demands have not been met."""
    queued: set[str] = field(default_factory=set)
    """Apps with a replica whose reserved room others have yet to leave."""
    refused: set[str] = field(default_factory=set)
    """Apps that gave up their last demand because it could never be met."""
    evictions: Counter[str] = field(default_factory=Counter)
    """By app, how many of its replicas this leader has evicted. Only the metrics read it."""
    capacity_changed: bool = False
    """Since the last plan, something has happened that may help demands that could never fit."""
    rooms: dict[str, NodeRoom] = field(default_factory=dict)
    """A cache by node. An entry is dropped when the node or one of its replicas changes."""
    open_nodes: dict[NodeChoice, dict[str, list[str]]] = field(default_factory=dict)
    """A cache for one batch of the agenda, during which no node changes."""

    def withdraw_demands(self, app: str) -> None:
        self.demands.pop(app, None)
        self.unmet.pop(app, None)

    def forget(self, app: str) -> None:
        self.withdraw_demands(app)
        self.offers.pop(app, None)
        self.queued.discard(app)
        self.refused.discard(app)
        self.evictions.pop(app, None)

    def lacks_room(self, app: str) -> bool:
        return app in self.unmet or app in self.queued

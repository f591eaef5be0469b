"""What the scheduler is given: demands for replicas, and an inventory of the cluster."""

import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Literal, NamedTuple

from towpath.controller.nodes.load import IN_USE_S
from towpath.controller.scheduler.room import Footprint, Room
from towpath.spec.run import Protocol

Condition = Literal["trial", "retry", "loading", "starting", "ready", "failed", "asleep"]
"""A replica that does not pass its check yet is a `trial` if no request has asked for it, a `retry`
if its app's last start failed, and otherwise `loading`. It is then `starting` until it is proven,
and has served the requests that waited for it."""


class Urgency(IntEnum):
    """Why replicas are wanted. It decides whom they may evict, and who is served first."""

    NEEDED = 0
    """They bring an app up to its `min`, are the first for a request, or replace ones in use."""
    EXTRA = 1
    """They add to an app that already serves."""
    TRIAL = 2
    """They find out whether a revision starts. They evict only what is idle and ranks no higher."""
    RETRY = 3
    """Their app's last start failed. They evict only what has been idle for its `min_uptime`."""
    OPTIONAL = 4
    """Nothing waits for them, so they evict nothing."""


@dataclass(frozen=True)
class NodeChoice:
    """The nodes that an app's replicas may run on, and those that they should."""

    labels: frozenset[tuple[str, str]] = frozenset()
    only: frozenset[str] | None = None
    excluded: frozenset[str] = frozenset()
    preferred: frozenset[str] = field(default=frozenset(), compare=False)
    """These win among the nodes that spread the app equally well."""

    def allows(self, node: str, labels: Mapping[str, str]) -> bool:
        named = self.only is None or node in self.only
        return named and node not in self.excluded and self.labels <= labels.items()


class Location(NamedTuple):
    node: str
    zone: str


class Occupant(NamedTuple):
    """A replica that could give up its room."""

    id: str
    node: str
    gpus: Sequence[str]
    footprint: Footprint
    """What it takes, or will take once it has started, woken or fallen asleep."""
    condition: Condition
    asleep_gpu_memory: int | None = None
    """What it would keep if it slept. None if it cannot be put to sleep."""
    safe_until: float = 0
    """The end of its `min_uptime`."""
    outgoing: bool = False
    """Its own app is replacing it."""
    last_stable: bool = False
    """Without it, its app's canary would get every request."""


@dataclass(frozen=True)
class Offer:
    """The replicas of one app that the scheduler may evict.

    The fields that change with every request are left out of comparisons.
    """

    app: str
    priority: int
    floor: int
    """The app's `min`."""
    min_uptime_s: float
    occupants: tuple[Occupant, ...]
    busy: bool = field(default=False, compare=False)
    """Requests run or wait."""
    used_at: float = field(default=float("-inf"), compare=False)
    running: Mapping[str, int] = field(default_factory=dict, compare=False)
    """Requests by replica id."""

    @cached_property
    def failing(self) -> bool:
        return any(each.condition == "failed" for each in self.occupants)

    @cached_property
    def loads(self) -> list[Occupant]:
        return [each for each in self.occupants if each.condition in ("trial", "retry", "loading")]

    @cached_property
    def all_safe_until(self) -> float:
        """While the app is in use, none of its replicas can be evicted before this."""
        conditions = (each.condition for each in self.occupants)
        unprotected = not {"failed", "asleep", "retry"}.isdisjoint(conditions)
        return float("-inf") if unprotected else min(each.safe_until for each in self.occupants)

    @cached_property
    def smallness(self) -> tuple[float, int, int]:
        """The size of its largest replica, negated so that larger ones sort first."""
        footprints = (each.footprint for each in self.occupants)
        return min(
            (-f.devices * f.gpu_share, -f.devices * f.gpu_memory, -f.memory) for f in footprints
        )

    def in_use(self, now: float) -> bool:
        return self.busy or now < self.used_at + IN_USE_S


@dataclass(frozen=True)
class Demand:
    """Replicas of one revision that an app lacks."""

    app: str
    revision: int
    count: int
    footprint: Footprint
    protocols: tuple[Protocol, ...] = ("http",)
    nodes: NodeChoice = NodeChoice()
    priority: int = 0
    urgency: Urgency = Urgency.NEEDED
    since: float = 0
    """When the app began to wait. Among equals, the earliest is served first."""
    staying: tuple[Location, ...] = ()
    """Where the app's other replicas are."""
    sleepers: tuple[Occupant, ...] = ()
    """Its own sleeping replicas, which can be woken in place of a start."""
    awaits_sleeper: bool = False
    """One more is falling asleep, and waking that will be quicker than a start."""

    def excluding(self, nodes: Iterable[str]) -> "Demand":
        return replace(self, nodes=replace(self.nodes, excluded=self.nodes.excluded.union(nodes)))

    def fixed_port(self, protocol: Protocol) -> int | None:
        """An app's `port` is that of its HTTP server, or of its gRPC server if it has no other."""
        is_first = protocol == "http" or "http" not in self.protocols
        return self.footprint.ports[0] if is_first and self.footprint.ports else None


@dataclass(frozen=True)
class NodeRoom:
    """What is free on a node. Whoever plans with it works on a copy."""

    now: Room
    """Beside everything that runs there or has room reserved."""
    soon: Room
    """Once the replicas that are leaving have stopped or fallen asleep."""


class Inventory(typing.Protocol):
    """A read-only view of the cluster. Each part is worked out only when it is asked for."""

    @property
    def now(self) -> float: ...

    def open_nodes(self, choice: NodeChoice) -> Mapping[str, Sequence[str]]:
        """By zone, the allowed nodes that take new replicas."""

    def late_nodes(self, choice: NodeChoice) -> Sequence[str]:
        """Nodes that would be open, but have been silent for less than `node_timeout`."""

    def why_no_node(self, choice: NodeChoice) -> str: ...

    def zone(self, node: str) -> str: ...

    def replica_count(self, node: str) -> int: ...

    def apps_on(self, node: str) -> set[str]: ...

    def room(self, node: str) -> NodeRoom: ...

    def empty_room(self, node: str) -> Room:
        """What the node would have free with no replica on it."""

    def free_port(self, node: str, app: str, protocol: Protocol, taken: set[int]) -> int | None:
        """The lowest free port that is not among those `taken` earlier in the same plan."""

    def why_no_port(self, node: str, protocol: Protocol) -> tuple[str, bool]:
        """The explanation, and whether a port will come free by itself."""

    def why_never_port(self, node: str, app: str, port: int) -> str | None:
        """Why the app could not have this fixed port, even if the replica that has it left."""

    def why_not_port(self, node: str, app: str, port: int) -> str | None:
        """Why the app cannot have this fixed port at present."""

    def offers(self) -> Mapping[str, Offer]: ...

    def unheard_user(self, replica: str) -> str | None:
        """A node whose agent is silent, and whose proxy may be sending requests to the replica."""

"""What the scheduler returns."""

import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from towpath.spec.run import Protocol


class Outlook(IntEnum):
    """When room can be had."""

    NOW = 0
    SOON = 1
    """Within a bounded time, such as when a `min_uptime` ends."""
    WHEN_IDLE = 2
    """Only if another app runs out of requests, or a silent node reports again."""
    NEVER = 3
    """Not until somebody changes the cluster or its apps."""


class Eviction(NamedTuple):
    replica: str
    sleep: bool
    """The replica is put to sleep. Otherwise it is stopped."""


@dataclass(frozen=True)
class Placement:
    """Room for one replica, which may first have to be vacated."""

    revision: int
    node: str
    gpus: list[str]
    ports: dict[Protocol, int]
    wakes: str | None = None
    """The sleeping replica that gets the room. Without one, a new replica does."""
    evictions: tuple[Eviction, ...] = ()


@dataclass(frozen=True)
class Unmet:
    """Why an app did not get all that it demanded."""

    reason: str
    outlook: Outlook
    retry_at: float = field(default=math.inf, compare=False)
    """The first time at which waiting alone can change the answer."""
    outranked: bool = False
    """Only an app of a higher priority could make room."""


@dataclass
class Decision:
    placements: list[Placement] = field(default_factory=list)
    unmet: Unmet | None = None

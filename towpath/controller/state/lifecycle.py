"""The states of a replica's life, and the only changes between them."""

from collections.abc import Mapping
from enum import StrEnum, auto
from typing import Final


class Life(StrEnum):
    QUEUED = auto()
    """Its room is reserved, but others have yet to leave it. Its node does not know of it."""
    STARTING = auto()
    READY = auto()
    """It is published as a target."""
    MOVING = auto()
    """It is ready, and is being replaced on a node where its app has fewer replicas."""
    UNREADY = auto()
    """It has been ready, and now fails its check or restarts."""
    DRAINING = auto()
    """It is no longer a target, and waits until no proxy uses it, or for `drain_timeout`."""
    DISMISSED = auto()
    """It drains because it was evicted, scaled down or moved. It waits for its requests however
    long they take, and may be recalled meanwhile."""
    DRAINING_TO_SLEEP = auto()
    """It is dismissed, and will sleep instead of stopping."""
    FALLING_ASLEEP = auto()
    ASLEEP = auto()
    QUEUED_TO_WAKE = auto()
    """It is asleep, and has room reserved as a queued replica does."""
    WAKING = auto()
    STOPPING = auto()
    STOPPING_ASLEEP = auto()
    """It takes only a sleeper's room while it stops."""
    STOPPING_UNUSED = auto()
    """It has never been a target, so no proxy can know its port."""


READY = frozenset({Life.READY, Life.MOVING})
STARTED = frozenset({Life.STARTING, Life.WAKING, Life.UNREADY, *READY})
QUEUED = frozenset({Life.QUEUED, Life.QUEUED_TO_WAKE})
ACTIVE = STARTED | QUEUED
DRAINING = frozenset({Life.DRAINING, Life.DISMISSED, Life.DRAINING_TO_SLEEP})
RESTING = frozenset({Life.DRAINING_TO_SLEEP, Life.FALLING_ASLEEP, Life.ASLEEP})
ASLEEP = frozenset({Life.ASLEEP, Life.QUEUED_TO_WAKE, Life.STOPPING_ASLEEP})
STOPPING = frozenset({Life.STOPPING, Life.STOPPING_ASLEEP, Life.STOPPING_UNUSED})
UNUSED = frozenset({Life.QUEUED, Life.STARTING, Life.STOPPING_UNUSED})

TRANSITIONS: Final[Mapping[Life, set[Life]]] = {
    # A record is removed from QUEUED and from STOPPING, and from any state with its node.
    Life.QUEUED: {Life.STARTING},
    Life.STARTING: {Life.READY, Life.STOPPING_UNUSED},
    Life.READY: {Life.MOVING, Life.UNREADY, *DRAINING},
    Life.MOVING: {Life.READY, Life.UNREADY, *DRAINING},
    Life.UNREADY: {Life.READY, Life.DRAINING, Life.DISMISSED},
    Life.DRAINING: {Life.STOPPING},
    Life.DISMISSED: {Life.READY, Life.DRAINING, Life.STOPPING},
    Life.DRAINING_TO_SLEEP: {Life.FALLING_ASLEEP, Life.READY, Life.STOPPING, *DRAINING},
    Life.FALLING_ASLEEP: {Life.ASLEEP, Life.STOPPING},
    Life.ASLEEP: {Life.QUEUED_TO_WAKE, Life.STOPPING_ASLEEP},
    Life.QUEUED_TO_WAKE: {Life.WAKING, Life.ASLEEP, Life.STOPPING_ASLEEP},
    Life.WAKING: {Life.READY, Life.STOPPING},
}

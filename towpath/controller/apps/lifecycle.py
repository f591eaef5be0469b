"""The states of a replica's life, and the only changes between them.

A state is not stored as such. It is read from the record's `stage`, `ready`, `served`, `moving`,
`sleep` and `dismissed`, and `become` is the one place that writes those.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, Final

from towpath.controller.state.records import ReplicaRecord


class Life(Enum):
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
    """It drains because it was evicted or scaled down. It waits for its requests however long
    they take, and may be recalled meanwhile."""
    STOPPING = auto()
    DRAINING_TO_SLEEP = auto()
    """It is dismissed, and will sleep instead of stopping."""
    FALLING_ASLEEP = auto()
    ASLEEP = auto()
    QUEUED_TO_WAKE = auto()
    """It is asleep, and has room reserved as a queued replica does."""
    WAKING = auto()


_DRAINS = {Life.DRAINING, Life.DISMISSED, Life.DRAINING_TO_SLEEP}
TRANSITIONS: Final[Mapping[Life, set[Life]]] = {
    # A record is removed from QUEUED and STOPPING, and from any state with its node.
    Life.QUEUED: {Life.STARTING},
    Life.STARTING: {Life.READY, Life.STOPPING},
    Life.READY: {Life.MOVING, Life.UNREADY, *_DRAINS},
    Life.MOVING: {Life.READY, Life.UNREADY, *_DRAINS},
    Life.UNREADY: {Life.READY, Life.DRAINING, Life.DISMISSED},
    Life.DISMISSED: {Life.READY, Life.DRAINING, Life.STOPPING},
    Life.DRAINING: {Life.STOPPING},
    Life.STOPPING: set(),
    Life.DRAINING_TO_SLEEP: {
        Life.FALLING_ASLEEP,
        Life.READY,
        Life.DISMISSED,
        Life.DRAINING,
        Life.STOPPING,
    },
    Life.FALLING_ASLEEP: {Life.ASLEEP, Life.STOPPING},
    Life.ASLEEP: {Life.QUEUED_TO_WAKE, Life.STOPPING},
    Life.QUEUED_TO_WAKE: {Life.WAKING, Life.ASLEEP, Life.STOPPING},
    Life.WAKING: {Life.READY, Life.STOPPING},
}

_FIELDS: Final[Mapping[Life, dict[str, Any]]] = {
    Life.STARTING: {"stage": "wanted"},
    Life.READY: {"stage": "wanted", "ready": True, "served": True, "sleep": None},
    Life.MOVING: {"ready": True, "moving": True},
    Life.UNREADY: {},
    Life.DRAINING: {"stage": "draining", "sleep": None},
    Life.DISMISSED: {"stage": "draining", "sleep": None},
    # A sleeper keeps its `sleep` while it stops, as it still takes only a sleeper's room.
    Life.STOPPING: {"stage": "stopping"},
    Life.DRAINING_TO_SLEEP: {"stage": "draining", "sleep": "due"},
    Life.FALLING_ASLEEP: {"stage": "sleeping"},
    Life.ASLEEP: {"stage": "sleeping", "sleep": "asleep"},
    Life.QUEUED_TO_WAKE: {"stage": "queued"},
    Life.WAKING: {"stage": "wanted", "sleep": "waking"},
}


def life_of(replica: ReplicaRecord) -> Life:
    match replica.stage:
        case "wanted" if replica.ready:
            return Life.MOVING if replica.moving else Life.READY
        case "wanted" if replica.sleep:
            return Life.WAKING
        case "wanted":
            return Life.UNREADY if replica.served else Life.STARTING
        case "queued":
            return Life.QUEUED_TO_WAKE if replica.sleep else Life.QUEUED
        case "draining" if replica.sleep:
            return Life.DRAINING_TO_SLEEP
        case "draining":
            return Life.DISMISSED if replica.dismissed else Life.DRAINING
        case "sleeping":
            return Life.ASLEEP if replica.asleep else Life.FALLING_ASLEEP
        case "stopping":
            return Life.STOPPING


def become(replica: ReplicaRecord, life: Life, **other_fields: Any) -> ReplicaRecord:
    """The record in its next state. The caller stores it."""
    now = life_of(replica)
    assert life in TRANSITIONS[now], f"{now} cannot become {life}"
    cleared = {"ready": False, "moving": False, "dismissed": None}
    return replica.but(**(cleared | _FIELDS[life] | other_fields))

"""How far the proxy has come in applying the routes that this node has received.

The controller stops a replica once every proxy reports that it has applied the removal and has no
request left for that address. So after a removal, the node may report the new cursor only together
with a sample that was taken later. A change that only adds targets needs no such sample.
"""

from collections.abc import Mapping, Set
from enum import Enum, auto
from typing import Final

from towpath.wire.proxy import ProxyOptions


class SyncPhase(Enum):
    UNCONFIGURED = auto()
    """The proxy is stopped, or was adopted and has not been given routes by this agent."""
    NEEDS_SYNC = auto()
    """The proxy lacks a removal or new options, or the last sync failed."""
    NEEDS_SAMPLE = auto()
    """The proxy has every change, but the last sample is older than a removal."""
    CONFIRMED = auto()
    """The cursor and the last sample describe the same routes, and can be reported."""


class SyncEvent(Enum):
    OUTDATED = auto()
    SYNCED = auto()
    RELOADED = auto()
    SAMPLED = auto()


# Unlike the lifecycle tables, this one leaves the phase as it is for any pair that is not listed.
TRANSITIONS: Final[Mapping[tuple[SyncPhase, SyncEvent], SyncPhase]] = {
    (SyncPhase.UNCONFIGURED, SyncEvent.SYNCED): SyncPhase.NEEDS_SAMPLE,
    (SyncPhase.NEEDS_SYNC, SyncEvent.SYNCED): SyncPhase.NEEDS_SAMPLE,
    (SyncPhase.NEEDS_SAMPLE, SyncEvent.SAMPLED): SyncPhase.CONFIRMED,
    (SyncPhase.NEEDS_SAMPLE, SyncEvent.OUTDATED): SyncPhase.NEEDS_SYNC,
    (SyncPhase.CONFIRMED, SyncEvent.OUTDATED): SyncPhase.NEEDS_SYNC,
    (SyncPhase.CONFIRMED, SyncEvent.RELOADED): SyncPhase.NEEDS_SAMPLE,
}


class SyncState:
    """The driver starts with a new one whenever it stops the proxy."""

    def __init__(self) -> None:
        self.phase = SyncPhase.UNCONFIGURED
        self.options: ProxyOptions | None = None
        """What the last successful sync gave the proxy."""
        self.cursor: str | None = None
        """The cursor of the target groups in that sync."""
        self.pending: set[str] | None = None
        """Keys of the routes that have changed since. None means that any may have."""

    def advance(self, event: SyncEvent) -> None:
        self.phase = TRANSITIONS.get((self.phase, event), self.phase)

    def add_pending(self, keys: Set[str]) -> None:
        if self.pending is not None:
            self.pending |= keys

    def synced(self, options: ProxyOptions, cursor: str | None) -> None:
        self.options, self.pending = options, set()
        self.cursor = cursor if options.synced else None
        self.advance(SyncEvent.SYNCED)

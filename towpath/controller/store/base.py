"""What the controller needs of a store: text records by key, written by one leader at a time."""

from collections.abc import Mapping, Sequence
from typing import Protocol

StoredTexts = dict[str, str]
Writes = Mapping[str, str | None]
"""None deletes a key."""


class StoreError(Exception):
    """The store cannot be used as it is. The message names the cause and the remedy."""


class WriteRefused(StoreError):
    """Nothing was written, and this controller still leads: the disk is full, for instance."""


class LeadershipLost(StoreError):
    """Another controller may lead now. A write that raised this may or may not have happened."""


class Blobs(Protocol):
    """Byte strings of up to 256 KiB, kept beside the records. Only a leader uses them.

    Each method may raise `WriteRefused`, and may be repeated.
    """

    async def keys(self) -> list[str]: ...
    async def get(self, keys: Sequence[str]) -> dict[str, bytes]: ...
    async def put(self, blobs: Mapping[str, bytes]) -> None: ...
    async def drop(self, keys: Sequence[str]) -> None: ...


class Store(Protocol):
    @property
    def blobs(self) -> Blobs: ...

    @property
    def leader(self) -> str | None:
        """The URL of another controller that is known to lead."""

    @property
    def leading(self) -> bool:
        """Whether this controller's lease is valid right now, by the monotonic clock."""

    @property
    def trouble(self) -> str | None:
        """Why there is no leader, if that is known."""

    @property
    def shared(self) -> str | None:
        """What that leader has passed to `share`: empty until it has, and None if it is of a
        release that shares nothing."""

    async def share(self, text: str) -> None:
        """Tell the followers something, for as long as this controller leads."""

    async def lead(self) -> StoredTexts:
        """Wait until this controller leads, through any outage, and return every record.

        Raises `StoreError` for what waiting cannot mend: damage, a newer format, a wrong login.
        """

    async def deposed(self) -> None:
        """Wait until this controller no longer leads."""

    async def commit(self, writes: Writes) -> None:
        """Write all or nothing, of any size, durably. One call at a time."""

    async def close(self) -> None:
        """Give up the lead, so that another can take it at once."""

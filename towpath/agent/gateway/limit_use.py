"""What this node's keys have used of their limits, kept up to date without reading every file."""

from towpath.gateway.counting.limit_files import LimitFiles, file_name
from towpath.gateway.counting.limits import is_limited
from towpath.wire.gateway import UNDER_WAY, KeyRing, LimitUse

READ_ALL_EVERY_S = 600
"""This drops yesterday's counts, and finds any change whose mark could not be made."""


class LimitWatch:
    def __init__(self, files: LimitFiles) -> None:
        self.by_key: dict[str, LimitUse] = {}
        """It is replaced when it changes, and never altered."""
        self._files = files
        self._ring: KeyRing | None = None
        self._limited: dict[str, str] = {}
        """The key of each file."""
        self._passing: set[str] = set()
        """The files whose counts change by the mere passing of time."""
        self._read_all_at = 0

    def take_keys(self, ring: KeyRing, now: int) -> None:
        if ring != self._ring:
            grants = {file_name(grant.name): grant for grant in ring.grants.values()}
            self._files.keep_only(grants, now)
            # A request that outlasts its key or its limit adds to the file, so that is still read.
            former = {n: self._limited[n] for n in self._limited.keys() & self._files.names()}
            self._limited = former | {name: g.name for name, g in grants.items() if is_limited(g)}
            self._ring, self._read_all_at = ring, 0

    def refresh(self, now: int) -> None:
        due, found = self._passing.union(self._files.take_changed()), self.by_key
        if abs(now - self._read_all_at) >= READ_ALL_EVERY_S:
            due, found, self._read_all_at = set(self._files.names()), {}, now
        if due:
            found = dict(found)
        self._passing = set()
        for name in due & self._limited.keys():
            found.pop(self._limited[name], None)
            if use := self._files.read(name, now):
                found[self._limited[name]] = use
                if use.requests or any(getattr(use, member) for member in UNDER_WAY):
                    self._passing.add(name)
        self.by_key = found

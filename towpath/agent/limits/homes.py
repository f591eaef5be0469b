"""Which proxy is the home of a limited app.

The controller publishes the home, its successors and a term. Each rise of the term names the
next successor, and the highest term that anyone knows wins. So agents agree on a new home
without a controller, and a home that returns does not take the traffic back.
"""

from collections.abc import Mapping, Set

from towpath.wire.targets import Peer, TargetGroup

REST_S = 10.0
"""Two homes that cannot reach each other would otherwise depose one another without pause."""


class Homes:
    def __init__(self, terms: Mapping[str, int]) -> None:
        self.terms = dict(terms)
        """By app, where it is past the published term. These are gossiped and reported."""
        self._moved_at: dict[str, float] = {}

    def home(self, group: TargetGroup, silent: Set[str]) -> Peer | None:
        """Where this node sends the app's requests: the first in line that answers."""
        if not group.homes:
            return None
        return _holder(group, self._answering_term(group, silent))

    def learn(self, group: TargetGroup, term: int) -> bool:
        """Take a term from a peer; true if it is news."""
        if not group.homes or term <= self._term(group):
            return False
        self.terms[group.app_name] = term
        return True

    def depose(self, group: TargetGroup, silent: Set[str], now: float) -> bool:
        """Move a silent home for good; true if it moved.

        Only for a node that hears half of the cluster. One that is cut off steps around the
        home for itself alone, and falls back in line when it is heard again.
        """
        if now < self._moved_at.get(group.app_name, -REST_S) + REST_S:
            return False
        moved = self.learn(group, self._answering_term(group, silent))
        if moved:
            self._moved_at[group.app_name] = now
        return moved

    def published(self, app: str, group: TargetGroup | None) -> None:
        """Forget what the controller has caught up with, or what no longer has a home."""
        if group is None or not group.homes:
            self.terms.pop(app, None)
            self._moved_at.pop(app, None)
        elif self.terms.get(app, 0) <= (group.home_term or 0):
            self.terms.pop(app, None)

    def _term(self, group: TargetGroup) -> int:
        return max(group.home_term or 0, self.terms.get(group.app_name, 0))

    def _answering_term(self, group: TargetGroup, silent: Set[str]) -> int:
        term = self._term(group)
        line = range(term, term + len(group.homes or ()))
        return next((later for later in line if _holder(group, later).node not in silent), term)


def _holder(group: TargetGroup, term: int) -> Peer:
    assert group.homes
    return group.homes[(term - (group.home_term or 0)) % len(group.homes)]

"""Which proxy is the home of a limited app.

The controller publishes the home, its successors and `home_term`, a count of the home's moves.
Each further move names the next successor, and the highest count that anyone knows wins. So agents
agree on a new home without a controller, and a home that returns does not take the traffic back.
"""

from collections.abc import Mapping, Set

from towpath.wire.targets import Peer, TargetGroup

MOVE_COOLDOWN_S = 10.0
"""The least time between two moves. Proxies that cannot reach each other would otherwise pass the
home back and forth."""


class Homes:
    def __init__(self, terms: Mapping[str, int]) -> None:
        self.terms = dict(terms)
        """By app, `home_term` where it is above the published one. It is gossiped and reported."""
        self._moved_at: dict[str, float] = {}

    def home(self, group: TargetGroup, silent: Set[str]) -> Peer | None:
        """Where this node sends the app's requests: the home, or its first successor to answer."""
        if not group.homes:
            return None
        return _home_in_term(group, self._answering_term(group, silent))

    def learn(self, group: TargetGroup, term: int) -> bool:
        """Take in a `home_term`, and return whether it is higher than the one known."""
        if not group.homes or term <= self._term(group):
            return False
        self.terms[group.app_name] = term
        return True

    def move_if_silent(self, group: TargetGroup, silent: Set[str], now: float) -> bool:
        """Move a silent home to its successor, for the whole cluster. Returns whether it moved.

        Only a node that reaches half of the cluster may call this. A node that is cut off skips
        the silent home in `home` without counting a move, and uses it again once it answers.
        """
        if now < self._moved_at.get(group.app_name, -MOVE_COOLDOWN_S) + MOVE_COOLDOWN_S:
            return False
        moved = self.learn(group, self._answering_term(group, silent))
        if moved:
            self._moved_at[group.app_name] = now
        return moved

    def published(self, app: str, group: TargetGroup | None) -> None:
        """Forget a local move once the controller publishes it, or the app has no home any more."""
        if group is None or not group.homes:
            self.terms.pop(app, None)
            self._moved_at.pop(app, None)
        elif self.terms.get(app, 0) <= (group.home_term or 0):
            self.terms.pop(app, None)

    def _term(self, group: TargetGroup) -> int:
        return max(group.home_term or 0, self.terms.get(group.app_name, 0))

    def _answering_term(self, group: TargetGroup, silent: Set[str]) -> int:
        term = self._term(group)
        candidates = range(term, term + len(group.homes or ()))
        return next(
            (later for later in candidates if _home_in_term(group, later).node not in silent), term
        )


def _home_in_term(group: TargetGroup, term: int) -> Peer:
    assert group.homes
    return group.homes[(term - (group.home_term or 0)) % len(group.homes)]

"""Decides which usage rows a report must carry. Rows are totals, so sending one twice is safe."""

from collections.abc import Mapping

from towpath.wire.gateway import UsageCounter, UsageRow


class Delivery:
    def __init__(self) -> None:
        self._term: tuple[str, int] | None = None
        self._delivered: dict[str, dict[tuple[str, str], UsageRow]] = {}
        """By counter, the rows that the controller has in its current term."""

    def undelivered(self, counter_id: str, counter: UsageCounter, *, ended: bool) -> UsageCounter:
        """The rows that the controller lacks. The last report of a counter has all its rows."""
        known = {} if ended else self._delivered.get(counter_id, {})
        rows = [row for row in counter.rows if known.get((row.key, row.model)) != row]
        return counter.model_copy(update={"rows": rows, "ended": ended})

    def delivered(self, counters: Mapping[str, UsageCounter], cluster: str, term: int) -> None:
        """Remember the rows of a report that the controller has acknowledged."""
        # After a change of leader all rows are sent again: the old one may not have stored them.
        known = self._delivered if self._term == (cluster, term) else {}
        self._term = cluster, term
        self._delivered = {
            name: known.get(name, {}) | {(row.key, row.model): row for row in counter.rows}
            for name, counter in counters.items()
        }

    def failed(self) -> None:
        self._delivered = {}

"""Decides which usage rows a report must carry. Rows are totals, so sending one twice is safe."""

from collections.abc import Mapping

from towpath.wire.gateway import UsageCounter, UsageRow


class Delivery:
    def __init__(self) -> None:
        self._term: tuple[str, int] | None = None
        self._delivered: dict[str, dict[tuple[str, str], UsageRow]] = {}
        """By counter, the rows that the controller has in its current term."""

    def news(self, counter_id: str, counter: UsageCounter, *, ended: bool) -> UsageCounter:
        known = {} if ended else self._delivered.get(counter_id, {})
        rows = [row for row in counter.rows if known.get((row.key, row.model)) != row]
        return UsageCounter(rows=rows, first_token=counter.first_token, ended=ended)

    def delivered(self, counters: Mapping[str, UsageCounter], cluster: str, term: int) -> None:
        """A new leader may have lost rows that its predecessor had not yet stored."""
        known = self._delivered if self._term == (cluster, term) else {}
        self._term = cluster, term
        self._delivered = {
            name: known.get(name, {}) | {(row.key, row.model): row for row in counter.rows}
            for name, counter in counters.items()
        }

    def failed(self) -> None:
        self._delivered = {}

"""Decides which usage rows a report must carry. Rows are totals, so sending one twice is safe."""

from collections.abc import Mapping

from towpath.wire.gateway import UsageCounter, UsageRow

MOST_ROWS = 5000
"""In one report, so that it stays well within the size that the controller accepts."""


class Delivery:
    def __init__(self) -> None:
        self._term: tuple[str, int] | None = None
        self._delivered: dict[str, dict[tuple[str, str], UsageRow]] = {}
        """By counter, the rows that the controller has in its current term."""

    def undelivered(self, counters: Mapping[str, UsageCounter]) -> dict[str, UsageCounter]:
        """Every counter, with the rows that the controller lacks, as far as they fit.

        A counter is told as ended only together with its last rows.
        """
        parts, room = {}, MOST_ROWS
        for name, counter in counters.items():
            lacking = self.lacking(name, counter)
            part = {"rows": lacking[:room], "ended": counter.ended and len(lacking) <= room}
            parts[name] = counter.model_copy(update=part) if room else UsageCounter()
            room -= len(parts[name].rows)
        return parts

    def lacking(self, name: str, counter: UsageCounter) -> list[UsageRow]:
        known = self._delivered.get(name, {})
        return [row for row in counter.rows if known.get((row.key, row.model)) != row]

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

"""Clients that were refused a reservation and keep asking for one.

They are in no proxy's queue, but the autoscaler must count them as waiting requests.
"""

from collections import Counter

GONE_AFTER_S = 1.5
"""A client that still waits asks several times a second."""
MAX_CLIENTS = 100_000


class WaitingClients:
    def __init__(self) -> None:
        self._heard: dict[str, tuple[str, float]] = {}
        """By client id, the app that it asks for and the time of its last refusal."""

    def __len__(self) -> int:
        return len(self._heard)

    def refused(self, client: str, app: str, now: float) -> None:
        if client in self._heard or len(self) < MAX_CLIENTS:
            self._heard[client] = app, now

    def served(self, client: str) -> None:
        self._heard.pop(client, None)

    def expire(self, now: float) -> None:
        self._heard = {c: h for c, h in self._heard.items() if now < h[1] + GONE_AFTER_S}

    def by_app(self) -> Counter[str]:
        return Counter(app for app, _ in self._heard.values())

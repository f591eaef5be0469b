"""Clients that were refused a slot and keep asking. No proxy queues them, but they do wait."""

from collections import Counter

GONE_AFTER_S = 1.5
"""A client that still waits asks several times a second."""
MAX_CLIENTS = 100_000


class WaitingClients:
    def __init__(self) -> None:
        self._heard: dict[str, tuple[str, float]] = {}
        """Each one's app and last refusal."""

    def __len__(self) -> int:
        return len(self._heard)

    def refused(self, chooser: str, app: str, now: float) -> None:
        if chooser in self._heard or len(self) < MAX_CLIENTS:
            self._heard[chooser] = app, now

    def served(self, chooser: str) -> None:
        self._heard.pop(chooser, None)

    def expire(self, now: float) -> None:
        self._heard = {c: h for c, h in self._heard.items() if now < h[1] + GONE_AFTER_S}

    def by_app(self) -> Counter[str]:
        return Counter(app for app, _ in self._heard.values())

"""Lets the keys that wait for one app take turns.

HAProxy serves a queue in order of arrival plus an offset. A request's offset is the time in which
the app would serve as many requests of each waiting key as its own key has under way. The tenth
request of a batch then stands beside another key's tenth, and behind that key's first.
"""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from towpath.gateway.files import App
from towpath.wire.endpoint import QUEUE_HEADER
from towpath.wire.gateway import KeyGrant

MAX_OFFSET_S = 240
"""HAProxy misorders requests whose offsets and waits add up to over 524 s."""
_SMOOTHING = 0.2
_HEADER = QUEUE_HEADER.encode() + b": %d %d %d\r\n"


@dataclass
class _Queue:
    under_way: Counter[str] = field(default_factory=Counter)
    interval_s: float = 1
    """The time between two ends of requests, while there are any."""
    last_end: float = 0


class Turns:
    def __init__(self) -> None:
        self._queues: defaultdict[str, _Queue] = defaultdict(_Queue)

    def enter(self, app: App, grant: KeyGrant, patience_s: float | None) -> bytes:
        """The header that tells the proxy how the request waits. `leave` must follow."""
        offset_s = 0.0
        if app.limited:
            queue = self._queues[app.name]
            if not queue.under_way:
                queue.last_end = time.monotonic()
            round_s = queue.interval_s * max(len(queue.under_way), 2)
            offset_s = min(queue.under_way[grant.name] * round_s, MAX_OFFSET_S)
            queue.under_way[grant.name] += 1
        elif patience_s is None:
            return b""
        patience_ms = -1 if patience_s is None else patience_s * 1000
        return _HEADER % (-grant.priority, offset_s * 1000, patience_ms)

    def leave(self, app: App, grant: KeyGrant, *, served: bool) -> None:
        if not app.limited:
            return
        queue, now = self._queues[app.name], time.monotonic()
        queue.under_way[grant.name] -= 1
        if not queue.under_way[grant.name]:
            del queue.under_way[grant.name]
        if served:
            queue.interval_s += _SMOOTHING * (now - queue.last_end - queue.interval_s)
            queue.last_end = now

"""One try at handing a request to one server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from towpath.wire.proxy import Way


@dataclass(eq=False)
class Attempt:
    group: str
    address: str
    target: str | None
    """None when the server is the app's home proxy."""
    silence_s: float
    way: Way | None = None
    was_cut: bool = False
    is_websocket: bool = False
    _deadline: asyncio.Timeout | None = field(default=None, init=False)

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """Raise `TimeoutError` when no byte has moved either way for `silence_s`, or on `cut`."""
        try:
            async with asyncio.timeout(self.silence_s) as self._deadline:
                yield
        finally:
            self._deadline = None

    def progressed(self) -> None:
        if not self.was_cut:
            self._end_in(self.silence_s)

    def cut(self) -> None:
        self.was_cut = True
        self._end_in(0)

    def _end_in(self, seconds: float) -> None:
        if self._deadline and not self._deadline.expired():
            self._deadline.reschedule(asyncio.get_running_loop().time() + seconds)

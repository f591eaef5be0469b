"""Lets one replica at a time start, wake, sleep or stop on a device.

Model servers size their caches by measuring the device while they start, and fail if a neighbour
takes or frees memory meanwhile.
"""

import asyncio
from collections.abc import Collection


class Turns:
    def __init__(self) -> None:
        self._holders: dict[str, str] = {}
        """By device, the replica whose turn it is."""
        self._ended = asyncio.Event()

    def try_take(self, replica: str, devices: Collection[str]) -> tuple[str, str] | None:
        """Take the turn on every device, or return a busy device and the replica that has it."""
        for device in devices:
            if (holder := self._holders.get(device, replica)) != replica:
                return device, holder
        self._holders |= dict.fromkeys(devices, replica)
        return None

    def end(self, replica: str) -> None:
        if replica in self._holders.values():
            self._holders = {d: holder for d, holder in self._holders.items() if holder != replica}
            # This wakes those that wait now, in the order in which they came.
            self._ended.set()
            self._ended.clear()

    async def next_end(self) -> None:
        await self._ended.wait()

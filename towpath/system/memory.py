"""Gives freed memory back to the system."""

import asyncio
import ctypes

TRIM_EVERY_S = 60


async def keep_trimming() -> None:
    """By itself glibc returns only the top of its heap. Large buffers, such as those of TLS
    connections, leave holes below it, and a daemon's resident size would creep up for hours."""
    while trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Other C libraries lack it.
        await asyncio.sleep(TRIM_EVERY_S)
        trim(0)

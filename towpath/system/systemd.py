"""Readiness and the watchdog, as sd_notify(3) describes them. Without systemd, nothing happens."""

import asyncio
import os
import socket
from contextlib import suppress

VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
"""systemd sets these for the daemon alone, so its children must not inherit them."""


def notify(state: str) -> None:
    if path := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
            address = f"\0{path[1:]}" if path.startswith("@") else path
            sender.sendto(state.encode(), socket.MSG_DONTWAIT, address)


async def feed_watchdog() -> None:
    """Runs on the daemon's event loop, so systemd restarts a daemon whose loop is stuck."""
    interval_s = int(os.environ.get("WATCHDOG_USEC", "0")) / 3e6
    while interval_s:
        notify("WATCHDOG=1")
        await asyncio.sleep(interval_s)

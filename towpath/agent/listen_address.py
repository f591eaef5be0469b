"""Where an agent listens: its address and its two ports."""

import asyncio
import errno
import ipaddress
import socket
from contextlib import suppress

from yarl import URL

from towpath.agent.link.state_file import Identity
from towpath.agent.wakeup import Trouble
from towpath.config.settings import AgentSettings
from towpath.config.units import join_address
from towpath.system import network
from towpath.system.errors import DaemonError
from towpath.system.network import own_end, try_bind

RETRY_S = 1.0


async def find_address(settings: AgentSettings, before: Identity | None) -> str:
    """Keeps trying, because at boot the agent may start before the network or DNS is up."""
    if settings.address is not None:
        if ipaddress.ip_address(settings.address).is_unspecified:
            raise DaemonError(
                f"Other nodes cannot reach this one at {settings.address}; give --address one of "
                f"its own IPs, and use --bind {settings.address} to serve on all of them."
            )
        return settings.address
    trouble = Trouble("no address yet", "found an address")
    while True:
        for url in map(URL, settings.controller):
            with suppress(OSError):
                return await asyncio.to_thread(own_end, url.raw_host or "", url.port or 0)
        if before is not None:
            return before.address
        trouble.note(
            f"No route to the controller at {', '.join(settings.controller)}, so the agent keeps "
            "trying; check --controller, or give --address."
        )
        await asyncio.sleep(RETRY_S)


def listen(address: str, wanted: int, earlier: int | None) -> socket.socket:
    """For port 0, reuse the last run's port if it is free, because peers have saved that one."""
    if not wanted and earlier:
        with suppress(OSError):
            return network.listen(address, earlier)
    try:
        return network.listen(address, wanted)
    except OSError as error:
        if error.errno == errno.EADDRNOTAVAIL:
            raise DaemonError(
                f"{address} is not an address of this machine; correct --address."
            ) from error
        cause = "is in use" if error.errno == errno.EADDRINUSE else "is not open to this user"
        raise DaemonError(
            f"{join_address(address, wanted)} {cause}; free it, or choose another port with "
            "--agent-port."
        ) from error


def is_free(address: str, port: int) -> bool:
    try:
        try_bind(address, port)
    except OSError:
        return False
    return True

"""Questions about addresses and ports."""

import asyncio
import socket

from towpath.system.descriptors import lacks_descriptors, waits_for_descriptors


def _family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def listen(ip: str, port: int) -> socket.socket:
    try:
        return socket.create_server((ip, port), family=_family(ip))
    except OSError as error:
        error.strerror = str(error.strerror).partition(" (while")[0]  # Callers name the address.
        raise


def try_bind(ip: str, port: int) -> int:
    """Raise `OSError` unless a server could listen there. Returns the port, a free one for 0."""
    with socket.socket(_family(ip)) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((ip, port))
        return int(probe.getsockname()[1])


@waits_for_descriptors
async def accepts(ip: str, port: int, timeout_s: float) -> bool:
    """Whether something accepts a TCP connection there."""
    try:
        async with asyncio.timeout(timeout_s):
            _, writer = await asyncio.open_connection(ip, port)
    except OSError as error:
        if lacks_descriptors(error):
            raise
        return False
    writer.close()
    return True


def own_end(remote: str, port: int) -> str:
    """The local IP that a connection to this name or IP would come from. Nothing is sent."""
    found = socket.getaddrinfo(remote, port, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])

"""Questions about this machine's addresses and ports."""

import socket


def _family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def try_bind(ip: str, port: int) -> int:
    """Raise `OSError` unless a server could listen there. Returns the port, a free one for 0."""
    with socket.socket(_family(ip)) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((ip, port))
        return int(probe.getsockname()[1])


def own_end(remote: str, port: int) -> str:
    """The local IP that a connection to this name or IP would come from. Nothing is sent."""
    found = socket.getaddrinfo(remote, port, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])

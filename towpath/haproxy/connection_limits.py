"""How HAProxy's connections are shared out, so that clients cannot take them all.

The controller's checks and other nodes' requests arrive at the peer port, which has no limit of
its own: it gets whatever the public ports leave. So do the hops that HAProxy makes to itself.
"""

from typing import NamedTuple

MAX_AUTOMATIC_FILES = 262_144
"""Some systems allow a billion open files, and HAProxy would set memory aside for each."""
USABLE_SHARE = 0.9
"""The part of the file limit that is for connections. Listeners, logs and checks take the rest."""
PUBLIC_SHARE = 0.9
"""The part of all connections that the public ports get when --max-connections is not given."""
PEER_CONNECTIONS = 1000
LEAST_PEER_CONNECTIONS = 100


class ConnectionLimits(NamedTuple):
    per_public_port: int
    total: int
    fits: bool
    """False if --max-connections is beyond the file limit. HAProxy must then refuse to start."""


def connection_limits(wanted: int | None, public_ports: int, file_limit: int) -> ConnectionLimits:
    """`wanted` is --max-connections. Each connection needs a second file, for its server."""
    if wanted is None:
        total = int(USABLE_SHARE * min(file_limit, MAX_AUTOMATIC_FILES) / 2)
        return ConnectionLimits(int(PUBLIC_SHARE * total / public_ports), total, fits=True)
    # A limited app's request takes a second connection, at its home's peer port.
    ample = wanted * (public_ports + 1) + PEER_CONNECTIONS
    possible = int(USABLE_SHARE * file_limit / 2)
    total = max(min(ample, possible), wanted + LEAST_PEER_CONNECTIONS)
    return ConnectionLimits(wanted, total, fits=2 * wanted < file_limit)

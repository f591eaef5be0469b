"""Checks that a replica's ports are free before it starts."""

import errno

from towpath.agent.processes.errors import CannotStart
from towpath.system.network import try_bind
from towpath.wire.assignment import ReplicaOrder


def taken_port(address: str, order: ReplicaOrder) -> int | None:
    """Return one of the replica's ports that is in use, so that the controller can replace it."""
    for port in order.ports.values():
        try:
            try_bind(address, port)
        except OSError as error:
            if port == order.run.port:
                raise CannotStart(
                    f"cannot use port {port} ({error.strerror})",
                    f"Cannot listen on {address} port {port} ({error.strerror}); "
                    "make that port available on this node, or change the app's port.",
                ) from error
            if error.errno == errno.EADDRINUSE:
                return port
            raise CannotStart(
                f"cannot use port {port} ({error.strerror})",
                f"Cannot listen on {address} port {port} ({error.strerror}); "
                "check the agent's --address and the controller's port ranges.",
            ) from error
    return None

"""Keeps a crowd of new TLS connections from making each other time out.

A handshake takes up to 3 ms of CPU, and after a controller's restart thousands arrive together.
Begun all at once, each would take as long as all of them, pass its deadline, and come again.
"""

import asyncio
import socket

PER_TURN = 16
_ESTABLISHED = b"\x01"  # The first byte of Linux's `tcp_info` is the connection's state.


class Handshakes:
    """Lets a few begin in each turn of the event loop.

    The newest go first, because the oldest are the closest to their clients' timeouts. Nothing is
    held during a handshake, so a client that stalls in one delays no other.
    """

    def __init__(self) -> None:
        self._waiting: list[asyncio.Event] = []

    async def admit(self, sock: socket.socket) -> None:
        """Wait for this connection's turn. Raises `ConnectionError` if it has closed by then."""
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._admit_some)
        self._waiting.append(admitted := asyncio.Event())
        await admitted.wait()
        if sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) != _ESTABLISHED:
            raise ConnectionError("The client has left.")

    def _admit_some(self) -> None:
        for admitted in self._waiting[-PER_TURN:]:
            admitted.set()
        del self._waiting[-PER_TURN:]
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._admit_some)

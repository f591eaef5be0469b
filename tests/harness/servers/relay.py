"""A TCP relay that can swallow traffic, as a broken middlebox does."""

import math
import select
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from tests.harness.traffic.load import Background


class Relay(Background):
    """Listens on a free port of `ip`, and passes connections on to the server at `url`."""

    def __init__(self, url: str, ip="127.0.0.1"):
        super().__init__(self._accept)
        parts = urlsplit(url)
        self._upstream = parts.hostname, parts.port
        self._listener = socket.create_server((ip, 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"{parts.scheme}://{ip}:{self.port}"
        self.swallowed = 0
        """Bytes so far."""
        self.loses_reply_to: bytes | None = None
        """The next request that starts so is delivered, and its reply ends the connection."""
        self.passes = math.inf
        """How many more bytes it passes on before it begins to swallow."""
        self._swallowing = False
        self._outages = 0

    def swallow(self) -> None:
        """Open connections go silent for good, and are never closed. So do new ones, for now."""
        self._swallowing = True
        self._outages += 1

    def restore(self) -> None:
        """Connections made from now on work."""
        self._swallowing = False

    def _accept(self) -> None:
        with self._listener:
            while self._rest(0):
                if select.select([self._listener], [], [], 0.1)[0]:
                    client, _ = self._listener.accept()
                    era = None if self._swallowing else self._outages
                    threading.Thread(target=self._carry, args=(client, era), daemon=True).start()

    def _carry(self, client: socket.socket, era: int | None) -> None:
        with client, suppress(OSError), socket.create_connection(self._upstream) as server:
            other = {client: server, server: client}
            for side in other:
                side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while other and self._rest(0):
                for side in select.select(list(other), [], [], 0.1)[0]:
                    data = side.recv(2**16)
                    if era != self._outages:
                        self.swallowed += len(data)
                        if not data:
                            del other[side]
                    elif self.loses_reply_to and data.startswith(self.loses_reply_to):
                        self.loses_reply_to = None
                        server.sendall(data)
                        server.recv(1)
                        return
                    elif data:
                        other[side].sendall(data)
                        self.passes -= len(data)
                        if self.passes <= 0:
                            self.swallow()
                    else:
                        other.pop(side).shutdown(socket.SHUT_WR)

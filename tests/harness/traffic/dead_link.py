"""A link to a server that goes dead in the middle of an upload."""

import socket
import threading
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit


@contextmanager
def dead_after(size, url):
    """Yields a URL that relays `size` bytes to `url`, and an event that is set once it has."""
    target, dead, left = urlsplit(url), threading.Event(), size

    def pass_replies(server, client):
        with suppress(OSError):
            while data := server.recv(2**16):
                client.sendall(data)

    class Relay(BaseRequestHandler):
        def handle(self):
            nonlocal left
            server = socket.create_connection((target.hostname, target.port))
            threading.Thread(target=pass_replies, args=(server, self.request), daemon=True).start()
            with server, suppress(OSError):
                while data := self.request.recv(2**16):
                    server.sendall(data[:left])
                    if not (left := max(0, left - len(data))):
                        dead.set()
                server.shutdown(socket.SHUT_RDWR)

    with ThreadingTCPServer((target.hostname, 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield f"http://{target.hostname}:{relay.server_address[1]}", dead
        finally:
            relay.shutdown()

"""A replica that tells how long after it began to listen its first request came."""

import os
import socket
import time

with socket.create_server((os.environ["HOST"], int(os.environ["PORT"]))) as server:
    listening_at, waited = time.monotonic(), b""
    while True:
        connection, _ = server.accept()
        with connection:
            if connection.recv(65536):
                waited = waited or b"%.6f" % (time.monotonic() - listening_at)
                head = b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: %d\r\n\r\n"
                connection.sendall(head % len(waited) + waited)

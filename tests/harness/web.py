"""An HTTP client that sends each request exactly once."""

import http.client
import json as jsonlib
import socket
import ssl
from dataclasses import dataclass, field
from email.message import Message
from typing import Any
from urllib.parse import urlsplit

from tests.harness.waiting import PATIENCE_S

UNVERIFIED = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
UNVERIFIED.check_hostname, UNVERIFIED.verify_mode = False, ssl.CERT_NONE


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Message = field(repr=False)
    body: bytes

    @property
    def text(self) -> str:
        return self.body.decode()

    @property
    def json(self) -> Any:
        return jsonlib.loads(self.body)


class Connection:
    """Kept alive until the server says otherwise. Every failure is an `OSError`."""

    def __init__(self, url, *, timeout_s=PATIENCE_S, tls: ssl.SSLContext | None = None):
        parts = urlsplit(url)
        if parts.scheme == "https":
            self.raw = http.client.HTTPSConnection(parts.netloc, timeout=timeout_s, context=tls)
        else:
            self.raw = http.client.HTTPConnection(parts.netloc, timeout=timeout_s)

    def request(self, method, path, *, json=None, body=None, headers=None) -> Reply:
        """A `body` that is an iterator is sent in chunks."""
        headers = dict(headers or {})
        if json is not None:
            body = jsonlib.dumps(json).encode()
            headers.setdefault("Content-Type", "application/json")
        try:
            self.raw.request(method, path, body, headers)
            response = self.raw.getresponse()
            return Reply(response.status, response.headers, response.read())
        except http.client.HTTPException as error:
            self.close()
            raise ConnectionError(repr(error)) from error
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        self.raw.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def request(method, url, *, timeout_s=PATIENCE_S, tls=None, **options) -> Reply:
    """One request on a fresh connection; `options` are those of `Connection.request`."""
    parts = urlsplit(url)
    path = url.removeprefix(f"{parts.scheme}://{parts.netloc}") or "/"
    with Connection(url, timeout_s=timeout_s, tls=tls) as connection:
        return connection.request(method, path, **options)


def accepts(ip: str, port: int) -> bool:
    try:
        socket.create_connection((ip, port), timeout=5).close()
    except OSError:
        return False
    return True

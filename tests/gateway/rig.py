"""A real gateway worker, with the test in the role of the proxy on both of its sides."""

import http.client
import json
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from email.message import Message

from tests.harness.waiting import PATIENCE_S, wait_for
from tests.harness.web import Reply
from towpath.gateway import files
from towpath.system.files import write_private
from towpath.wire.gateway import KeyGrant, KeyRing, key_hash

CHAT = "/v1/chat/completions"
USAGE = {"usage": {"prompt_tokens": 7, "completion_tokens": 3}}


def model(served_as, **fields) -> files.Model:
    name = files.ServedName(name=served_as, headers=f"x-towpath-group: {served_as}\r\n")
    return files.Model(served_as=[name], **fields)


def key_ring(**limits_by_name) -> KeyRing:
    """The secret of the key `a` is `secret-a`."""
    grants = {
        key_hash(f"secret-{name}".encode()): KeyGrant(name=name, **limits)
        for name, limits in limits_by_name.items()
    }
    return KeyRing(required=True, grants=grants)


class Peer:
    """One end of a connection to or from the gateway."""

    def __init__(self, connected: socket.socket):
        connected.settimeout(PATIENCE_S)
        self.socket, self.file = connected, connected.makefile("rb")
        self.send = connected.sendall

    def close(self):
        self.file.close()
        self.socket.close()


class Client(Peer):
    def send_head(self, method="POST", path=CHAT, headers=None):
        lines = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
        self.send(f"{method} {path} HTTP/1.1\r\nhost: example\r\n{lines}\r\n".encode())
        return self

    def post(self, body, path=CHAT, headers=None, method="POST"):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_head(method, path, {"content-length": len(data), **(headers or {})}).send(data)
        return self

    def begin(self) -> http.client.HTTPResponse:
        response = http.client.HTTPResponse(self.socket)
        response.begin()
        return response

    def reply(self) -> Reply:
        with self.begin() as response:
            return Reply(response.status, response.headers, response.read())


@dataclass
class Received:
    line: str
    headers: Message
    body: bytes


class Proxy(Peer):
    def receive_head(self) -> Received:
        line = self.file.readline().decode().strip()
        return Received(line, http.client.parse_headers(self.file), b"")

    def receive(self) -> Received:
        request = self.receive_head()
        request.body = self.file.read(int(request.headers.get("content-length", 0)))
        return request

    def answer(self, body=USAGE, status=200, headers="connection: close\r\n"):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send(
            f"HTTP/1.1 {status} X\r\ncontent-length: {len(data)}\r\n{headers}\r\n".encode() + data
        )

    def start_stream(self):
        self.send(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n")
        self.send(b"transfer-encoding: chunked\r\nconnection: close\r\n\r\n")

    def chunk(self, data: bytes):
        self.send(b"%x\r\n%s\r\n" % (len(data), data))


class Rig(ExitStack):
    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        for part in (files.WORKERS, files.LIMITS):
            (directory / part).mkdir()
        self.configure()
        self.write(files.OTHER_NODES, files.OtherNodes())
        self.returns = self._listen("return.sock")
        self.workers: dict[str, subprocess.Popen] = {}

    def configure(self, **fields):
        models = {"plain": model("plain", by_prefix=True), "alias": model("org/réal")}
        usual = {"models": models, "keys": KeyRing(), "max_body_bytes": 128 * 2**20}
        self.write(files.CONFIG, files.Config(return_socket="return.sock", **usual | fields))

    def write(self, name, document):
        write_private(self.directory / name, document.model_dump_json().encode(), durable=False)

    def start(self, generation="first") -> subprocess.Popen:
        with self._listen(files.socket_name(generation)) as listener:
            command = [
                sys.executable,
                "-m",
                "towpath.gateway",
                f"{generation}-0",
                str(listener.fileno()),
            ]
            with (self.directory / files.LOG).open("a") as log:
                worker = subprocess.Popen(
                    command, cwd=self.directory, pass_fds=[listener.fileno()], stderr=log
                )
        self.callback(worker.wait)
        self.callback(worker.kill)
        self.workers[generation] = worker
        return worker

    def client(self, generation="first") -> Client:
        connected = socket.socket(socket.AF_UNIX)
        connected.connect(str(self.directory / files.socket_name(generation)))
        return self._own(Client(connected))

    def proxy(self) -> Proxy:
        """The gateway's next connection back."""
        return self._own(Proxy(self.returns.accept()[0]))

    def exchange(self, body, *, path=CHAT, headers=None, via="first", method="POST") -> Received:
        """Make a request that must pass, and return it as the proxy got it."""
        client = self.client(via).post(body, path, headers, method)
        proxy = self.proxy()
        received = proxy.receive()
        proxy.answer()
        assert client.reply().json == USAGE
        return received

    def counter(self, generation="first"):
        path = files.worker_path(self.directory, f"{generation}-0")
        return files.SavedWorker.model_validate_json(path.read_bytes()).counter

    def usage(self, key, requests):
        """The totals of a key, once they have this many requests."""

        def saved():
            return [
                row for row in self.counter().rows if (row.key, row.requests) == (key, requests)
            ]

        return wait_for(saved, f"{requests} requests of {key} to be saved")[0]

    def _listen(self, name) -> socket.socket:
        listener = self.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(self.directory / name))
        listener.listen(128)
        listener.settimeout(PATIENCE_S)
        return listener

    def _own(self, peer):
        self.callback(peer.close)
        return peer

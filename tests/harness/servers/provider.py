"""A stand-in for a provider, behind TLS, that keeps what it is sent and answers as it is told."""

import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import trustme

from tests.harness.servers.openai_replica import USAGE

KEY = "sk-proj-of/the-provider-0123456789"


class Seen(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes
    port: int
    """The client's, which tells one connection from another."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_POST(self):
        provider, body = self.server, self.rfile.read(int(self.headers["Content-Length"] or 0))
        headers = {name.lower(): value for name, value in self.headers.items()}
        provider.seen.append(Seen(self.command, self.path, headers, body, self.client_address[1]))
        provider.may_answer.wait()
        data = provider.body or json.dumps({"id": "resp_theirs", "usage": USAGE}).encode()
        self.send_response(provider.status)
        for name, value in {"Content-Type": "application/json", **provider.headers}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_DELETE = do_POST


class Provider(ThreadingHTTPServer):
    """Make it before the cluster starts, whose agents then trust its CA."""

    def __init__(self, cluster):
        ip, authority = cluster.new_address(), trustme.CA()
        super().__init__((ip, 0), Handler)
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert(ip).configure_cert(context)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        authority.cert_pem.write_to_path(ca := cluster.directory / f"ca-{ip}.pem")
        if not cluster.nodes:
            cluster.env["SSL_CERT_FILE"] = str(ca)
        self.url = f"https://{ip}:{self.server_port}/api/v1"
        self.may_answer = threading.Event()
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def reset(self):
        self.seen, self.status, self.headers, self.body = [], 200, {}, b""
        self.may_answer.set()

    def app(self, *models, **fields):
        return {"provider": {"url": self.url, "secret": "KEY"}, "models": list(models), **fields}

    def handle_error(self, *_):
        """Clients leave, and refuse the certificate, on purpose."""

    def __exit__(self, *_):
        self.may_answer.set()
        self.shutdown()
        self.server_close()

"""A replica is any program that listens on $HOST and $PORT. It needs no library of Towpath's."""

import os
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer, ThreadingMixIn

GREETING = "{GREETING} from {TOWPATH_REPLICA} on {TOWPATH_NODE}\n".format_map(os.environ)


class Hello(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = GREETING.encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_request(self, code: object = "-", size: object = "-") -> None:
        if self.path != "/health":
            print(self.requestline.encode("unicode_escape").decode(), code, flush=True)


class Server(ThreadingMixIn, TCPServer):
    """`http.server`'s own looks its address up in DNS, which can delay a start by seconds."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024


Server((os.environ["HOST"], int(os.environ["PORT"])), Hello).serve_forever()

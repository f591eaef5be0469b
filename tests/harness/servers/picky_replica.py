"""A replica that takes one request at a time, with a backlog of 5, as simple real servers do.

Environment: KEY (required as a bearer token), ALLOWED_HOST (the only Host that it serves).

    /health     200
    /v1/models  one model that is loaded and one that is not, as llama-server's router lists them
    /slow       answers once the file `go` exists in its working directory
    /warm       500 until the file `warm` exists there
    (other)     404

It prints each request as one line of JSON.
"""

import json
import os
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

MODELS = [
    {"id": "small", "status": {"value": "loaded"}},
    {"id": "large", "status": {"value": "unloaded"}},
]


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        print(json.dumps([self.command, self.path, json.loads(body or "null")]), flush=True)
        reply = json.dumps({"data": MODELS}).encode()
        self.send_response(self.status())
        self.send_header("content-length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST = answer

    def status(self):
        if os.environ.get("ALLOWED_HOST") not in (None, self.headers["host"]):
            return 400
        if "KEY" in os.environ and self.headers["authorization"] != f"Bearer {os.environ['KEY']}":
            return 401
        while self.path == "/slow" and not Path("go").exists():
            time.sleep(0.01)
        if self.path == "/warm":
            return 200 if Path("warm").exists() else 500
        return 200 if self.path in ("/health", "/v1/models", "/slow") else 404

    def log_message(self, *_):
        pass


HTTPServer((os.environ["HOST"], int(os.environ["PORT"])), Handler).serve_forever()

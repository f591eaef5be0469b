"""Web servers that we did not write, with their default settings, through every change.

Each runs the same service from servers/. `POST /size` answers with the size of its body, and
`GET /events` streams five numbered events. Replies tell the app's VERSION in `x-version`.
"""

import sys
from pathlib import Path

import pytest

from tests.harness.apps import http_app
from tests.real.changes import assert_no_change_fails_a_call, proxies_and_limits

SERVERS = Path(__file__).parent / "servers"
PYTHON = [sys.executable, "-B", "-m"]
COMMANDS = {
    "uvicorn": [*PYTHON, "uvicorn", "asgi:app", "--host", "$HOST", "--port", "$PORT"],
    # Its default workers serve one request at a time, and close the connection after each.
    "gunicorn": [*PYTHON, "gunicorn", "wsgi:app", "--bind", "$HOST:$PORT", "--workers", "2"],
    "nginx": ["sh", "nginx.sh"],
    "node": ["node", "node.mjs"],
}


def post(connection):
    # The body is larger than the proxy's buffer, so it could not be sent a second time.
    reply = connection.request("POST", "/size", body=bytes(50_000))
    assert (reply.status, reply.body) == (200, b"50000")
    return reply.headers["x-version"]


def stream(connection):
    reply = connection.request("GET", "/events")
    assert (reply.status, reply.text) == (200, "".join(f"data: {n}\n\n" for n in range(5)))
    return reply.headers["x-version"]


@pytest.mark.parametrize("server", COMMANDS)
@proxies_and_limits
def test_no_change_fails_a_request(trio, tmp_path, server, limit):
    def app(version):
        env = {"TMPDIR": str(tmp_path), "HOME": str(tmp_path)}
        return http_app(version, command=COMMANDS[server], cwd=str(SERVERS), env=env)

    assert_no_change_fails_a_call(trio, app, [post, stream], limit)

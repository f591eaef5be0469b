"""App specs that run the test servers."""

import sys
from pathlib import Path

SERVERS = Path(__file__).with_name("servers")
# Without site-packages, Python starts in half the time.
REPLICA = [sys.executable, "-I", "-S", str(SERVERS / "replica.py")]
GRPC_REPLICA = [sys.executable, str(SERVERS / "grpc_replica.py")]


def http_app(version="1", *, env=None, **fields) -> dict:
    """Runs replica.py, which lists what `env` can ask of it. A new `version` is a new revision."""
    return {
        "command": REPLICA,
        "health": "/health",
        "min_healthy": "200ms",
        "env": {"VERSION": str(version), **(env or {})},
        **fields,
    }


def grpc_app(version="1", **fields) -> dict:
    """Runs grpc_replica.py. With `protocols=["http", "grpc"]` it serves both."""
    return http_app(
        version, **{"command": GRPC_REPLICA, "protocols": ["grpc"], "health": "grpc", **fields}
    )


def behind_gate(command: list[str], gate: Path, closed="sleep 0.05") -> list[str]:
    """The command starts once the file `gate` exists. Until then, `closed` runs over and over."""
    return ["sh", "-c", f'until [ -e "$0" ]; do {closed}; done; exec "$@"', str(gate), *command]

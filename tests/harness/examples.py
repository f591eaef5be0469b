"""Runs an example under `towpath up`, as if from the activated virtual environment."""

import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.harness.waiting import PATIENCE_S, wait_for

EXAMPLES = Path(__file__).parents[2] / "examples"


@contextmanager
def up(cluster, example: Path, *, by_script=False):
    """Gives the address that it serves on. Ctrl-C must then leave nothing.

    `by_script` runs the example's own `start`, which first installs what it needs.
    """
    ip = cluster.new_address()
    place = ("--listen", f"{ip}:7400", "--address", ip)
    path = f"{Path(sys.executable).parent}{os.pathsep}{cluster.env['PATH']}"
    env = {"PATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
    if by_script:
        daemon = cluster.spawn("start", example / "start", *place)
    else:
        daemon = cluster.spawn_cli("up", example / "apps.yaml", *place, env=env)
    wait_for(
        lambda: "Ready." in daemon.log or not daemon.running,
        timeout_s=(10 if by_script else 1) * PATIENCE_S,
        explain=lambda: daemon.log,
    )
    assert daemon.running, daemon.log
    yield ip
    assert daemon.stop(signal.SIGINT) == 0, daemon.log
    cluster.assert_no_leftovers()

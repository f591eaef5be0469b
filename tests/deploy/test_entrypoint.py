"""The container's entrypoint, with stand-ins for tini and the agent."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.harness.waiting import wait_for

ENTRYPOINT = Path(__file__).parents[2] / "deploy/docker/entrypoint"

# The first agent dies. The second handles SIGUSR1 only once the test lets it finish its start.
AGENT = """#!/bin/sh
[ -e entrypoint.pid ] || { echo $PPID > entrypoint.pid; exit 137; }
echo starting
until [ -e started ]; do sleep 0.01; done
trap 'echo drained; exit' USR1
while :; do sleep 0.01; done
"""


@pytest.mark.parametrize("stop_at", ["starting it again", "starting\n"], ids=["pause", "start"])
def test_a_stop_waits_for_a_restarting_agent_to_drain_what_runs(tmp_path, stop_at):
    output = tmp_path / "output"
    (tmp_path / "towpath").write_text(AGENT)
    (tmp_path / "towpath").chmod(0o755)
    with output.open("w") as file:
        init = subprocess.Popen(
            ["sh", "-c", 'sleep 600 & "$0" agent; exit', ENTRYPOINT],  # `sleep` is a replica.
            cwd=tmp_path,
            env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        wait_for(lambda: stop_at in output.read_text(), "the agent to be started again")
        os.kill(int((tmp_path / "entrypoint.pid").read_text()), signal.SIGTERM)
        (tmp_path / "started").touch()
        wait_for(lambda: init.poll() is not None, "the entrypoint to end")
        assert init.returncode == 0
        assert "drained" in output.read_text()
    finally:
        os.killpg(init.pid, signal.SIGKILL)
        init.wait()

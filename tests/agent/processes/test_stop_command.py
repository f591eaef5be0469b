"""`stop_command` takes the place of the first SIGTERM."""

import os
import signal

import pytest

from tests.agent.bench import SERVER

# A parent that stops its worker itself on SIGUSR1, and says so if it gets a SIGTERM.
PARENT = f"""
trap 'echo got TERM; exit' TERM
trap 'kill -0 $! && echo the worker was spared; kill $!; wait; exit' USR1
{SERVER} & wait
"""


@pytest.mark.parametrize("command", ["kill -USR1 $PID", ["sh", "-c", "kill -USR1 $0", "$PID"]])
async def test_only_the_stop_command_signals_the_replica(bench, command):
    await bench.serve(PARENT, stop_command=command)
    await bench.reopen()
    await bench.stop()
    assert "the worker was spared" in bench.lines()
    assert "got TERM" not in bench.lines()
    assert not bench.pids()


async def test_kill_needs_no_program_of_that_name(bench):
    """Small container images have only the shell's own `kill`."""
    await bench.serve(PARENT, stop_command="kill -USR1 $PID", env={"PATH": "/nowhere"})
    await bench.stop()
    assert "the worker was spared" in bench.lines()


@pytest.mark.parametrize("command", ["true", "sleep 600"])
async def test_sigkill_follows_a_stop_command_that_does_not_work(bench, command):
    await bench.serve(PARENT, stop_command=command, order={"stop_timeout_s": 0.3})
    await bench.stop()
    assert "got TERM" not in bench.lines()
    assert not bench.pids()


@pytest.mark.parametrize("command", ["exit 4", ["no-such-program"]])
async def test_sigterm_follows_a_stop_command_that_fails(bench, command):
    await bench.serve(PARENT, stop_command=command, order={"stop_timeout_s": 600})
    await bench.stop()
    assert "got TERM" in bench.lines()
    assert any(line.startswith("[towpath] The stop_command") for line in bench.lines())


@pytest.mark.parametrize(("name", "runs"), [("$TOWPATH_REPLICA", True), ("r1 $PID", False)])
async def test_after_a_crash_it_runs_unless_it_needs_the_pid(bench, name, runs):
    report = await bench.serve(stop_command=f"echo stop container {name}")
    os.kill(report.pid, signal.SIGKILL)
    await bench.until(phase="healthy", restarts=1)
    assert any(line.startswith("stop container r1") for line in bench.lines()) == runs

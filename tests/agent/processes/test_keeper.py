"""The keeper, under many short runs."""

import os

from tests.harness.processes import alive
from tests.harness.waiting import wait_for
from towpath.agent.logs.replica_log import ReplicaLog
from towpath.agent.processes.run import Launcher


def test_runs_that_end_as_others_start_leave_no_pump_behind(tmp_path):
    """Each new pipe is likely to get the descriptor's number of one that has just ended."""
    launcher, logs = Launcher(), [ReplicaLog(tmp_path / f"{number}.log") for number in range(500)]
    for log in logs:
        pipe = log.open_pipe()
        launcher.start(
            ["/bin/true"],
            cwd=tmp_path,
            variables={},
            streams=[pipe] * 3,
            exit_link=log.path.with_suffix(".exit"),
            pump=log.pumping(2**20),
        )
        os.close(pipe)
    keeper = launcher._keeper
    launcher.close()
    try:
        wait_for(lambda: not alive(keeper.pid), "the keeper to exit")
    finally:
        keeper.kill()
        keeper.wait()
    assert not any(log.is_pumped for log in logs)

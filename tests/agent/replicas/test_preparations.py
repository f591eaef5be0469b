"""`prepare` on one node, with real child processes."""

import pytest

from tests.agent.bench import eventually
from towpath.spec.run import RunSpec
from towpath.wire.assignment import Order

WAIT = "echo started >> starts; until [ -e go ]; do sleep 0.02; done"


def order(bench, command, key="p1", **fields):
    run = RunSpec(command="server", prepare=command, **fields)
    bench.replicas.preparations.assign({key: Order(app="chat", revision=1, run=run)})


def report(bench, key="p1"):
    return bench.replicas.preparations.reports()[key]


async def test_it_runs_in_a_new_cwd_with_the_apps_secrets_and_no_gpu(bench, tmp_path):
    (tmp_path / "env").write_text("KEY=hunter22\n")
    command = 'echo "$KEY [$CUDA_VISIBLE_DEVICES$PORT] $PWD"\n  --flag'
    order(bench, command, cwd=str(tmp_path / "a/b"), env_file=str(tmp_path / "env"), gpus=1)
    await eventually(lambda: report(bench).done)
    assert bench.lines()[0] == f"******** [] {tmp_path}/a/b --flag"
    await bench.replicas.preparations.stop_all()
    assert list((bench.directory / "preparations").iterdir()) == []


async def test_it_fails_at_the_first_line_that_fails(bench, tmp_path):
    order(bench, "# Two downloads.\nsh -c 'exit 3'\ntouch second", cwd=str(tmp_path))
    await eventually(lambda: report(bench).done or report(bench).failure)
    assert (report(bench).done, (tmp_path / "second").exists()) == (False, False)
    assert report(bench).failure.exit_code == 3


@pytest.mark.parametrize("ends", ["under the next agent", "with no agent"])
@pytest.mark.parametrize("code", [0, 3])
async def test_its_outcome_outlives_the_agent(bench, tmp_path, ends, code):
    command = f"{WAIT}; echo fatal: full; exit {code}"
    order(bench, command, cwd=str(tmp_path))
    await eventually((tmp_path / "starts").exists)
    await bench.replicas.close()
    if ends == "with no agent":
        (tmp_path / "go").touch()
        await eventually(lambda: not bench.pids())
    await bench.open()
    (tmp_path / "go").touch()
    await eventually(lambda: report(bench).done or report(bench).failure)
    if failure := report(bench).failure:
        assert (failure.exit_code, failure.error_line) == (code, "fatal: full")
    assert report(bench).done == (code == 0)
    assert (tmp_path / "starts").read_text() == "started\n"


async def test_it_runs_again_after_a_reboot_and_after_a_failure(bench, tmp_path):
    command = f"{WAIT}; [ $(wc -l < starts) = 3 ]"
    order(bench, command, cwd=str(tmp_path))
    await eventually((tmp_path / "starts").exists)
    await bench.replicas.close()
    bench.reboot()
    (tmp_path / "go").touch()
    await bench.open()
    order(bench, command, cwd=str(tmp_path))
    await eventually(lambda: report(bench).done)
    assert sum("exited with code 1" in line for line in bench.lines()) == 1


async def test_one_that_is_replaced_has_ended_before_the_next_begins(bench, tmp_path):
    slow_to_stop = "trap 'sleep 0.3; echo old ended; exit' TERM; echo old began; sleep 600 & wait"
    order(bench, f"exec >> order; {slow_to_stop}", cwd=str(tmp_path))
    await eventually(lambda: (tmp_path / "order").exists() and (tmp_path / "order").read_text())
    order(bench, "echo new >> order", key="p2", cwd=str(tmp_path))
    await eventually(lambda: report(bench, "p2").done)
    assert (tmp_path / "order").read_text().splitlines() == ["old began", "old ended", "new"]
    assert not bench.pids()


async def test_a_damaged_file_stops_its_command(bench, tmp_path):
    order(bench, WAIT, cwd=str(tmp_path))
    await eventually((tmp_path / "starts").exists)
    await bench.replicas.close()
    (bench.directory / "preparations/p1.json").write_text("")
    await bench.open()
    assert (bench.pids(), bench.replicas.preparations.reports()) == (set(), {})

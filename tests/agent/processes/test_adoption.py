"""What a new agent makes of the records and processes that the last one left."""

import dataclasses
import errno
import os
import signal
import subprocess

import psutil
import pytest

from tests.agent.bench import SERVER, eventually
from tests.harness import web
from tests.harness.processes import alive
from towpath.agent.processes.record import VERSION
from towpath.system.errors import DaemonError
from towpath.system.process import ProcessId


async def kill(pid):
    process = ProcessId.of(pid)
    process.send(signal.SIGKILL)
    await process.exited()


async def test_new_agent_adopts_a_replica_as_it_was(bench):
    info = '{"model_ids": ["m"], "metadata": {"rank": 0}}'
    before = await bench.serve(env={"INFO": info}, order={"info": "/info"})
    await bench.reopen()
    assert bench.report() == before
    bench.assign()
    os.kill(before.pid, signal.SIGKILL)
    after = await bench.until(phase="healthy", restarts=1)
    assert (after.failure.cause, after.failure.exit_code) == ("was killed by SIGKILL", 137)
    await bench.reopen()
    await bench.stop()
    assert not bench.pids()


async def test_replica_that_got_ready_meanwhile_is_adopted_as_healthy(bench, tmp_path):
    bench.run(f"until [ -e go ]; do sleep 0.02; done; exec {SERVER}", cwd=str(tmp_path))
    pid = await eventually(lambda: bench.report().pid)
    await bench.replicas.close()
    (tmp_path / "go").touch()
    await eventually(lambda: web.accepts(bench.address, 30000))
    await bench.open()
    assert (bench.report().phase, bench.report().pid) == ("healthy", pid)


@pytest.mark.parametrize("wanted", [True, False])
async def test_replica_that_died_meanwhile_waits_for_the_assignment(bench, wanted):
    report = await bench.serve(f"(setsid sleep 600 &); exec {SERVER}")
    await bench.replicas.close()
    await kill(report.pid)
    await eventually(bench.record().with_suffix(".exit").is_symlink)
    await bench.open()
    await eventually(lambda: not bench.pids())
    report = await bench.until(phase="backoff", pid=None)
    assert report.failure.exit_code == 137
    if wanted:
        bench.assign()
        await bench.until(phase="healthy", restarts=1, failures=1)
    else:
        bench.drain()
        await bench.until(phase="stopped")


async def test_a_reboot_is_no_failure_of_the_replica(bench):
    await bench.serve()
    await bench.replicas.close()
    bench.reboot()
    await bench.open()
    bench.assign()
    await bench.until(phase="healthy", restarts=1, failures=0)


async def test_replicas_go_on_and_restart_without_their_keeper(bench):
    first = await bench.serve()
    await kill(psutil.Process(first.pid).ppid())
    assert bench.variables()["TOWPATH_REPLICA"] == "r1"
    await kill(first.pid)
    second = await bench.until(phase="healthy", restarts=1)
    assert second.failure.cause == "exited with an unknown code"


@pytest.mark.parametrize("change", [{"start_ticks": 1}, {"boot_id": "an earlier boot"}])
async def test_reused_pid_is_neither_adopted_nor_signalled(bench, change):
    report = await bench.serve()
    await bench.replicas.close()
    await kill(report.pid)
    stranger = subprocess.Popen(["sleep", "600"], start_new_session=True)
    bench.edit_record(process=dataclasses.asdict(ProcessId.of(stranger.pid)) | change)
    await bench.open()
    assert bench.report().pid is None
    await bench.stop()
    assert stranger.poll() is None
    stranger.kill()
    stranger.wait()


async def test_agent_that_died_before_recording_the_pid_loses_no_process(bench):
    report = await bench.serve()
    await bench.replicas.close()
    bench.edit_record(process=None, marker=None, phase="starting")
    await bench.open()
    assert bench.report() == report


async def test_stop_goes_on_after_a_restart_with_the_newest_timeout(bench):
    report = await bench.serve(env={"IGNORE_SIGTERM": "1"}, order={"stop_timeout_s": 600})
    bench.orders["r1"] = bench.orders["r1"].model_copy(update={"stop_timeout_s": 0.5})
    bench.assign()
    await bench.replicas.close()
    bench.edit_record(phase="stopping")
    await bench.open()
    await bench.until(phase="stopped")
    assert not alive(report.pid)


@pytest.mark.parametrize("content", [b"", b'{"version": 1}'])
async def test_damaged_record_is_refused_while_its_replica_runs(bench, content):
    report = await bench.serve()
    await bench.replicas.close()
    bench.record().write_bytes(content)
    with pytest.raises(DaemonError, match=f"r1.json is damaged.*kill {report.pid}`"):
        await bench.open()
    assert alive(report.pid)
    await kill(report.pid)  # As a power cut does, which is what empties a record.
    await bench.open()
    bench.assign()
    await bench.until(phase="healthy")


async def test_newer_record_is_refused_and_kept(bench):
    bench.record().parent.mkdir(parents=True)
    bench.record().write_text(f'{{"version": {VERSION + 1}}}')
    with pytest.raises(DaemonError, match="newer Towpath"):
        await bench.reopen()
    assert bench.record().exists()


@pytest.fixture
def small_disk(tmp_path):
    (state := tmp_path / "state").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", state], check=True)
    yield state
    subprocess.run(["umount", "--lazy", state], check=True)


@pytest.mark.root
async def test_full_disk_refuses_new_replicas_and_keeps_the_others(small_disk, bench):
    server = f"{SERVER} > /dev/null"
    first = await bench.serve(server)
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        (small_disk / "filler").write_bytes(bytes(2**20))

    bench.run(server, name="r2")
    refused = await bench.until("r2", phase="backoff")
    assert refused.failure.cause == "cannot be recorded on disk (No space left on device)"
    assert bench.pids() == {first.pid}

    os.kill(first.pid, signal.SIGKILL)
    second = await bench.until(phase="healthy", restarts=1)
    await bench.reopen()
    assert (bench.report().phase, bench.report().pid) == ("healthy", second.pid)

    (small_disk / "filler").unlink()
    bench.assign()
    await bench.until("r2", phase="healthy")

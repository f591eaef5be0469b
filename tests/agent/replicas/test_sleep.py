"""Sleep and wake on one node, with real processes."""

import os
import signal

import pytest

from tests.agent.bench import eventually
from tests.harness.gpus import SLEEP, FakeGpus


@pytest.fixture
def server(tmp_path):
    """Only the stand-in server and its journal are used here, and no device."""
    gpus = FakeGpus(tmp_path / "gpus", {})
    yield gpus
    assert not gpus.journal("request while asleep")


async def put_to_sleep(bench, spec):
    await bench.serve(**spec)
    bench.sleep()
    return await bench.until(phase="sleeping")


async def test_hooks_run_in_order_with_their_json_and_the_process_is_kept(bench, server):
    reload = {"request": "POST /collective_rpc", "json": {"method": "reload_weights"}}
    spec = server.app(
        0,
        sleep={"request": "POST /sleep?level=2", "wake": ["POST /wake_up", reload]},
        probe_headers={"Authorization": "Bearer k"},
        warmup="POST /warm",
    )
    asleep = await put_to_sleep(bench, spec)
    assert bench.replicas.client_of("r1") is None
    bench.wake()
    await bench.until(phase="healthy", pid=asleep.pid, restarts=0)
    assert bench.phases() == ["starting", "healthy", "sleeping", "starting", "healthy"]
    sent = server.journal("sleep", "wake", "request")
    paths = ["/warm", "/sleep?level=2", "/wake_up", "/collective_rpc", "/warm"]
    assert [entry["path"] for entry in sent] == paths
    assert (sent[1]["key"], sent[3]["body"].replace(" ", "")) == (
        "Bearer k",
        '{"method":"reload_weights"}',
    )


async def test_a_sleeper_outlives_its_agent_and_an_old_assignment_does_not_wake_it(bench, server):
    asleep = await put_to_sleep(bench, server.app(0, sleep=SLEEP))
    await bench.reopen()
    bench.run(name="r2")
    bench.sleeping.clear()
    bench.assign(from_disk=True)
    await bench.until("r2", phase="healthy")  # A wake would have begun long before this.
    assert (bench.report(), server.journal("wake")) == (asleep, [])
    bench.assign()
    await bench.until(phase="healthy", pid=asleep.pid)


@pytest.mark.parametrize("agent_runs", [True, False])
async def test_a_sleeper_that_dies_is_never_restarted(bench, server, agent_runs):
    asleep = await put_to_sleep(bench, server.app(0, sleep=SLEEP))
    if not agent_runs:
        await bench.replicas.close()
    os.kill(asleep.pid, signal.SIGKILL)
    if not agent_runs:
        await eventually(lambda: not bench.pids())
        await bench.open()
        bench.sleeping.clear()
        bench.assign(from_disk=True)
    report = await bench.until(phase="stopped")
    assert report.failure.cause in ("was killed by SIGKILL", "exited while it was asleep")
    assert (len(server.journal("start")), bench.pids()) == (1, set())


async def test_a_sleeper_of_which_nothing_is_left_is_reported_stopped(bench):
    bench.sleep("unknown")
    assert bench.report("unknown").phase == "stopped"


@pytest.mark.parametrize(
    ("fault", "timeout", "cause"),
    [("fail", 60, "(request 1: HTTP 500)"), ("hang", 0.2, "in 200ms")],
)
async def test_a_failed_or_slow_sleep_ends_in_a_stop(bench, server, fault, timeout, cause):
    await bench.serve(**server.app(0, sleep=SLEEP | {"timeout": timeout}, env={"SLEEP": fault}))
    bench.sleep()
    report = await bench.until(phase="stopped")
    assert report.failure.cause == f"did not fall asleep {cause}"
    assert "sleeping" not in bench.phases()
    assert not bench.pids()


@pytest.mark.parametrize(("fault", "timeout"), [("fail", 60), ("hang", 2)])
async def test_a_failed_or_slow_wake_ends_in_a_normal_start(bench, server, fault, timeout):
    spec = server.app(0, sleep=SLEEP | {"timeout": timeout}, env={"WAKE": fault})
    asleep = await put_to_sleep(bench, spec)
    bench.wake()
    report = await bench.until(phase="healthy")
    assert (report.failures, report.restarts, bench.pids()) == (1, 1, {report.pid})
    assert report.pid != asleep.pid
    assert report.failure.cause.startswith("did not wake")


@pytest.mark.parametrize("hook", ["sleep", "wake"])
@pytest.mark.parametrize("interruption", ["stop", "new agent"])
async def test_an_interrupted_hook_ends_the_process(bench, server, hook, interruption):
    first = await bench.serve(**server.app(0, sleep=SLEEP, env={hook.upper(): "hang"}))
    bench.sleep()
    if hook == "wake":
        await bench.until(phase="sleeping")
        bench.wake()
    await eventually(lambda: server.journal(hook))
    if interruption == "stop":
        await bench.stop()
    else:
        await bench.reopen()
        bench.assign()
        await bench.until(phase="healthy" if hook == "wake" else "stopped")
    assert first.pid not in bench.pids()

"""Real processes that share a fake device: measuring, turns, and the wait for free memory."""

import asyncio

import pytest

from tests.agent.bench import eventually
from tests.harness.gpus import GIB, SLEEP
from towpath.agent.gpus import accounting
from towpath.agent.replicas import gpu_access
from towpath.config.settings import AgentSettings


@pytest.fixture
async def gpus(bench, install_gpus):
    gpus = install_gpus({"0": 24 * GIB, "1": 24 * GIB})
    bench.agent_settings = AgentSettings(gpu_vendor="nvidia")
    await bench.reopen()
    yield gpus
    assert not gpus.journal("out of memory", "request while asleep")


def run(bench, name, spec, device="0", **order):
    bench.run(**spec, name=name, order={"app": name, "gpus": [device], **order})


async def serve(bench, name, spec, device="0"):
    run(bench, name, spec, device)
    return await bench.until(name, phase="healthy")


def story(gpus, *events):
    return [f"{entry['app']} {entry['event']}" for entry in gpus.journal(*events)]


async def test_use_is_measured_per_replica_also_in_a_child_and_by_the_next_agent(bench, gpus):
    gpus.foreign("0", GIB)
    spec = gpus.app(4 * GIB, env={"SIZE": 6 * GIB})
    await serve(bench, "a", spec | {"command": " ".join(spec["command"]) + " & wait"})
    await serve(bench, "b", gpus.app(2 * GIB))
    for look in (bench.gpus.refresh, bench.reopen):
        await look()
        use = bench.gpus.use["0"]
        assert (use.used, use.foreign, use.replicas) == (9 * GIB, GIB, {"a": 6 * GIB, "b": 2 * GIB})


@pytest.mark.parametrize("names_processes", [True, False])
@pytest.mark.parametrize("fields", [{}, {"gpu_memory": 0, "gpus": 1}], ids=["by size", "whole"])
async def test_a_newcomer_starts_only_when_the_memory_is_back(bench, gpus, names_processes, fields):
    gpus.set(release_s=3600, names_processes=names_processes)
    await serve(bench, "a", gpus.app(20 * GIB, **fields))
    await bench.gpus.refresh()
    await bench.stop("a")
    run(bench, "b", gpus.app(20 * GIB, **fields))
    assert "GPU 0" in await eventually(lambda: bench.report("b").waiting_for)
    assert (bench.report("b").pid, bench.gpus.use["0"].foreign) == (None, 0)
    gpus.set(release_s=0)
    await bench.until("b", phase="healthy", waiting_for=None, failures=0)


async def test_memory_that_never_comes_is_a_failure_and_keeps_no_neighbour_waiting(bench, gpus):
    gpus.foreign("0", 10 * GIB)
    run(bench, "big", gpus.app(20 * GIB), start_timeout_s=0.3)
    await serve(bench, "small", gpus.app(4 * GIB))
    report = await bench.until("big", phase="backoff")
    assert report.failure.cause.startswith("waited 300ms for 20GiB on GPU 0, where 1")
    await bench.stop("big")
    assert story(gpus, "start") == ["small start"]


async def test_one_replica_at_a_time_changes_a_device(bench, gpus):
    slow = {"START_S": 0.2, "HOOK_S": 0.2}
    for name in ("sleeps", "wakes", "stops"):
        run(bench, name, gpus.app(4 * GIB, sleep=SLEEP, env=slow))
    await bench.until("stops", phase="healthy")
    bench.sleep("wakes")
    await bench.until("wakes", phase="sleeping")
    run(bench, "starts", gpus.app(4 * GIB, env=slow))
    bench.sleep("sleeps")
    bench.wake("wakes")
    await bench.stop("stops")
    for name, phase in (("starts", "healthy"), ("sleeps", "sleeping"), ("wakes", "healthy")):
        await eventually(lambda name=name, phase=phase: bench.report(name).phase == phase)
    lines = [line.split() for line in story(gpus)]
    ends = {"start": "ready", "sleep": "asleep", "wake": "awake", "stop": "stopped"}
    assert len(lines) == 16
    assert [[app, ends[event]] for app, event in lines[::2]] == lines[1::2]


async def test_a_slow_start_delays_only_its_own_device_even_across_agents(bench, gpus):
    run(bench, "slow", gpus.app(4 * GIB, env={"START_S": 3600}))
    await eventually(lambda: bench.report("slow").pid)
    await bench.reopen()
    run(bench, "next", gpus.app(4 * GIB))
    await serve(bench, "elsewhere", gpus.app(4 * GIB), device="1")
    assert bench.report("next").waiting_for == "its turn on GPU 0, after slow"
    await bench.stop("slow")
    await bench.until("next", phase="healthy")


@pytest.mark.parametrize("names_processes", [True, False])
async def test_a_sleeper_that_keeps_too_much_is_stopped_when_that_is_needed(
    bench, gpus, monkeypatch, names_processes
):
    monkeypatch.setattr(gpu_access, "EVICT_SLEEPERS_AFTER_S", 0.1)
    gpus.set(names_processes=names_processes)
    await serve(bench, "a", gpus.app(20 * GIB, sleep=SLEEP, env={"ASLEEP_SIZE": 10 * GIB}))
    bench.sleep("a")
    await bench.until("a", phase="sleeping")
    await serve(bench, "b", gpus.app(20 * GIB))
    assert bench.report("a").phase == "stopped"
    assert "kept GPU memory while asleep" in bench.report("a").failure.cause


@pytest.mark.parametrize(
    ("kept_gib", "sleep", "phase"),
    [(10, SLEEP, "stopped"), (2, SLEEP, "sleeping"), (2, None, "stopped")],
)
async def test_a_whole_gpu_is_cleared_of_a_sleeper_only_if_it_is_in_the_booked_share(
    bench, gpus, monkeypatch, kept_gib, sleep, phase
):
    monkeypatch.setattr(gpu_access, "EVICT_SLEEPERS_AFTER_S", 0.1)
    await serve(bench, "a", gpus.app(20 * GIB, sleep=SLEEP, env={"ASLEEP_SIZE": kept_gib * GIB}))
    bench.sleep("a")
    await bench.until("a", phase="sleeping")
    run(bench, "b", gpus.app((21 if sleep else 24) * GIB, gpu_memory=0, gpus=1, sleep=sleep))
    await eventually(lambda: bench.report("b").phase == "healthy" or bench.report("b").failures)
    assert bench.report("b").failures == 0
    await bench.until("a", phase=phase)


async def test_a_server_that_took_the_whole_device_is_not_woken_beside_a_sleeper(bench, gpus):
    fields = {"gpu_memory": 0, "gpus": 1, "sleep": SLEEP | {"gpu_memory": GIB}}
    for name, free_gib in (("a", 24), ("b", 23)):
        await serve(bench, name, gpus.app(free_gib * GIB, env={"ASLEEP_SIZE": GIB}, **fields))
        bench.sleep(name)
        await bench.until(name, phase="sleeping")
    await bench.reopen()
    # Like an uncapped vLLM, the next run takes what it finds free.
    bench.orders["a"].run.env["SIZE"] = str(23 * GIB)
    bench.wake("a")
    report = await bench.until("a", phase="healthy", restarts=1)
    assert "the 24GiB that it had taken of GPU 0 are not free" in report.failure.cause
    assert (story(gpus, "wake"), bench.report("b").phase) == ([], "sleeping")


@pytest.mark.parametrize(
    ("offered", "fields", "share"),
    [
        ("0", {"gpu_memory": 8 * GIB}, "0.3333"),
        ("0", {"gpus": 0.29}, "0.29"),
        ("0", {"gpus": 1}, "0.95"),
        ("0", {"gpus": 1, "sleep": SLEEP}, "0.9"),
        ("0=12GiB", {"gpus": 0.5}, "0.25"),
        ("0=12GiB", {"gpu_memory": 6 * GIB}, "0.25"),
    ],
)
async def test_a_replica_is_told_its_share_of_the_whole_device(bench, gpus, offered, fields, share):
    bench.agent_settings = AgentSettings(gpu_vendor="nvidia", gpus=[offered])
    await bench.reopen()
    spec = gpus.app(GIB, gpu_memory=0) | fields
    await serve(bench, "a", spec | {"command": [*spec["command"], "$TOWPATH_GPU_SHARE"]})
    (start,) = gpus.journal("start")
    assert (start["share"], start["arguments"]) == (share, [share])


async def test_an_unmeasured_sleeper_is_not_blamed_for_memory_that_comes_back_late(
    bench, gpus, monkeypatch
):
    monkeypatch.setattr(gpu_access, "EVICT_SLEEPERS_AFTER_S", 0)
    monkeypatch.setattr(accounting, "RELEASE_S", 3600)
    gpus.set(names_processes=False, release_s=3600)
    await serve(bench, "a", gpus.app(20 * GIB, sleep=SLEEP))
    bench.sleep("a")
    await bench.until("a", phase="sleeping")
    await serve(bench, "b", gpus.app(20 * GIB))
    await bench.gpus.refresh()
    await bench.stop("b")
    run(bench, "c", gpus.app(20 * GIB))
    await bench.until("c", waiting_for="20GiB on GPU 0, where 4GiB is free")
    gpus.set(release_s=0)
    await bench.until("c", phase="healthy")
    assert bench.report("a").phase == "sleeping"


async def test_a_query_can_be_cancelled_just_as_the_driver_answers(bench, gpus):
    """A replica that waits for memory would otherwise miss the order to stop."""
    for steps in range(8):
        query = asyncio.create_task(bench.gpus.refresh())
        await asyncio.sleep(0)
        bench.gpus._query.result()
        for _ in range(steps):
            await asyncio.sleep(0)
        cancelled = query.cancel()
        await asyncio.wait([query])
        assert query.cancelled() == cancelled


async def test_a_sleepers_own_remainder_counts_toward_its_wake(bench, gpus):
    sleep = SLEEP | {"gpu_memory": 2 * GIB}
    first = await serve(bench, "a", gpus.app(24 * GIB, sleep=sleep, env={"ASLEEP_SIZE": 2 * GIB}))
    bench.sleep("a")
    await bench.until("a", phase="sleeping")
    gpus.foreign("0", GIB)
    bench.wake("a")
    await bench.until("a", waiting_for="24GiB on GPU 0, where 23GiB is free")
    gpus.foreign("0", 0)
    await bench.until("a", phase="healthy", pid=first.pid)


async def test_an_amd_replica_gets_rocms_variables(bench):
    bench.agent_settings = AgentSettings(gpu_vendor="amd", gpus=["2=24GiB", "3=24GiB"])
    await bench.reopen()
    names = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
    await bench.serve(gpus=2, order={"gpus": ["2", "3"]})
    assert [bench.variables()[name] for name in names] == ["2,3", "0,1", "0,1"]
    await bench.serve(name="r2")
    assert [bench.variables("r2")[name] for name in names] == ["", "", ""]

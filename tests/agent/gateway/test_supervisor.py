"""The supervisor with real workers, and no proxy or controller."""

import asyncio
import errno
import signal
import sys

import psutil
import pytest

from tests.gateway.rig import key_ring
from tests.harness.waiting import wait_for
from towpath.agent.gateway import Gateway, workers
from towpath.agent.link.membership import Membership
from towpath.agent.link.view import View
from towpath.agent.processes.run import Launcher
from towpath.agent.proxy.routes import Routing
from towpath.agent.wakeup import Wakeup
from towpath.gateway import files
from towpath.wire.targets import TargetGroup


def view(keys) -> View:
    made = View(Membership(), Routing({}))
    group = TargetGroup(app_name="a", protocol="http", route_prefix="/v1", targets={}, models=["m"])
    made.take_groups({"a/http": group.document()}, None, "cursor")
    made.take_assignment(
        {"settings": {}, "keys": {"peer": "00", "client": "00"}, "token_hashes": [], "logging": {}}
        | {
            "proxy": "serve",
            "proxy_restarts": 0,
            "run": {},
            "stop": [],
            "key_ring": keys.document(),
        }
    )
    return made


@pytest.fixture
async def start(tmp_path):
    """Starts a supervisor, in the place of the one before it."""
    (tmp_path / "proxy").mkdir()
    running = []

    def start(view, size=1):
        for _, task in running:
            task.cancel()
        gateway = Gateway(tmp_path, view, size, Launcher(), None, Wakeup())
        gateway.adopt()
        running.append((gateway, asyncio.create_task(gateway.run())))
        return gateway

    yield start
    for gateway, task in running:
        await gateway.stop()
        task.cancel()


async def until(gateway, condition):
    """The gateway's first report that meets the condition."""

    async def report():
        return gateway.report()

    loop = asyncio.get_running_loop()

    def met():
        latest = asyncio.run_coroutine_threadsafe(report(), loop).result()
        return latest and condition(latest) and latest

    return await asyncio.to_thread(wait_for, met)


async def test_a_stuck_worker_is_replaced_together_with_its_fellows(start, monkeypatch):
    gateway = start(view(key_ring()), size=2)
    before = (await until(gateway, lambda report: len(report.pids) == 2)).pids

    monkeypatch.setattr(workers, "STUCK_S", 2)
    psutil.Process(before[0]).send_signal(signal.SIGSTOP)

    await until(gateway, lambda report: len({*report.pids} - {*before}) == 2)
    await until(gateway, lambda _: not any(map(psutil.pid_exists, before)))


async def test_a_gateway_that_exits_as_it_starts_is_reported_and_tried_again(start, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", "false")
        gateway = start(view(key_ring()))
        assert "exits as it starts" in (await until(gateway, lambda report: report.error)).error

    await until(gateway, lambda report: report.pids and not report.error)


async def test_on_a_full_disk_the_fault_is_reported_and_a_killed_gateway_comes_back(
    start, monkeypatch
):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    state = view(key_ring())
    gateway = start(state)
    (old,) = (await until(gateway, lambda report: report.pids)).pids
    monkeypatch.setattr(files, "write_private", full)
    state.assignment = view(key_ring(a={})).assignment
    gateway.view_changed()

    psutil.Process(old).kill()

    assert "No space" in (await until(gateway, lambda r: r.pids not in ([], [old]))).error
    monkeypatch.undo()
    await until(gateway, lambda report: not report.error)


async def test_an_agent_with_older_saved_state_does_not_revive_a_revoked_key(start, tmp_path):
    pids = (await until(start(view(key_ring())), lambda report: report.pids)).pids

    gateway = start(view(key_ring(revoked={})))

    assert (await until(gateway, lambda report: report.pids)).pids == pids
    config = files.Config.model_validate_json((tmp_path / "gateway" / files.CONFIG).read_bytes())
    assert config.keys.grants == {}

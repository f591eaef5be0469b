"""The supervisor with real workers, and no proxy or controller."""

import asyncio
import errno
import os
import signal
import sys
from types import SimpleNamespace

import psutil
import pytest

from tests.gateway.rig import key_ring
from tests.harness.waiting import wait_for
from towpath.agent.gateway import Gateway, delivery, generations, supervisor, workers
from towpath.agent.link.membership import Membership
from towpath.agent.link.view import View
from towpath.agent.processes.run import Launcher
from towpath.agent.proxy.routes import Routing
from towpath.agent.wakeup import Wakeup
from towpath.gateway import files
from towpath.system.process import ProcessId
from towpath.wire.gateway import UsageCounter, UsageRow
from towpath.wire.report import Receipt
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
async def start(tmp_path, monkeypatch):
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
    monkeypatch.setattr(supervisor, "LAST_REPORT_S", 0)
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


async def test_a_silent_worker_is_spared_while_the_disk_is_read_only(start, monkeypatch):
    gateway, refused = start(view(key_ring())), []
    (pid,) = (await until(gateway, lambda report: report.pids)).pids
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *asked: refused.append(asked))
        patch.setattr(workers, "STUCK_S", -1)
        assert (await until(gateway, lambda _: len(refused) > 1)).pids == [pid]


async def test_an_ended_workers_file_stays_until_one_leader_has_all_its_rows(
    start, tmp_path, monkeypatch
):
    monkeypatch.setattr(delivery, "MOST_ROWS", 1)
    totals = UsageCounter(rows=[UsageRow(key=key, model="m", requests=1) for key in "ab"])
    path = files.worker_path(tmp_path / "gateway", "old-0")
    path.parent.mkdir(parents=True)
    saved = files.SavedWorker(process=ProcessId(1, 1, "an earlier boot"), counter=totals)
    path.write_text(saved.model_dump_json())
    gateway = start(view(key_ring()))

    def report_to(term):
        sent = gateway.report()
        gateway.reported(SimpleNamespace(gateway=sent), Receipt(cluster="c", term=term))
        return [row.key for row in sent.counters["old-0"].rows], path.exists()

    assert [report_to(term) for term in (1, 2, 2)] == [(["a"], True), (["b"], True), (["a"], False)]


async def test_a_worker_with_many_rows_is_replaced_but_not_while_it_is_young(start, monkeypatch):
    monkeypatch.setattr(generations, "MOST_ROWS", -1)
    gateway = start(view(key_ring()))
    first = (await until(gateway, lambda report: report.pids)).pids
    gateway._step()
    assert len(gateway._workers.by_id) == 1

    monkeypatch.setattr(generations, "LEAST_AGE_S", 0)
    await until(gateway, lambda report: report.pids not in ([], first))

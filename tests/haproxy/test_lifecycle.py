"""Starting, adopting, reloading, repairing and stopping a real HAProxy."""

import asyncio
import os
import signal
import socket
from contextlib import ExitStack, suppress
from dataclasses import replace

import aiohttp
import psutil
import pytest

from tests.haproxy.rig import load, route, until
from towpath.config.settings import ClusterSettings
from towpath.haproxy import proxy as proxy_module
from towpath.haproxy.processes.workers import Workers
from towpath.system.files import short_socket_path
from towpath.wire.proxy import ProxyError


def workers(node):
    return [child.pid for child in psutil.Process(node.proxy.pid).children()]


async def test_it_serves_under_a_long_directory_with_odd_characters(new_node, tmp_path, a):
    node = new_node(directory=tmp_path / ("long " * 30) / "$x#'")
    await node.serve(route("app", [a]))
    await node.proxy.reload("test")
    assert (await node.echo("/app"))["replica"] == "a"
    assert (node.directory / "admin.sock").stat().st_mode & 0o077 == 0
    assert (node.directory / "master.sock").stat().st_mode & 0o077 == 0


async def test_a_new_agent_adopts_it_and_applies_what_it_missed(node, a, b):
    await node.serve(route("app", [a]), route("gone", [a]))
    await node.echo("/app")
    before = node.proxy.pid, workers(node)
    slow = node.begin("/app/wait")
    await until(lambda: a.running)
    async with load(node, "/app") as outcomes:
        await node.restart_agent()
        node.proxy.preflight()
        await node.serve(route("app", [b]), without=["gone/http"])
        assert (await node.proxy.sample()).busy == {a.address}
    assert set(outcomes) == {200}
    assert (node.proxy.pid, workers(node)) == before
    assert await node.status("/gone") == 404
    a.gate.set()
    assert (await slow).status == 200
    await node.sampled(lambda sample: not sample.known)


async def test_adoption_does_not_count_earlier_requests_again(node, a):
    await node.serve(route("app", [a]))
    await node.echo("/app")
    await node.sampled(lambda sample: not sample.active)
    await node.restart_agent()
    await node.serve()
    assert (await node.proxy.sample()).groups == {}


async def test_there_is_nothing_to_adopt_at_first(node):
    assert await node.proxy.adopt() == {}
    assert node.proxy.pid is None


@pytest.mark.parametrize("victim", ["master", "worker", "master of a frozen worker"])
async def test_after_a_kill_it_returns_with_every_route_and_its_drain(node, a, b, victim):
    await node.serve(route("app", [a]))
    await node.serve(route("app", [b]), route("other", [a]), draining=True)
    if "frozen" in victim:
        os.kill(workers(node)[0], signal.SIGSTOP)
    os.kill(workers(node)[0] if victim == "worker" else node.proxy.pid, signal.SIGKILL)
    await asyncio.wait_for(node.notified.wait(), 20)
    assert node.proxy.pid is None
    await node.serve()
    assert (await node.echo("/app"))["replica"] == "b"
    assert (await node.echo("/other"))["replica"] == "a"
    assert await node.status("/-/healthz") == 503


async def test_reloads_under_load_lose_nothing(node, a, b):
    await node.serve(route("app", [a]))
    async with load(node, "/app", clients=8) as outcomes:
        for number in range(6):
            await node.proxy.reload("test")
            await node.serve(route("app", [(b, a)[number % 2]]))
            await node.proxy.sample()
    assert set(outcomes) == {200}
    assert node.proxy.reloads == {"test": 6}


async def test_a_target_is_busy_and_known_for_as_long_as_an_old_worker_has_it(node, a, b):
    await node.serve(route("app", [a]))
    slow = node.begin("/app/wait")
    await until(lambda: a.running)
    await node.proxy.reload("test")
    await node.serve(route("app", [b]))
    for _ in range(2):
        sample = await node.proxy.sample()
        assert sample.busy == sample.known == {a.address}
        assert sample.groups["app/http"].targets["a"].running == sample.active == 1
        assert await node.proxy.running_on("app/http", "a") == 1
        await node.restart_agent()
        await node.serve()
    a.gate.set()
    assert (await slow).status == 200
    await node.sampled(lambda sample: not sample.busy)


async def test_a_connection_to_an_old_worker_gets_the_new_routes(node, a, b):
    await node.serve(route("app", [a]))
    await node.echo("/app")
    await node.proxy.reload("test")
    await node.serve(route("app", [b]))
    assert not (await node.proxy.sample()).known
    assert len(workers(node)) == 2
    echo = await node.echo("/app/app/x", "POST")
    assert (echo["replica"], echo["path"]) == ("b", "/app/x")
    assert echo["headers"]["x-forwarded-for"] == "127.0.0.1"
    await until(lambda: len(workers(node)) == 1)


async def test_an_exhausted_pool_doubles_with_one_reload(new_node, a):
    node = new_node(spare_backends=4)
    await node.serve()
    for number in range(8):
        await node.serve(route(f"app{number}", [a]))
        assert node.proxy.reloads == ({"pool": 1} if number >= 4 else {})
        assert await node.status(f"/app{number}") == 200


async def test_only_settings_that_reach_the_config_reload_it(node, a):
    await node.serve(route("app", [a]))
    await node.serve(settings=ClusterSettings(node_timeout=99))
    assert node.proxy.reloads == {}
    await node.serve(settings=ClusterSettings(retries=1))
    assert node.proxy.reloads == {"settings": 1}


async def test_a_new_port_that_is_taken_leaves_the_old_worker_serving(node, a, b):
    await node.serve(route("app", [a]))
    with socket.create_server((node.ip, 19001)):
        await node.restart_agent(grpc_port=19001)
        await node.serve(route("app", [b]))
        assert "--grpc-port" in node.proxy.warning
        assert (await node.echo("/app"))["replica"] == "b"
    await node.proxy.reload("test")
    assert node.proxy.warning is None
    assert await node.status("/-/healthz", base=f"http://{node.ip}:19001") == 200


async def test_a_config_that_haproxy_refuses_leaves_the_old_worker_serving(node, a, b):
    await node.serve(route("app", [a]))
    before = workers(node)
    await node.restart_agent(max_connections=2_000_000_000)
    await node.serve(route("app", [b]))
    assert "HAProxy" in node.proxy.warning
    assert (await node.echo("/app"))["replica"] == "b"
    await until(lambda: workers(node) == before)


async def test_drift_is_repaired_and_a_faithful_worker_left_alone(node, a, b, monkeypatch):
    monkeypatch.setattr(proxy_module, "AUDIT_INTERVAL_S", 0)
    monkeypatch.setattr(proxy_module, "UPKEEP_SHARE", 1000)
    await node.serve(route("app", [a]), route("other", [b]))
    await node.admin.ask(
        [
            "set server http_main_1/a state maint",
            "del map routes.map /other/",
            "add map routes.map /stray/ other/http",
        ]
    )
    assert [await node.status(path) for path in ("/app", "/other", "/stray")] == [503, 404, 200]
    await node.proxy.maintain()
    assert [await node.status(path) for path in ("/app", "/other", "/stray")] == [200, 200, 404]
    assert node.proxy.reloads == {}


async def test_a_refused_command_is_put_right_within_the_sync(node, a, b):
    await node.serve(route("app", [a]))
    await node.admin.ask([f"add server http_main_1/b {a.address}"])
    await node.serve(route("app", [b]))
    assert (await node.echo("/app"))["replica"] == "b"


async def test_files_follow_the_live_state_for_a_reload_by_hand(node, a, b):
    await node.serve(route("app", [a]))
    await node.serve(route("app", [b]), route("new", [a]))
    await node.proxy.maintain()
    before = workers(node)
    os.kill(node.proxy.pid, signal.SIGUSR2)
    await until(lambda: not set(before) & set(workers(node)))
    assert (await node.echo("/app"))["replica"] == "b"
    assert (await node.echo("/new"))["replica"] == "a"
    await node.serve(route("app", [a]))
    assert (await node.echo("/app"))["replica"] == "a"


async def test_stop_lets_a_request_end_and_leaves_no_process(node, a):
    await node.serve(route("app", [a]))
    processes = [psutil.Process(pid) for pid in (node.proxy.pid, *workers(node))]
    slow = node.begin("/app/wait")
    await until(lambda: a.running)
    stopping = asyncio.create_task(node.proxy.stop())
    await until(
        lambda: (
            "topping" in (node.directory / "haproxy.log").read_text()
            or "stopped" in (node.directory / "haproxy.log").read_text()
        )
    )
    a.gate.set()
    await stopping
    assert (await slow).status == 200
    assert node.proxy.pid is None and not node.notified.is_set()
    await until(lambda: not any(p.is_running() and p.status() != "zombie" for p in processes))
    with pytest.raises(aiohttp.ClientConnectionError):
        await node.fetch("/app")


async def test_a_frozen_worker_is_an_error_and_can_be_killed(node, a, monkeypatch):
    await node.serve(route("app", [a]))
    worker = psutil.Process(workers(node)[0])
    worker.send_signal(signal.SIGSTOP)
    await until(lambda: worker.status() == "stopped")
    with monkeypatch.context() as patch:
        patch.setattr("towpath.haproxy.admin.SILENCE_S", 0.2)
        with pytest.raises(ProxyError, match="Cannot reach HAProxy"):
            await node.serve(route("new", [a]))
    await node.proxy.stop(kill=True)
    await node.serve()
    assert await node.status("/new") == 200


async def test_a_frozen_master_does_not_hide_a_worker_that_serves(node, a):
    await node.serve(route("app", [a]))
    os.kill(node.proxy.pid, signal.SIGSTOP)
    await until(lambda: psutil.Process(node.proxy.pid).status() == "stopped")
    await node.echo("/app")
    assert (await node.proxy.sample()).arrived == 1


async def test_asking_a_worker_as_it_exits_leaves_the_master_answering(node, a, monkeypatch):
    monkeypatch.setattr("towpath.haproxy.admin.SILENCE_S", 1)  # HAProxy 3 may drop one question.
    await node.serve(route("app", [a]))
    for _ in range(5):
        a.gate.clear()
        slow = node.begin("/app/wait", headers={"connection": "close"})
        await until(lambda: a.running)
        (old,) = workers(node)
        await node.proxy.reload("test")
        a.gate.set()
        while old in workers(node):
            with suppress(ProxyError):
                await node.admin.ask_worker(old, ["show info"])
        assert (await slow).status == 200
        await until(lambda: len(psutil.Process(node.proxy.pid).net_connections("unix")) <= 8)


async def test_a_master_that_accepts_no_connection_is_reloaded_with_the_latest_routes(
    node, a, b, monkeypatch
):
    await node.serve(route("app", [a]))
    await node.serve(route("app", [b]))
    monkeypatch.setattr("towpath.haproxy.admin.SILENCE_S", 1)
    monkeypatch.setattr("towpath.haproxy.processes.process.STUCK_S", 0)
    with ExitStack() as stack, short_socket_path(node.directory, "master.sock") as path:
        for _ in range(10):
            stack.enter_context(socket.socket(socket.AF_UNIX)).connect(path)
        before = workers(node)
        async with load(node, "/app") as outcomes:
            with pytest.raises(ProxyError, match="Cannot reach HAProxy"):
                await node.proxy.sample()
            await until(lambda: {*workers(node)} - {*before})
            monkeypatch.undo()

            async def sampled():
                with suppress(ProxyError):
                    return await node.proxy.sample()

            await until(sampled)
    assert (set(outcomes), a.seen, node.proxy.reloads) == ({200}, [], {"repair": 1})


async def test_a_busy_port_is_named_with_its_flag(node):
    with socket.create_server((node.ip, 18000)), pytest.raises(ProxyError, match="--http-port"):
        node.proxy.preflight()


@pytest.mark.parametrize(
    ("output", "complaint"),
    [
        (None, "Cannot find"),
        ("hello", "is not HAProxy"),
        ("HAProxy version 2.4.1 +LUA +OPENSSL", "too old"),
        ("HAProxy version 3.0.1 -LUA +OPENSSL", "without USE_LUA"),
    ],
)
async def test_an_unfit_program_is_explained(new_node, tmp_path, output, complaint):
    program = tmp_path / "program"
    if output:
        program.write_text(f"#!/bin/sh\necho '{output}'\n")
        program.chmod(0o755)
    with pytest.raises(ProxyError, match=complaint):
        new_node(haproxy_binary=str(program)).proxy.preflight()


async def test_an_old_worker_may_exit_before_it_is_first_read(node, a, monkeypatch):
    await node.serve(route("app", [a]))
    (old,) = workers(node)
    follow = Workers.follow

    async def follow_late(self, processes):
        await until(lambda: old not in workers(node))
        return await follow(self, replace(processes, old=[old]))

    monkeypatch.setattr(Workers, "follow", follow_late)
    await node.proxy.reload("test")
    assert await node.status("/app") == 200

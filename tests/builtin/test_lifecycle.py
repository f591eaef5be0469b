import asyncio
import os
import socket

import aiohttp
import pytest

from tests.builtin.rig import KEYS, until
from towpath.system.network import try_bind
from towpath.wire.proxy import ProxyError
from towpath.wire.targets import GROUP_HEADER, KEY_HEADER, PIN_HEADER, REFUSED_HEADER


async def health(rig):
    public, peer = await rig.ask("/-/healthz"), await rig.ask(f"{rig.peer_url}/-/healthz")
    assert (public.status, await public.text()) == (peer.status, await peer.text())
    return public.status, await public.text()


async def test_before_the_first_sync_everything_is_a_503(rig):
    await rig.configure(synced=False)
    assert (await health(rig))[0] == 503
    assert [(await rig.ask(path)).status for path in ("/app", "/-/routes")] == [503, 503]
    await rig.configure()
    assert await health(rig) == (200, "success")
    assert (await rig.proxy.sample()).arrived == 0


async def test_a_draining_proxy_fails_its_health_serves_on_and_closes_connections(rig):
    replica = await rig.replica()
    await rig.serve(replica)
    earlier = rig.begin("/app/wait")
    await until(lambda: replica.seen)
    await rig.configure(draining=True)
    replica.release.set()
    assert (await health(rig))[0] == 503
    for response in (await earlier, await rig.ask()):
        assert (response.status, response.headers["connection"]) == (200, "close")
    await rig.configure()
    assert (await health(rig))[0] == 200
    assert "connection" not in (await rig.ask()).headers


async def test_a_removed_target_is_busy_until_its_streams_end(rig):
    old, new = await rig.replica("old"), await rig.replica("new")
    await rig.serve(old)
    async with rig.client.ws_connect("/app/ws") as websocket:
        assert not (await rig.proxy.sample()).busy
        await rig.serve(new)
        assert (await rig.echo())["name"] == "new"
        await rig.remove()
        await rig.proxy.reload("forced")
        sample = await rig.proxy.sample()
        assert sample.busy == sample.known == {old.target.address}
        assert sample.groups["app/http"].targets["old"].running == 1
        await websocket.send_str("still here")
        assert await websocket.receive_str() == "still here"
    await rig.sample_when(lambda sample: not sample.busy and not sample.known)


async def test_replicas_that_die_as_soon_as_they_are_let_go_fail_no_request(rig):
    current, statuses, swapping = await rig.replica("0"), [], True
    await rig.serve(current)

    async def load():
        while swapping:
            statuses.append((await rig.ask(method="POST", data=b"x")).status)

    clients = asyncio.gather(*(load() for _ in range(8)))
    try:
        for number in range(1, 20):
            await until(lambda replica=current: replica.seen)
            old, current = current, await rig.replica(str(number))
            await rig.serve(current)
            await rig.sample_when(lambda sample: not sample.busy)
            old.hangs_up = True
    finally:
        swapping = False
        await clients
    assert set(statuses) == {200}


async def test_the_peer_port_serves_no_app(rig):
    replica = await rig.replica()
    await rig.serve(replica)
    group = {GROUP_HEADER: "app/http"}
    for headers in ({}, group | {KEY_HEADER: KEYS.peer}, group | {PIN_HEADER: "0" * 32}):
        response = await rig.ask(f"{rig.peer_url}/app", headers=headers)
        assert response.status == 503
        assert REFUSED_HEADER in response.headers
    assert not replica.seen


@pytest.mark.parametrize(("port", "flag"), [(8000, "--http-port"), (7402, "--peer-port")])
async def test_a_busy_port_is_named_with_its_flag(rig, port, flag):
    with socket.create_server((rig.ip, port)):
        with pytest.raises(ProxyError, match=f"{rig.ip}:{port}.*{flag}"):
            rig.proxy.preflight()
        with pytest.raises(ProxyError, match=flag):
            await rig.configure()
        assert rig.proxy.pid is None
    await rig.configure()
    rig.proxy.preflight()
    assert rig.proxy.pid == os.getpid()


async def test_a_stop_lets_a_request_end_and_a_sync_starts_it_again(rig):
    replica = await rig.replica()
    await rig.serve(replica)
    request = rig.begin("/app/wait")
    await until(lambda: replica.seen)
    stopping = asyncio.create_task(rig.proxy.stop())
    await until(lambda: rig.proxy.pid is None)
    replica.release.set()
    assert (await request).status == 200
    await stopping
    assert [try_bind(rig.ip, port) for port in (8000, 7402)] == [8000, 7402]
    await rig.configure()
    assert (await rig.ask()).status == 200


async def test_a_kill_ends_streams_and_held_requests(rig):
    await rig.serve(await rig.replica())
    await rig.serve(app="cold", route="/cold", hold_s=60)
    held = rig.begin("/cold")
    async with rig.client.ws_connect("/app/ws") as websocket:
        await rig.sample_when(lambda sample: sample.active == 2)
        await rig.proxy.stop(kill=True)
        assert (await websocket.receive(timeout=30)).type is aiohttp.WSMsgType.CLOSED
    with pytest.raises(aiohttp.ClientConnectionError):
        await held

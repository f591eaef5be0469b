"""A check's deadline is the proxy's time to answer, and not the controller's time to listen."""

import asyncio
import time
from types import SimpleNamespace

import aiohttp
import pytest

from towpath.controller.loop.checks import Checks

INTERVAL_S = 0.05


async def overload():
    while True:
        time.sleep(INTERVAL_S)
        await asyncio.sleep(0)


@pytest.mark.parametrize("expected", ["ready", "silent"])
async def test_an_overloaded_controller_blames_only_a_proxy_that_does_not_answer(expected):
    async def proxy(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        if expected == "ready":
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
        else:
            await reader.read()
        writer.close()

    settings = SimpleNamespace(proxy_check_interval=INTERVAL_S)
    leader = SimpleNamespace(state=SimpleNamespace(settings=settings))
    async with (
        await asyncio.start_server(proxy, "127.0.0.1", 0) as server,
        aiohttp.ClientSession() as session,
        asyncio.TaskGroup() as tasks,
    ):
        node = SimpleNamespace(peer_address=f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
        busy = tasks.create_task(overload())
        answer = await Checks(leader, session, tasks)._ask(node)
        busy.cancel()
    assert answer == expected

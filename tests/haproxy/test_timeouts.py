"""An app's own `request_timeout` replaces the cluster's, whether it is shorter or longer."""

from contextlib import suppress

import aiohttp
import pytest

from tests.haproxy.rig import route, until


@pytest.fixture(params=["plain", "through Lua", "limited"])
def fields(request):
    return lambda node: {
        "plain": {},
        "through Lua": {"balance": "local_first"},
        "limited": {"max_ongoing_requests": 5, "home": node.peer},
    }[request.param]


async def test_a_shorter_one_ends_that_apps_requests_alone(node, a, b, fields):
    await node.serve(route("app", [a], **fields(node)), route("other", [b]))
    other = node.begin("/other/wait")
    await node.serve(route("app", [a], request_timeout_s=0.2, **fields(node)))
    assert await node.status("/app/wait", "POST") == 504

    async def opened():
        with suppress(aiohttp.WSServerHandshakeError):  # The handshake must beat the timeout too.
            return await node.session.ws_connect(f"{node.url}/app/ws")

    async with await until(opened) as websocket:
        assert (await websocket.receive(timeout=20)).type is not aiohttp.WSMsgType.TEXT
    b.gate.set()
    assert (await other).status == 200
    assert not node.proxy.reloads


async def test_a_longer_one_outlasts_the_clusters(new_node, a, b, fields):
    node = new_node({"request_timeout": 0.5})
    await node.serve(route("app", [a], request_timeout_s=60, **fields(node)), route("other", [b]))
    async with node.session.ws_connect(f"{node.url}/app/ws") as websocket:
        waiting, stream = node.begin("/app/wait"), node.begin("/app/events")
        await until(lambda: a.running == 3)
        for _ in range(2):
            assert await node.status("/other/wait", "POST") == 504
        await websocket.send_str("still here")
        assert await websocket.receive_str() == "still here"
    a.gate.set()
    assert (await waiting).status == 200
    assert await (await stream).text() == "first\nlast\n"

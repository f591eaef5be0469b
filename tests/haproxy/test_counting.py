"""Every request that is in the proxy must show in a sample, or a drain would not wait for it."""

import asyncio
import socket
import struct
from contextlib import suppress

import aiohttp
import pytest

from tests.haproxy.rig import is_haproxy_2_6, route, until

GROUP = "app/http"
HALF_A_REQUEST = "POST /app HTTP/1.1\r\nhost: x\r\ncontent-length: 2\r\n\r\n{"


@pytest.mark.parametrize("reloaded", [False, True])
@pytest.mark.parametrize("why", ["limit", "model"])
async def test_a_request_whose_body_is_awaited_counts_as_waiting(node, a, why, reloaded):
    limit = {"max_ongoing_requests": 1, "home": node.peer}
    await node.serve(route("app", [a], **limit if why == "limit" else {"balance": "model"}))
    with node.raw(HALF_A_REQUEST) as finishing:
        with node.raw(HALF_A_REQUEST):
            await node.waiting(GROUP, 2)
            if reloaded:
                await node.proxy.reload("test")
            for _ in range(3):
                assert (await node.proxy.sample()).active == 2
        await node.waiting(GROUP, 1)
        finishing.sendall(b"}")
        assert (await asyncio.to_thread(finishing.recv, 12)).endswith(b" 200")
        await node.sampled(lambda sample: not sample.active)


def stalled_download(node, path):
    """An HTTP/2 client whose flow-control window is 0, so it takes none of the reply's body."""

    def frame(kind, flags, stream, payload):
        return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload

    no_window = frame(4, 0, 0, bytes([0, 4, 0, 0, 0, 0]))
    get = frame(1, 5, 1, bytes([0x82, 0x86, 4, len(path)]) + path.encode() + b"\x01\x01x")
    connection = node.raw("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
    connection.sendall(no_window + get)
    return connection


@pytest.mark.parametrize("hop", ["home", "successor"])
async def test_a_reply_counts_until_its_last_hop_has_passed_it_on(node, a, hop):
    """The socket between two hops buffers the end of a reply, so the inner hop finishes first."""
    if is_haproxy_2_6():
        pytest.skip("Only HTTP/2 can stall a reply at its last byte, and HAProxy 2.6 refuses it.")
    limit = {"max_ongoing_requests": 1, "home": node.peer} if hop == "home" else {}
    await node.serve(route("app", hold_s=60, **limit))
    with stalled_download(node, "/app/large"):
        await node.waiting(GROUP, 1)
        if hop == "successor":
            await node.proxy.reload("test")
        await node.serve(route("app", [a], **limit))
        await until(lambda: a.seen)
        await node.sampled(lambda sample: not sample.groups)
        for _ in range(3):
            assert (await node.proxy.sample()).active == 1
    await node.sampled(lambda sample: not sample.active)


@pytest.mark.parametrize("limited", [False, True])
async def test_a_request_that_is_dropped_on_a_kept_connection_is_its_replicas_error(
    node, a, b, limited
):
    limit = {"max_ongoing_requests": 4, "home": node.peer} if limited else {}
    await node.serve(route("app", [a, b], **limit))
    for _ in range(6):
        async with node.session.post(f"{node.url}/app") as kept:
            await kept.read()
        with suppress(aiohttp.ClientError):
            (await node.session.post(f"{node.url}/app/drop")).release()

    targets = (await node.proxy.sample()).groups[GROUP].targets
    assert [targets[each.id].errors for each in (a, b)] == [e.seen.count("/drop") for e in (a, b)]


@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize("length", [0, 100])
async def test_a_client_that_leaves_is_no_error_of_its_replica(node, a, length, reset):
    await node.serve(route("app", [a]))
    with node.raw("GET /app HTTP/1.1\r\nhost: x\r\n\r\n") as kept:
        await asyncio.to_thread(kept.recv, 4096)
        kept.sendall(b"POST /app/wait HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % length)
        kept.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
        await until(lambda: a.running)

    errors = 0
    while GROUP in (sample := await node.proxy.sample()).groups:
        errors += sum(each.errors for each in sample.groups[GROUP].targets.values())
    assert errors == 0


async def test_a_removed_target_with_only_a_websocket_is_told_apart(node, a, b):
    await node.serve(route("app", [a]))
    async with node.session.ws_connect(f"{node.url}/app/ws"):
        request = await node.session.get(f"{node.url}/app/events")
        await node.serve(route("app", [b]))
        sample = await node.proxy.sample()
        assert a.address in sample.busy & sample.requested

        a.gate.set()
        await request.read()
        await node.sampled(lambda sample: a.address in sample.busy - sample.requested)

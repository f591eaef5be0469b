import asyncio
import hashlib
import random

import aiohttp
import pytest
from aiohttp import web

from tests.builtin.rig import until

MEGABYTE = random.Random(1).randbytes(2**20)


@pytest.fixture
async def replica(rig):
    replica = await rig.replica()
    await rig.serve(replica)
    return replica


async def test_an_event_arrives_before_its_stream_ends(rig, replica):
    async with rig.client.get("/app/events") as response:
        assert await response.content.readline() == b"first\n"
        replica.release.set()
        assert await response.read() == b"last\n"


@pytest.mark.parametrize("headers", [{}, {"content-length": str(20 * 2**20)}])
async def test_an_upload_arrives_while_it_is_sent(rig, replica, headers):
    async def body():
        for sent in range(20):
            await until(lambda sent=sent: replica.received == sent * 2**20)
            yield MEGABYTE

    reply = await rig.echo(method="POST", data=body(), headers=headers)
    assert reply["sha256"] == hashlib.sha256(MEGABYTE * 20).hexdigest()


async def test_a_client_that_expects_100_gets_it(rig, replica):
    reply = await rig.echo(method="PUT", data=b"body", expect100=True)
    assert reply["sha256"] == hashlib.sha256(b"body").hexdigest()


async def test_a_reply_cut_short_does_not_look_complete(rig, replica):
    async with rig.client.get("/app/events") as response:
        await response.content.readline()
        replica.seen[0].transport.abort()
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()
    assert len(replica.seen) == 1


async def test_a_client_that_leaves_is_seen_to_leave_by_the_replica(rig, replica):
    async with rig.client.get("/app/events") as response:
        await response.content.readline()
        response.close()
    await until(lambda: replica.seen[0].transport is None)
    await rig.sample_when(lambda sample: not sample.active)


async def test_an_http_1_0_client_gets_a_stream_that_ends_with_a_close(rig, replica):
    replica.release.set()
    async with rig.raw(b"GET /app/events HTTP/1.0\r\nConnection: keep-alive\r\n\r\n") as (
        reader,
        _,
    ):
        assert (await asyncio.wait_for(reader.read(), 30)).endswith(b"\r\n\r\nfirst\nlast\n")


async def test_a_websocket_keeps_its_protocol_messages_and_close_code(rig, replica):
    async with rig.client.ws_connect("/app/ws", protocols=["chat"], compress=15) as socket:
        assert (socket.protocol, socket.compress) == ("chat", 15)
        await socket.send_str("héllo")
        await socket.send_bytes(MEGABYTE)
        assert await socket.receive_str() == "héllo"
        assert await socket.receive_bytes() == MEGABYTE
        await socket.send_str("bye")
        closing = await socket.receive()
        assert (closing.data, closing.extra) == (4001, "as asked")
    await rig.sample_when(lambda sample: not sample.active)


async def test_a_websocket_ends_when_its_replica_dies(rig, replica):
    async with rig.client.ws_connect("/app/ws") as socket:
        replica.seen[0].transport.abort()
        assert (await socket.receive(timeout=30)).type is aiohttp.WSMsgType.CLOSED


async def test_a_refused_websocket_gets_the_replicas_own_answer(rig, replica):
    async def refuse(request):
        return web.Response(status=403)

    replica.answer = refuse
    with pytest.raises(aiohttp.WSServerHandshakeError) as refusal:
        await rig.client.ws_connect("/app/ws")
    assert refusal.value.status == 403


@pytest.mark.parametrize("upgrade", [b"", b"Connection: upgrade\r\nUpgrade: websocket\r\n"])
async def test_a_client_that_stops_reading_stalls_the_replica_and_loses_nothing(
    rig, replica, upgrade
):
    stalled, total = asyncio.Event(), 100

    async def flood(request):
        response = web.StreamResponse(headers={"content-length": str(total * 2**20)})
        if upgrade:
            headers = {"connection": "upgrade", "upgrade": "websocket"}
            response = web.StreamResponse(status=101, headers=headers)
        response.force_close()
        await response.prepare(request)
        for _ in range(total):
            write = asyncio.create_task(response.write(MEGABYTE))
            if not (await asyncio.wait([write], timeout=0.3))[0]:
                stalled.set()
            await write
        return response

    replica.answer = flood
    async with rig.raw(b"GET /app HTTP/1.1\r\nHost: h\r\n%b\r\n" % upgrade) as (reader, _):
        await asyncio.wait_for(stalled.wait(), 30)
        await reader.readuntil(b"\r\n\r\n")
        for _ in range(total):
            assert await reader.readexactly(2**20) == MEGABYTE


async def test_only_silence_times_out(rig, replica):
    await rig.configure(request_timeout=1)
    silent = rig.begin("/app/wait")
    async with rig.client.ws_connect("/app/ws") as socket:
        while not silent.done():
            await socket.send_str("still here")
            await socket.receive_str()
        assert silent.result().status == 504
        await socket.send_str("outlived it")
        assert await socket.receive_str() == "outlived it"
        assert (await socket.receive(timeout=30)).type is aiohttp.WSMsgType.CLOSED
    assert len(replica.seen) == 2


async def test_an_upload_cut_short_does_not_look_complete(rig, replica):
    head = b"POST /app HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n"
    async with rig.raw(head + b"4\r\nhalf\r\n"):
        await until(lambda: replica.received == 4)
    await until(lambda: replica.seen[0].transport is None)
    assert not replica.seen[0].content.is_eof()


async def test_a_replica_can_refuse_an_upload_before_its_end(rig, replica):
    async def refuse(request):
        return web.Response(status=413)

    replica.answer = refuse
    head = b"POST /app HTTP/1.1\r\nHost: h\r\nContent-Length: 1000000\r\n\r\n"
    async with rig.raw(head + b"start") as (reader, _):
        assert b" 413 " in await reader.readline()
    replica.answer = None
    assert (await rig.echo("/app/next"))["path"] == "/next"

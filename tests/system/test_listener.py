"""A listener closes silent connections, and keeps to its share of the descriptors."""

import asyncio
import socket
import ssl
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress

import pytest
from aiohttp import web

from tests.builtin.rig import until
from tests.harness.web import UNVERIFIED
from towpath.controller.security.authority import issue, new_authority
from towpath.system.descriptors import file_limit
from towpath.system.handshakes import PER_TURN
from towpath.system.listener import Listener, Timeouts
from towpath.system.tls import server_context

REQUEST = b"GET /%s HTTP/1.1\r\nhost: x\r\n\r\n"
PATIENT = Timeouts(first_request_s=600, keep_alive_s=600)


class Served:
    """`/wait` is answered once the gate opens."""

    def __init__(self, stack):
        self.gate, self.waiting, self._stack = asyncio.Event(), 0, stack

    def listen(self, most=100, timeouts=PATIENT, tls=None):
        sock, server = socket.create_server(("127.0.0.1", 0)), web.Server(self._handle)
        self.address = sock.getsockname()
        share = (most + 0.5) / file_limit()
        listener = Listener(sock, server, share=share, tls=tls, timeouts=lambda: timeouts)
        self._stack.push_async_callback(server.shutdown, 0.1)
        self._stack.push_async_callback(listener.close)

    async def connect(self, data=b""):
        reader, writer = await asyncio.open_connection(*self.address)
        self._stack.callback(writer.close)
        writer.write(data)
        return reader

    async def _handle(self, request):
        if request.path == "/wait":
            self.waiting += 1
            await self.gate.wait()
        return web.Response(status=204)


@pytest.fixture
async def served():
    async with AsyncExitStack() as stack:
        yield Served(stack)


async def answered(reader):
    return b" 204 " in await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 30)


async def closed(reader):
    return await asyncio.wait_for(reader.read(), 30) == b""


async def test_silent_and_idle_connections_time_out_and_a_slow_request_does_not(served):
    served.listen(timeouts=Timeouts(first_request_s=1, keep_alive_s=1.2))
    slow, idle = await served.connect(REQUEST % b"wait"), await served.connect(REQUEST % b"")
    silent, halting = await served.connect(), await served.connect(b"GET / HTTP/1.1\r\nho")
    assert await answered(idle)
    for reader in (silent, halting, idle):
        assert await closed(reader)
    served.gate.set()
    assert await answered(slow)


async def test_a_connection_that_never_begins_its_tls_handshake_times_out(served):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    served.listen(most=1, timeouts=Timeouts(first_request_s=0.1), tls=lambda: tls)
    for _ in range(2):
        assert await closed(await served.connect())


async def test_at_the_limit_idle_connections_make_room_and_requests_are_left_alone(served):
    served.listen(most=4)
    running = await served.connect(REQUEST % b"wait")
    used = await served.connect(REQUEST % b"")
    assert await answered(used)
    silent = [await served.connect() for _ in range(8)]
    assert await answered(await served.connect(REQUEST % b""))
    for reader in (used, *silent[:6]):
        assert await closed(reader)
    assert not any(reader.at_eof() for reader in silent[6:])
    served.gate.set()
    assert await answered(running)


async def test_when_every_connection_has_a_request_the_next_waits_its_turn(served):
    served.listen(most=2)
    readers = [await served.connect(REQUEST % b"wait") for _ in range(3)]
    await until(lambda: served.waiting >= 2)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(until(lambda: served.waiting == 3), 0.5)
    served.gate.set()
    assert [await answered(reader) for reader in readers] == [True] * 3


async def test_a_crowd_shakes_hands_a_few_at_a_time_and_those_who_left_cost_nothing(served):
    now, turn, begun = time.time(), 0, Counter()
    context = server_context(issue(new_authority("c", now), "c", "c", ["localhost"], now))

    def begin():
        begun[turn] += 1
        return context

    def say_hello():
        sock, hello = socket.create_connection(served.address), ssl.MemoryBIO()
        with suppress(ssl.SSLWantReadError):
            UNVERIFIED.wrap_bio(ssl.MemoryBIO(), hello).do_handshake()
        sock.sendall(hello.read())
        return sock

    served.listen(most=10 * PER_TURN, tls=begin)
    for _ in range(3 * PER_TURN):
        say_hello().close()
    crowd = [say_hello() for _ in range(3 * PER_TURN)]
    for sock in crowd:
        sock.setblocking(False)
    async with asyncio.timeout(30):
        while begun.total() < len(crowd):
            turn += 1
            await asyncio.sleep(0)
        for sock in crowd:  # None finishes its handshake, and each is answered all the same.
            with sock:
                assert await asyncio.get_running_loop().sock_recv(sock, 1)
    assert begun.total() == len(crowd)
    assert max(begun.values()) <= PER_TURN

"""One client, or one badly configured app, does not hurt the others."""

import asyncio
import json
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import psutil
import pytest

from tests.haproxy.rig import BINARY, route, until
from towpath.haproxy.processes.program import find_program
from towpath.wire.request_limits import MAX_HEADERS, MAX_HOPS
from towpath.wire.targets import Target

KIB = 2**10


def target_at(ip, port):
    return SimpleNamespace(id="static", target=Target(ip=ip, port=port))


async def exchange(node, request):
    """The status and the rest of the reply to exactly these bytes."""
    reader, writer = await asyncio.open_connection(node.ip, 18000)
    try:
        writer.write(request.encode())
        reply = (await asyncio.wait_for(reader.read(2**16), 20)).decode()
    finally:
        writer.close()
    return int(reply.split()[1]), reply


def request_with(path, *, headers=1, size=0):
    """A request with this many headers. With `size`, a cookie pads its head to that many bytes."""
    head = f"GET {path} HTTP/1.1\r\nhost: x\r\n"
    head += "".join(f"h{n}: a, b\r\n" for n in range(headers - 1))
    if size:
        head += "cookie: ".ljust(size - len(head) - 4, "c") + "\r\n"
    return head + "\r\n"


@pytest.fixture
async def lenient():
    """A target that answers 200 to a head of any size."""

    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        yield target_at(*server.sockets[0].getsockname())


async def test_a_full_public_port_leaves_room_for_checks_and_other_proxies(new_node, a):
    home, other = new_node(max_connections=20), new_node()
    limited = route("app", [a], max_ongoing_requests=50, home=home.peer)
    for node in (home, other):
        await node.serve(limited)
    running = [home.begin("/app/wait") for _ in range(15)]
    await until(lambda: a.running == 15)

    with ExitStack() as idle:
        for _ in range(10):
            idle.enter_context(socket.create_connection((home.ip, 18000)))
        late = home.begin("/app")
        async with asyncio.timeout(10):
            assert await home.status("/-/healthz", base=f"http://{home.peer}") == 200
            assert await other.status("/app") == 200
        assert not late.done(), "the limit holds"
    a.gate.set()
    assert {(await each).status for each in [*running, late]} == {200}


async def test_a_prompt_full_of_escapes_costs_about_as_much_as_any_other(new_node, new_replica):
    """HAProxy runs one Lua call at a time, so the time that one takes is a stall for all apps."""
    node = new_node({"buffer_size": "8MiB"}, spare_backends=1)
    replicas = [await new_replica(name, model_ids=[f"ü/{name}"]) for name in "abcd"]
    await node.serve(route("app", replicas, balance="model"))
    (worker,) = psutil.Process(node.proxy.pid).children()

    async def cpu_s(prompt):
        before = sum(worker.cpu_times()[:2])
        for name in "bd":
            body = json.dumps({"prompt": prompt, "model": f"ü/{name}"}).encode()
            headers = {"content-type": "application/json"}
            assert (await node.echo("/app", "POST", data=body, headers=headers))["replica"] == name
        return sum(worker.cpu_times()[:2]) - before

    plain_s = await cpu_s("x" * 7 * 2**20)
    assert await cpu_s("語" * (7 * 2**20 // 6)) < 3 * plain_s


@pytest.mark.parametrize("limited", [False, True], ids=["plain", "limited"])
async def test_a_request_that_loops_is_ended(node, limited):
    limit = {"max_ongoing_requests": 50, "home": node.peer} if limited else {}
    await node.serve(route("app", [target_at(node.ip, 18000)], strip_prefix=False, **limit))
    for method in ("GET", "POST"):
        reply = await asyncio.wait_for(node.fetch("/app", method), 10)
        assert reply.status == 508
        assert "targets" in await reply.text()
    await node.sampled(lambda sample: not sample.active)


async def test_a_grpc_call_that_loops_is_ended(node):
    await node.serve(route("app", [target_at(node.ip, 19000)], protocol="grpc"))
    async with grpc.aio.insecure_channel(node.grpc) as channel:
        with pytest.raises(grpc.aio.AioRpcError) as failure:
            await channel.unary_unary("/a.B/C")(b"", timeout=10)
    assert failure.value.code() is grpc.StatusCode.INTERNAL
    assert "targets" in failure.value.details()


async def test_a_chain_of_proxies_is_no_loop(node, a):
    hop = route("hop", [target_at(node.ip, 18000)])
    await node.serve(hop, route("app", [a]))
    assert await node.status("/hop" * (MAX_HOPS - 1) + "/app") == 200
    assert await node.status("/hop" * MAX_HOPS + "/app") == 508


async def test_plain_and_limited_apps_take_the_same_headers_and_then_say_431(new_node, lenient):
    node = new_node({"trusted_proxies": ["127.0.0.0/8"]})
    limit = {"max_ongoing_requests": 5, "home": node.peer}
    await node.serve(route("plain", [lenient]), route("limited", [lenient], **limit))
    # This proxy passes the requests on to the home proxy, with headers of its own added.
    other = new_node({"trusted_proxies": ["127.0.0.0/8"]})
    await other.serve(route("limited", [lenient], **limit))
    for entry, path in ((node, "/plain"), (node, "/limited"), (other, "/limited")):
        for within in ({"headers": MAX_HEADERS}, {"size": 15_300}, {"size": 16 * KIB}):
            assert (await exchange(entry, request_with(path, **within)))[0] == 200, (path, within)
        too_large = [
            request_with(path, headers=MAX_HEADERS + 1),
            request_with(path, headers=900),
            request_with(path, size=16 * KIB + 50),
            request_with(path, size=22 * KIB),
            request_with(f"{path}?{'q' * 9 * KIB}", size=18 * KIB),
        ]
        for request in too_large:
            status, reply = await exchange(entry, request)
            assert status == 431
            assert "--buffer-size" in reply


async def test_a_head_that_outgrows_even_haproxys_buffer_is_refused(node, lenient):
    await node.serve(route("app", [lenient]))
    status, reply = await exchange(node, request_with("/app", size=25 * KIB))
    if tuple(map(int, find_program(BINARY).version.split(".")[:2])) >= (3, 1):
        assert (status, "--buffer-size" in reply) == (431, True)
    else:
        assert status == 400, "these releases cannot tell it from a malformed request"


async def test_a_held_request_at_the_header_limit_survives_a_reload(node, lenient):
    await node.serve(route("app", hold_s=60))
    request = request_with("/app", headers=MAX_HEADERS - 1, size=16 * KIB)
    held = asyncio.create_task(exchange(node, request))
    await node.waiting("app/http", 1)
    await node.proxy.reload("requested")
    await node.serve(route("app", [lenient]))
    assert (await held)[0] == 200


async def test_a_larger_buffer_size_takes_larger_headers(new_node, lenient):
    node = new_node({"buffer_size": "64KiB"})
    await node.serve(route("app", [lenient], max_ongoing_requests=5, home=node.peer))
    assert (await exchange(node, request_with("/app", size=60 * KIB)))[0] == 200


async def test_haproxy_has_no_warning_about_its_config(node, a):
    await node.serve(route("app", [a]))
    log = (node.directory / "haproxy.log").read_text().splitlines()
    # From 3.4 on, HAProxy warns of being started as root, as it may be here.
    assert not [line for line in log if "WARNING" in line and "as root" not in line]


async def test_a_request_that_is_requeued_has_still_made_only_one_hop(node, a):
    limit = {"max_ongoing_requests": 1, "home": node.peer, "hold_s": 60}
    await node.serve(route("app", [target_at(node.ip, 1)], **limit))
    request = node.begin("/app")
    await node.waiting("app/http", 1)
    await node.serve(route("app", [a], **limit))
    assert (await (await request).json())["headers"]["cdn-loop"] == "towpath"

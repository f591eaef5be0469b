"""Large requests: those that wait in a larger `buffer_size`, and those that a replica refuses."""

import asyncio
import select
import threading
from types import SimpleNamespace

import pytest

from tests.haproxy.rig import BINARY, route, until
from towpath.haproxy.processes.program import find_program
from towpath.wire.targets import Target

SIZE = 900_000


def finishes_reading():
    """HAProxy 2.6 closes on a client that still sends, which may then miss the reply."""
    return int(find_program(BINARY).version.split(".")[0]) >= 3


@pytest.fixture
def node(new_node):
    return new_node({"buffer_size": "1MiB"})


@pytest.mark.parametrize("queued", [False, True], ids=["held", "queued"])
async def test_one_whose_client_has_gone_reaches_no_replica(node, a, queued):
    limit = {"max_ongoing_requests": 1, "home": node.peer, "hold_s": 60}
    await node.serve(route("app", [a] if queued else [], **limit))
    wanted = [node.begin("/app/wait", data=b"x" * SIZE)]
    await node.sampled(lambda sample: sample.active == 1 and (a.running or not queued))
    head = f"POST /app/abandoned HTTP/1.1\r\nhost: x\r\ncontent-length: {SIZE}\r\n\r\n"
    with await asyncio.to_thread(node.raw, head + "x" * SIZE):
        await node.waiting("app/http", 2 - queued)
    await node.waiting("app/http", 1 - queued)
    await node.serve(route("app", [a], **limit))
    await until(lambda: a.running)
    a.gate.set()
    wanted.append(node.begin("/app/last", data=b"x" * SIZE))
    assert [(await (await each).json())["size"] for each in wanted] == [SIZE, SIZE]
    assert a.seen == ["/wait", "/last"]


async def test_the_model_is_found_behind_a_long_prompt(node, new_replica):
    replicas = [await new_replica(name, model_ids=[f"org/{name}"]) for name in "abcd"]
    await node.serve(route("app", replicas, balance="model"))
    for name in "abcd" * 2:
        body = {"prompt": "word\n" * (SIZE // 6), "model": f"org/{name}"}
        assert (await node.echo("/app", "POST", json=body))["replica"] == name


@pytest.mark.parametrize("why", ["limit", "model"])
async def test_one_whose_body_is_awaited_follows_its_route(new_node, a, b, why):
    node = new_node({"queue_timeout": 0.2})
    fields = {"balance": "model"}
    if why == "limit":
        fields = {"max_ongoing_requests": 1, "home": node.peer}
    await node.serve(route("app", [a], **fields), route("clock", hold_s=0.5))
    with node.raw("POST /app HTTP/1.1\r\nhost: x\r\ncontent-length: 2\r\n\r\n{") as connection:
        assert await node.status("/clock") == 503
        await node.serve(route("app", hold_s=60, **fields))
        connection.sendall(b"}")
        await node.waiting("app/http", 1)
        await node.serve(route("app", [b], **fields))
        assert (await asyncio.to_thread(connection.recv, 12)).endswith(b" 200")
    assert (a.seen, b.seen) == ([], ["/"])


async def test_curl_sees_the_413_of_a_replica_that_closes_during_the_upload(new_node, tmp_path):
    async def refuse(reader, writer):
        if await reader.read(2**10):
            writer.write(b"HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n")
        writer.close()

    expect = "Expect:" if finishes_reading() else "Expect: 100-continue"
    (tmp_path / "upload").write_bytes(bytes(20_000_000))
    node = new_node()
    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as server:
        target = Target(ip="127.0.0.1", port=server.sockets[0].getsockname()[1])
        await node.serve(route("app", [SimpleNamespace(id="a", target=target)]))
        curl = await asyncio.create_subprocess_exec(
            *("curl", "-s", "--noproxy", "*", "--expect100-timeout", "60", "-H", expect),
            *("-w", "%{http_code} ", "-T", tmp_path / "upload", f"{node.url}/app/[1-20]"),
            stdout=asyncio.subprocess.PIPE,
        )
        assert (await curl.communicate())[0].split() == [b"413"] * 20


@pytest.mark.parametrize(("cause", "status"), [("hold ends", b"503"), ("replica dies", b"502")])
async def test_a_client_that_reads_only_after_its_upload_never_hangs(new_node, cause, status):
    async def die_without_reading(reader, writer):
        if await reader.readline():
            await until(stalled.is_set)
        writer.transport.abort()

    def upload():
        body = memoryview(bytes(64_000_000))
        head = f"POST /app HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
        with node.raw(head) as client:
            try:
                while body and select.select([], [client], [], 0.3)[1]:
                    body = body[client.send(body) :]
                stalled.set()
                client.sendall(body)
                return client.recv(1024).split()[1]
            except ConnectionError:
                return "closed"

    node, stalled = new_node(), threading.Event()
    async with await asyncio.start_server(die_without_reading, "127.0.0.1", 0) as server:
        target = Target(ip="127.0.0.1", port=server.sockets[0].getsockname()[1])
        replicas = [SimpleNamespace(id="a", target=target)] if cause == "replica dies" else []
        await node.serve(route("app", replicas, hold_s=1))
        assert await asyncio.to_thread(upload) == (status if finishes_reading() else "closed")

"""Long, large and slow exchanges."""

import os
import random
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest

from tests.harness import web
from tests.harness.apps import http_app
from tests.harness.traffic.streams import EventStream, WebSocket

PEER_PORT_APP = """
async def app(scope, receive, send):
    while (await receive()).get("more_body"):
        pass
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b"%d" % scope["client"][1]})
"""


def test_streams_outlive_50_changes_on_one_worker(single):
    single.deploy("chat", http_app())
    (first,) = single.replicas("chat")
    workers, proxy = single.node.haproxy(), single.node.status()["proxy"]
    with EventStream(single.urls, "/chat") as events, WebSocket(single.urls, "/chat") as socket:
        for turn in range(10):
            single.put("chat", http_app(turn // 4, replicas=1 + turn % 3))
            single.put("chat", http_app(turn // 4, route=f"/chat{turn}", balance="local_first"))
            single.deploy("other", http_app(route=f"/other{turn}"))
            single.scale("other", 2)
            single.delete("other")
        single.wait(lambda: first.id not in single.targets("chat"))
    events.assert_clean()
    socket.assert_clean()
    assert events.replica == socket.replica == first.id
    assert single.node.haproxy() == workers
    assert len(workers) == (2 if proxy["kind"] == "haproxy" else 0)
    assert single.node.status()["proxy"] == proxy


def test_an_event_arrives_before_the_next_is_written(single):
    single.deploy("chat", http_app())
    with web.Connection(single.node.url) as connection:
        connection.raw.request("GET", "/chat/sse?count=2&hold")
        response = connection.raw.getresponse()
        assert response.readline() == b"data: 0\n"
        single.replicas("chat")[0].set(holding=False)
        assert response.read() == b"\ndata: 1\n\ndata: end\n\n"


def test_a_client_that_leaves_ends_its_stream_on_the_replica(single):
    single.deploy("chat", http_app())
    (replica,) = single.replicas("chat")
    with EventStream(single.urls, "/chat"), WebSocket(single.urls, "/chat"):
        assert replica.stats()["running"] == 2
    single.wait(lambda: replica.stats()["running"] == 0)


@pytest.mark.parametrize("framing", ["chunked", "sized"])
def test_an_upload_reaches_the_replica_while_it_is_being_sent(single, framing):
    single.deploy("chat", http_app())
    (replica,) = single.replicas("chat")
    start, rest = b"hello", random.Random(1).randbytes(2**20) * 50

    def body():
        yield start
        single.wait(lambda: replica.stats()["received"] == len(start), "the first bytes")
        yield rest

    size = len(start) + len(rest)
    headers = {"Content-Length": str(size)} if framing == "sized" else {}
    told = single.node.post("/chat", body=body(), headers=headers).json
    assert (told["body_size"], told["body_crc"]) == (size, zlib.crc32(start + rest))


def test_a_large_reply_arrives_whole(single):
    single.deploy("chat", http_app())
    assert len(single.node.get("/chat?size=30000000").body) == 30_000_000


async def test_a_websocket_carries_large_binary_messages_and_its_close_code(single):
    single.deploy("chat", http_app())
    message = os.urandom(300_000)
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(f"{single.node.url}/chat/ws") as socket,
    ):
        await socket.send_bytes(message)
        assert await socket.receive_bytes() == message
        await socket.close(code=4001)
        assert socket.close_code == 4001


@pytest.mark.extended
def test_only_request_timeout_cuts_a_slow_reply(cluster, proxy):
    others = ("header_timeout", "keep_alive_timeout", "queue_timeout", "connect_timeout")
    cluster.start(agent={"proxy": proxy}, request_timeout=5, **dict.fromkeys(others, 1))
    cluster.deploy("chat", http_app())
    streams = [kind(cluster.urls, "/chat", interval_s=1.5) for kind in (EventStream, WebSocket)]
    for stream in streams:
        stream.start()
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(cluster.node.post, "/chat?delay=2")
        never = threads.submit(cluster.node.post, "/chat?hold")
    assert (slow.result().status, never.result().status) == (200, 504)
    for stream in streams:
        stream.stop()
        stream.assert_clean()
        assert stream.messages > 1


def test_posts_5_s_apart_never_meet_uvicorn_closing_an_idle_connection(single, tmp_path):
    (tmp_path / "peer_port.py").write_text(PEER_PORT_APP)
    command = f"{sys.executable} -m uvicorn peer_port:app --host $HOST --port $PORT"
    command += " --no-proxy-headers"  # Or it would tell X-Forwarded-For in place of its peer.
    single.deploy("api", {"command": command, "cwd": str(tmp_path), "min_healthy": 0})
    (replica,) = single.replicas("api")
    # Each app has its own pool of connections, so one wait tries many gaps.
    gaps = {f"gap{number}": 4.98 + number * 0.002 for number in range(16)}
    address = f"{replica.node.address}:{replica.port}"
    single.apply({name: {"targets": [address]} for name in gaps})

    def post_twice(name, gap_s):
        with web.Connection(single.node.url) as connection:
            first = connection.request("POST", f"/{name}", body=b"1")
            time.sleep(gap_s)
            return first, connection.request("POST", f"/{name}", body=b"2")

    gaps["api"] = 3  # uvicorn would still take this one on the old connection.
    with ThreadPoolExecutor(len(gaps)) as threads:
        for first, second in threads.map(post_twice, gaps, gaps.values()):
            assert (first.status, second.status) == (200, 200)
            assert first.text != second.text, "the idle connection was used again"

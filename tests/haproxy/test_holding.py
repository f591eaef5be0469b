"""Requests for an app that has no replica yet."""

import asyncio
import re

import aiohttp
import pytest

from tests.haproxy.rig import load, more, route, until
from towpath.haproxy import replies

CROWD = 30
"""Enough held requests that they stop polling."""


def access_log(node):
    return (node.directory / "access.log").read_text()


async def test_a_request_is_held_wakes_the_agent_and_is_served(node, a):
    await node.serve(route("app", hold_s=60))
    held = [node.begin("/app/x", data=b"x" * size) for size in (0, 10, 2**20)]
    await asyncio.wait_for(node.notified.wait(), 20)
    await node.waiting("app/http", 3)
    assert (await node.proxy.sample()).active == 3
    await node.serve(route("app", [a], hold_s=60))
    echoes = [await (await request).json() for request in held]
    assert [(e["path"], e["size"]) for e in echoes] == [("/x", 0), ("/x", 10), ("/x", 2**20)]
    await node.waiting("app/http", 0)


async def test_the_access_log_has_the_wait_for_a_start(node, a):
    await node.serve(route("app", hold_s=60), route("clock", hold_s=0.2))
    held = node.begin("/app/x")
    await node.waiting("app/http", 1)
    assert await node.status("/clock") == 503
    await node.serve(route("app", [a]))
    assert (await held).status == 200
    line = await until(lambda: re.search(r" replica=a .* held_ms=(\d+) ", access_log(node)))
    assert int(line[1]) >= 150


@pytest.mark.parametrize("limited", [False, True])
async def test_a_hold_outlasts_the_other_timeouts(new_node, a, limited):
    short = ("header_timeout", "request_timeout", "queue_timeout", "keep_alive_timeout")
    node = new_node(dict.fromkeys(short, 1))
    limit = {"max_ongoing_requests": 1, "home": node.peer} if limited else {}
    await node.serve(route("app", hold_s=60, **limit), route("clock", hold_s=1.5))
    held = node.begin("/app", data=b"x", headers={"connection": "close"})
    assert await node.status("/clock", headers={"connection": "close"}) == 503
    await node.serve(route("app", [a], **limit))
    assert (await held).status == 200


async def test_held_requests_are_told_at_once_when_the_app_cannot_start_or_goes(node):
    await node.serve(route("app", hold_s=600), route("gone", hold_s=600))
    failing, removed = node.begin("/app"), node.begin("/gone")
    await node.sampled(lambda sample: sample.active == 2)
    await node.serve(route("app", unavailable="It exits with code 1."), without=["gone/http"])
    response = await failing
    assert (response.status, await response.text()) == (503, "It exits with code 1.\n")
    assert response.headers["retry-after"] == "1"
    assert await (await removed).text() == "The app has been removed.\n"


@pytest.mark.parametrize("others", [1, CROWD])
@pytest.mark.parametrize("limited", [False, True])
async def test_a_request_whose_client_has_gone_waits_no_more(node, a, others, limited):
    limit = {"max_ongoing_requests": 100, "home": node.peer} if limited else {}
    await node.serve(route("app", hold_s=60, **limit))
    wanted = [node.begin("/app/wanted") for _ in range(others)]
    with node.raw("POST /app/abandoned HTTP/1.1\r\nhost: x\r\ncontent-length: 1\r\n\r\nx"):
        await node.waiting("app/http", others + 1)
    await node.waiting("app/http", others)
    await node.serve(route("app", [a], **limit))
    await asyncio.gather(*wanted)
    await node.sampled(lambda sample: not sample.active)
    assert a.seen == ["/wanted"] * others


async def test_a_held_request_looks_the_same_to_the_replica(node, a):
    given = {"x-request-id": "same", "host": "app.test:81", "cookie": "a=1; b=2"}

    async def chunks():
        yield b"x" * 100_000

    async def send():
        return await asyncio.gather(
            node.echo("/app/a%2Fb//c?q=%20", headers=given),
            node.echo("/app", "PUT", headers=given, data=b"x"),
            node.echo("/app", "POST", headers=given, data=chunks()),
        )

    await node.serve(route("app", hold_s=60))
    held = asyncio.create_task(send())
    websocket = asyncio.ensure_future(node.session.ws_connect(node.url + "/app/ws"))
    await node.waiting("app/http", 4)
    await node.serve(route("app", [a]))
    assert await held == await send()
    async with await websocket as opened:
        await opened.send_str("hello")
        assert await opened.receive_str() == "hello"
    await until(lambda: access_log(node).count(" replica=a ") == 7)
    assert access_log(node).count("client=127.") == 7


async def test_a_held_request_learns_of_its_replicas_faults(node, a):
    await node.serve(route("app", hold_s=60))
    cut, dropped = node.begin("/app/events?cut"), node.begin("/app/drop")
    await node.waiting("app/http", 2)
    await node.serve(route("app", [a]))
    with pytest.raises(aiohttp.ClientPayloadError):
        await cut
    assert await (await dropped).text() == "The replica sent no valid answer.\n"
    await until(lambda: 'path="/app/drop" status=502' in access_log(node))


async def test_a_held_http_1_0_request_gets_no_chunks(node, a):
    a.gate.set()
    await node.serve(route("app", hold_s=60))
    with node.raw("GET /app/events HTTP/1.0\r\n\r\n") as connection:
        await node.waiting("app/http", 1)
        await node.serve(route("app", [a]))
        reply = b""
        while b"last" not in reply:
            piece = await asyncio.to_thread(connection.recv, 4096)
            assert piece, reply
            reply += piece
    assert reply.endswith(b"\r\n\r\nfirst\nlast\n")


async def test_a_crowd_outlasts_its_wakeup_signals_and_queues_in_order_of_arrival(node, a):
    limit = {"max_ongoing_requests": 1, "home": node.peer}
    await node.serve(route("app", hold_s=60, **limit), route("other", hold_s=60))
    other, held = node.begin("/other"), []
    for number in range(CROWD):
        held.append(node.begin(f"/app/wait?{number:02}"))
        await node.waiting("app/http", len(held))
        await asyncio.sleep(0.005)  # The queue tells arrivals apart by the millisecond.

    async def signals_have_fired():
        (reply,) = await node.admin.ask(["show stat wakeup 1 -1"])
        return replies.activity(reply).get("wakeup", replies.Row()).requests > 4

    async def all_are_queued():
        (reply,) = await node.admin.ask(["show stat -1 2 -1"])
        return sum(rows.total.queued for rows in replies.traffic(reply).values()) == CROWD - 1

    await node.serve(route("other", unavailable="It cannot start."))
    assert (await other).status == 503
    await until(signals_have_fired)
    await node.serve(route("app", [a], **limit))
    await until(all_are_queued)
    a.gate.set()
    await asyncio.gather(*held)
    assert a.seen[1:] == sorted(a.seen[1:])


async def test_a_crowd_is_served_without_its_wakeup_socket(node, a):
    await node.serve(route("app", hold_s=60))
    (node.directory / "wakeup.sock").unlink()
    held = [node.begin("/app") for _ in range(CROWD)]
    await node.waiting("app/http", CROWD)
    await node.serve(route("app", [a]))
    assert {(await request).status for request in held} == {200}


async def test_a_crowds_hold_ends(node):
    await node.serve(route("app", hold_s=0.5))
    held = [node.begin("/app") for _ in range(CROWD)]
    assert {(await request).status for request in held} == {503}


async def test_requests_that_fill_max_connections_are_all_served(new_node, a):
    node = new_node(max_connections=CROWD)
    await node.serve(route("app", hold_s=60))
    held = [node.begin("/app", headers={"connection": "close"}) for _ in range(2 * CROWD)]
    await node.sampled(lambda sample: sample.active >= CROWD // 2)
    await node.serve(route("app", [a]))
    assert {(await request).status for request in held} == {200}


async def test_each_refusal_is_counted_once_even_by_the_next_agent(node):
    async def refusals():
        groups = (await node.proxy.sample()).groups
        return groups["app/http"].responses["5xx"] if groups else 0

    await node.serve(route("app", unavailable="It cannot start."))
    for count in (2, 0, 1):
        for _ in range(count):
            assert await node.status("/app") == 503
        assert await refusals() == count
    await node.restart_agent()
    await node.proxy.sync(node.options, node.routes, None)
    assert await refusals() == 0


async def test_sampling_leaves_nothing_behind_in_haproxy(node):
    async def tasks_after(samples):
        for _ in range(samples):
            await node.proxy.sample()
        (info,) = await node.admin.ask(["show info"])
        return int(re.search(r"^Tasks: (\d+)", info, re.MULTILINE)[1])

    await node.serve(route("app", hold_s=60))
    before = await tasks_after(1)
    assert await tasks_after(100) < before + 10


async def test_no_more_are_held_than_may_wait(node, a):
    await node.serve(route("app", hold_s=60, max_queued_requests=2))
    held = [node.begin("/app") for _ in range(2)]
    await node.waiting("app/http", 2)
    assert await node.status("/app") == 503
    await node.serve(route("app", [a]))
    assert [(await request).status for request in held] == [200, 200]


@pytest.mark.parametrize("count", [5, CROWD])
async def test_held_requests_follow_a_reload(node, a, count):
    await node.serve(route("app", hold_s=60))
    held = [node.begin("/app/app/x", data=b"x" * 100_000) for _ in range(count)]
    await node.waiting("app/http", count)
    for _ in range(2):
        await node.proxy.reload("test")
    await node.serve(route("app", [a], hold_s=60))
    assert [(await request).status for request in held] == [200] * count
    assert a.seen == ["/app/x"] * count


async def test_requests_that_come_as_the_last_replica_leaves_are_served(node, a):
    await node.serve(route("app", [a], hold_s=60))
    async with load(node, "/app") as outcomes:
        for _ in range(20):
            await node.serve(route("app", hold_s=60))
            await node.serve(route("app", [a], hold_s=60))
            await more(outcomes, 1)
    assert set(outcomes) == {200}

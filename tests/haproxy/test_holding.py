"""Requests for an app that has no replica yet."""

import asyncio

import pytest

from tests.haproxy.rig import load, more, route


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


async def test_a_request_whose_client_has_gone_reaches_no_replica(node, a):
    await node.serve(route("app", hold_s=60))
    with node.raw("POST /app/abandoned HTTP/1.1\r\nhost: x\r\ncontent-length: 1\r\n\r\nx"):
        await node.waiting("app/http", 1)
    wanted = node.begin("/app/wanted")
    await node.fetch("/-/healthz")
    await node.serve(route("app", [a]))
    await wanted
    await node.sampled(lambda sample: not sample.active)
    assert a.seen == ["/wanted"]


async def test_no_more_are_held_than_may_wait(node, a):
    await node.serve(route("app", hold_s=60, max_queued_requests=2))
    held = [node.begin("/app") for _ in range(2)]
    await node.waiting("app/http", 2)
    assert await node.status("/app") == 503
    await node.serve(route("app", [a]))
    assert [(await request).status for request in held] == [200, 200]


async def test_held_requests_follow_a_reload(node, a):
    await node.serve(route("app", hold_s=60))
    held = [node.begin("/app/app/x", data=b"x" * 100_000) for _ in range(5)]
    await node.waiting("app/http", 5)
    for _ in range(2):
        await node.proxy.reload("test")
    await node.serve(route("app", [a], hold_s=60))
    assert [(await request).status for request in held] == [200] * 5
    assert a.seen == ["/app/x"] * 5


async def test_requests_that_come_as_the_last_replica_leaves_are_served(node, a):
    await node.serve(route("app", [a], hold_s=60))
    async with load(node, "/app") as outcomes:
        for _ in range(20):
            await node.serve(route("app", hold_s=60))
            await node.serve(route("app", [a], hold_s=60))
            await more(outcomes, 1)
    assert set(outcomes) == {200}

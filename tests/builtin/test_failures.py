import asyncio
import hashlib

import pytest
from aiohttp import web

from tests.builtin.rig import until


@pytest.mark.parametrize("size", [10, 3_000_000])
async def test_a_post_that_reached_no_replica_goes_to_another(rig, size):
    await rig.serve(await rig.replica("dead", listening=False), await rig.replica("live"))
    body = b"x" * size

    async def upload():
        yield body

    while not (rig.directory / "access.log").exists() or rig.log()[-1]["retries"] == "0":
        reply = await rig.echo(method="POST", data=upload())
        assert reply["sha256"] == hashlib.sha256(body).hexdigest()


@pytest.mark.parametrize(
    ("method", "status", "runs"),
    [("GET", 200, 1), ("HEAD", 200, 1), ("POST", 502, 0), ("PUT", 502, 0), ("DELETE", 502, 0)],
)
async def test_only_a_safe_request_is_sent_again_after_it_may_have_run(rig, method, status, runs):
    dying, other = await rig.replica("dying"), await rig.replica("other")
    await rig.serve(dying)
    request = rig.begin("/app/wait", method)
    await until(lambda: dying.seen)
    await rig.serve(dying, other)
    other.release.set()
    dying.seen[0].transport.abort()
    assert (await request).status == status
    assert (len(dying.seen), len(other.seen)) == (1, runs)


async def test_no_request_fails_while_one_target_is_alive(rig):
    dead = [await rig.replica(f"dead{number}", listening=False) for number in range(9)]
    await rig.serve(*dead, await rig.replica("live"))
    assert {(await rig.echo(method="POST"))["name"] for _ in range(20)} == {"live"}


async def test_retries_are_bounded(rig):
    replica = await rig.replica()
    replica.hangs_up = True
    await rig.configure(retries=2)
    await rig.serve(replica)
    assert (await rig.ask()).status == 502
    assert len(replica.seen) == 3

    await rig.configure(retries=0)
    await rig.serve(await rig.replica(listening=False))
    response = await rig.ask()
    assert (response.status, response.headers["retry-after"]) == (503, "1")


@pytest.mark.parametrize(
    "answer",
    [
        b"not HTTP\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nName: a\x01b\r\nContent-Length: 0\r\n\r\n",
        b"HTTP/1.1 200 O\x7fK\r\nContent-Length: 0\r\n\r\n",
        b"HTTP/1.1 101 Unasked\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
    ],
)
async def test_an_invalid_answer_is_a_502(rig, answer):
    async def babble(request):
        request.transport.write(answer)
        await replica.release.wait()

    replica = await rig.replica()
    replica.answer = babble
    await rig.serve(replica)
    assert (await rig.ask(method="POST")).status == 502
    assert (await rig.proxy.sample()).groups["app/http"].responses == {"5xx": 1}


async def test_a_replicas_own_error_is_passed_on_once_and_counted(rig):
    async def fail(request):
        return web.Response(status=503, text="mine")

    replica = await rig.replica()
    await rig.serve(replica)
    await rig.ask()
    replica.answer = fail
    assert await (await rig.ask()).text() == "mine"
    sample = await rig.proxy.sample()
    group = sample.groups["app/http"]
    assert (sample.arrived, group.requests, group.responses) == (2, 2, {"2xx": 1, "5xx": 1})
    assert (group.targets["r"].requests, group.targets["r"].errors) == (2, 1)
    assert group.latency_s > 0
    assert (await rig.proxy.sample()).groups == {}


async def test_cutting_a_node_frees_only_the_requests_stuck_on_it(rig):
    gone, other = await rig.replica("gone"), await rig.replica("other")
    await rig.serve(gone)
    requests = [rig.begin("/app/wait", method) for method in ("GET", "POST")]
    await until(lambda: len(gone.seen) == 2)
    await rig.serve(gone, other, avoid={"gone"})
    requests.append(rig.begin("/app/wait", "POST"))
    await until(lambda: other.seen)
    await rig.proxy.cut(gone.target.ip)
    other.release.set()
    assert [response.status for response in await asyncio.gather(*requests)] == [200, 502, 200]


async def test_an_idle_connection_to_a_replica_is_reused_then_retired(rig):
    replica = await rig.replica()
    await rig.serve(replica)
    for _ in range(10):
        await rig.ask()
    assert len({request.protocol for request in replica.seen}) < 10
    await until(lambda: all(request.transport is None for request in replica.seen))


async def test_requests_are_held_at_zero_and_wake_the_agent(rig):
    await rig.serve(hold_s=60)
    requests = [rig.begin(method="POST", data=b"x" * 300_000) for _ in range(5)]
    abandoned = rig.begin(method="POST", data=b"never")
    await rig.sample_when(lambda sample: sample.active == 6)
    assert rig.notified == 1
    abandoned.cancel()
    sample = await rig.sample_when(lambda sample: sample.active == 5)
    assert sample.groups["app/http"].waiting == 5

    replica = await rig.replica()
    await rig.serve(replica, hold_s=60)
    assert [response.status for response in await asyncio.gather(*requests)] == [200] * 5
    assert replica.received == 5 * 300_000


@pytest.mark.parametrize("most", [0, 1])
async def test_a_hold_ends_with_its_cause(rig, most):
    await rig.serve(hold_s=0.05, unavailable="Still starting.")
    assert await (await rig.ask()).text() == "Still starting.\n"

    await rig.serve(hold_s=60, max_queued_requests=most)
    held = rig.begin()
    await rig.sample_when(lambda sample: sample.active)
    surplus = await rig.ask()
    assert (surplus.status, surplus.headers["retry-after"]) == (503, "1")
    await rig.serve(unavailable="It exited with code 1.")
    assert await (await held).text() == "It exited with code 1.\n"


async def test_a_held_request_never_goes_to_the_app_that_takes_over_its_route(rig):
    await rig.serve(hold_s=60)
    held = rig.begin()
    await rig.sample_when(lambda sample: sample.active)
    successor = await rig.replica()
    await rig.remove()
    await rig.serve(successor, app="successor")
    assert (await held).status == 503
    assert not successor.seen

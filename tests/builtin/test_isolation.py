"""The limits, redirects and timeouts that HAProxy has; see the tests of the same names there."""

import asyncio
import socket
from types import SimpleNamespace

from tests.builtin.rig import until
from tests.harness import web
from tests.harness.redirects import EXPECTED, HOST, redirect_as_asked
from towpath.wire.request_limits import MAX_HEADERS, MAX_HOPS
from towpath.wire.targets import Target

TRIES = 30


def itself(rig):
    return SimpleNamespace(name="self", target=Target(ip=rig.ip, port=8000))


async def test_a_request_that_loops_is_ended_and_a_chain_is_not(rig):
    await rig.serve(itself(rig), app="loop", route="/loop", strip_prefix=False)
    reply = await asyncio.wait_for(rig.ask("/loop", "POST"), 10)
    assert (reply.status, "targets" in await reply.text()) == (508, True)

    await rig.serve(itself(rig), app="hop", route="/hop")
    await rig.serve(await rig.replica())
    assert (await rig.ask("/hop" * (MAX_HOPS - 1) + "/app")).status == 200
    assert (await rig.ask("/hop" * MAX_HOPS + "/app")).status == 508


async def test_a_head_past_the_limits_gets_431_with_the_remedy(rig):
    async def reply_to(*lines, path="/app"):
        head = "\r\n".join([f"GET {path} HTTP/1.1", "host: x", "connection: close", *lines])
        async with rig.raw(f"{head}\r\n\r\n".encode()) as (reader, _):
            reply = await reader.read()
        return int(reply.split()[1]), b"send less" in reply

    await rig.serve(await rig.replica())
    assert await reply_to(*["a: b"] * (MAX_HEADERS - 2)) == (200, False)
    assert await reply_to(*[f"a: {'b' * 8000}"] * 2) == (200, False)
    for lines in (["a: b"] * (MAX_HEADERS - 1), ["a: b"] * 900, [f"a: {'b' * 8000}"] * 3):
        assert await reply_to(*lines) == (431, True)
    assert await reply_to(f"cookie: {'c' * 20_000}") == (431, True)
    assert await reply_to(f"a: {'b' * 9000}", path=f"/app?{'q' * 9000}") == (431, True)


async def test_a_connection_that_sends_no_request_is_closed_after_header_timeout(rig):
    await rig.configure(header_timeout=0.1)
    async with rig.raw(b"GET / HT") as (reader, _):
        assert await asyncio.wait_for(reader.read(), 20) == b""


async def test_the_prefix_is_restored_unless_the_redirect_leads_to_a_route(rig):
    async def redirected(location, **headers):
        headers = {"host": HOST, "x-location": location} | headers
        return (await rig.ask("/docs/x", headers=headers)).headers["location"]

    replica = await rig.replica()
    replica.answer = redirect_as_asked
    await rig.serve(replica, app="docs", route="/docs")
    await rig.serve(replica, app="login", route="/login")
    await rig.serve(replica, app="shop", route="/shop", hosts=["site.test"])
    assert {sent: await redirected(sent) for sent in EXPECTED} == EXPECTED
    assert await redirected("/new", **{"x-status": "200"}) == "/new"

    await rig.configure(trusted_proxies=["127.0.0.0/8"])
    assert await redirected("/out/docs/a", **{"x-forwarded-prefix": "/out"}) == "/out/docs/a"


async def test_an_apps_own_timeout_replaces_the_clusters(rig):
    replica = await rig.replica()
    await rig.configure(request_timeout=0.2)
    await rig.serve(replica, request_timeout_s=60)
    await rig.serve(replica, app="other", route="/other")
    patient = rig.begin("/app/wait")
    await until(lambda: replica.seen)
    assert (await rig.ask("/other/wait")).status == 504
    replica.release.set()
    assert (await patient).status == 200


async def test_a_reply_that_comes_with_a_reset_during_the_upload_is_passed_on(rig):
    def refuse_uploads(listener):
        for _ in range(TRIES):
            connection, _ = listener.accept()
            with connection:  # Closing with unread data resets the connection.
                connection.recv(2**18, socket.MSG_WAITALL)
                connection.sendall(b"HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n")

    def upload():
        return web.request("POST", f"{rig.url}/app", body=bytes(8 * 2**20)).status

    replica = await rig.replica(listening=False)
    await rig.serve(replica)
    with socket.create_server((replica.target.ip, replica.target.port)) as listener:
        listener.settimeout(30)
        refusing = asyncio.create_task(asyncio.to_thread(refuse_uploads, listener))
        statuses = [await asyncio.to_thread(upload) for _ in range(TRIES)]
        await refusing
    assert set(statuses) == {413}

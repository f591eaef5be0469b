"""Which requests share a connection to a replica."""

import asyncio

import pytest
from aiohttp import web

from tests.builtin.rig import until
from tests.harness.servers.closing import closing_replica


async def test_a_server_that_closes_after_a_reply_fails_no_request(rig):
    methods = ["POST", "POST", "GET", "POST", "GET", "GET", "PATCH", "POST"] * 3
    async with closing_replica() as replica:
        await rig.serve(replica)
        assert {(await rig.ask("/app", method)).status for method in methods} == {200}
    assert replica.answered == methods


async def test_a_get_is_not_retried_on_one_stale_connection_after_another(rig):
    async with closing_replica() as replica:
        await rig.serve(replica)
        replica.gate.clear()
        together = [rig.begin() for _ in range(8)]
        await until(lambda: len(replica.answered) == 8)
        replica.gate.set()
        await asyncio.gather(*together)
        assert {(await rig.ask()).status for _ in range(8)} == {200}


@pytest.mark.parametrize(("method", "reuse"), [("GET", None), ("POST", True)])
async def test_connections_are_shared(rig, method, reuse):
    async def tell_port(request):
        return web.json_response(request.transport.get_extra_info("peername")[1])

    replica = await rig.replica()
    replica.answer = tell_port
    await rig.serve(replica, reuse_connections=reuse)
    assert len({await rig.echo("/app", method) for _ in range(30)}) < 10

"""Which requests share a connection to a replica."""

import asyncio

import pytest

from tests.haproxy.rig import route, until
from tests.harness.servers.closing import closing_replica
from towpath.wire.targets import GROUP_HEADER, PIN_HEADER


@pytest.mark.parametrize("added_at_runtime", [False, True])
@pytest.mark.parametrize("limited", [False, True])
async def test_a_server_that_closes_after_a_reply_fails_no_request(
    new_node, limited, added_at_runtime
):
    node = new_node(threads=1)
    limit = {"max_ongoing_requests": 2, "home": node.peer} if limited else {}
    methods = ["POST", "POST", "GET", "POST", "GET", "GET", "PATCH", "POST"] * 3
    async with closing_replica() as replica:
        if added_at_runtime:
            await node.serve()
        await node.serve(route("app", [replica], **limit))
        assert {await node.status("/app", method) for method in methods} == {200}
    assert replica.answered == methods


async def test_a_get_is_not_retried_on_one_stale_connection_after_another(new_node):
    node = new_node({"retries": 1}, threads=1)
    async with closing_replica() as replica:
        await node.serve(route("app", [replica]))
        replica.gate.clear()
        together = [node.begin("/app", "GET") for _ in range(8)]
        await until(lambda: len(replica.answered) == 8)
        replica.gate.set()
        await asyncio.gather(*together)
        assert {await node.status("/app", headers={"connection": "close"}) for _ in range(8)} == {
            200
        }


async def test_a_server_that_closes_after_a_reply_fails_no_reserved_request(new_node):
    node, pins = new_node(threads=1), [str(number) * 32 for number in range(4)]
    async with closing_replica() as replica:
        reservations = dict.fromkeys(pins, replica.id)
        await node.serve(
            route(
                "app", [replica], max_ongoing_requests=4, home=node.peer, reservations=reservations
            )
        )
        for pin, method in zip(pins, ["POST", "POST", "GET", "POST"], strict=True):
            headers = {GROUP_HEADER: "app/http", PIN_HEADER: pin}
            assert (
                await node.status("/", method, base=f"http://{node.peer}", headers=headers) == 200
            )


@pytest.mark.parametrize(
    ("method", "fields"),
    [
        ("GET", {}),
        ("POST", {"reuse_connections": True}),
        ("POST", {"reuse_connections": True, "balance": "local_first", "busy_at": 4}),
    ],
)
async def test_connections_are_shared_and_then_retired(node, a, method, fields):
    await node.serve()
    await node.serve(route("app", [a], **fields))
    for _ in range(30):
        await node.echo("/app", method, headers={"connection": "close"})
    assert 1 <= len(a.peers) < 10
    await until(lambda: not a.connections, timeout_s=4.5)  # uvicorn closes them at 5 s.

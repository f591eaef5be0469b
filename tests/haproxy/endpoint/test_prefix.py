"""`balance: prefix`, and `balance: model` for requests from the gateway."""

import asyncio
import hashlib
import math

import pytest

from tests.haproxy.endpoint.stand_in import chat
from tests.haproxy.rig import until
from towpath.wire.affinity import score
from towpath.wire.endpoint import AFFINITY_HEADER

KEYS = [hashlib.sha256(bytes([number])).hexdigest()[:16] for number in range(24)]
haproxy_only = pytest.mark.parametrize("kind", ["haproxy"])


@pytest.fixture
async def replicas(new_replica):
    return [await new_replica(f"chat-{number}") for number in range(3)]


async def served_by(gateway, key):
    return (await (await gateway.send(headers={AFFINITY_HEADER: key})).json())["replica"]


def order(key, replicas):
    return sorted((replica.id for replica in replicas), key=lambda id_: -score(key, id_))


async def begin_one(gateway, key, replicas):
    """A request that is running on a replica when this returns."""
    running = sum(replica.running for replica in replicas)
    request = asyncio.create_task(gateway.send("/wait", headers={AFFINITY_HEADER: key}))
    await until(lambda: sum(replica.running for replica in replicas) > running)
    return request


async def finish(requests, replicas):
    for replica in replicas:
        replica.gate.set()
    assert {reply.status for reply in await asyncio.gather(*requests)} == {200}


async def test_a_conversation_goes_to_the_first_live_replica_in_its_order(node, gateway, replicas):
    await node.serve(chat(replicas, by_prefix=True))
    chosen = [await served_by(gateway, key) for key in KEYS]
    assert chosen == [order(key, replicas)[0] for key in KEYS]
    assert len(set(chosen)) == 3
    await replicas[0].kill()
    await served_by(gateway, KEYS[chosen.index(replicas[0].id)])  # The proxy finds it dead.
    assert [await served_by(gateway, key) for key in KEYS] == [
        order(key, replicas[1:])[0] for key in KEYS
    ]


async def test_the_order_is_the_same_through_a_home(node, gateway, replicas, new_node):
    home = new_node(node="n2")
    for each in (home, node):
        await each.serve(chat(replicas, by_prefix=True, max_ongoing_requests=2, home=home.peer))
    assert [await served_by(gateway, key) for key in KEYS] == [
        order(key, replicas)[0] for key in KEYS
    ]


async def test_one_popular_conversation_keeps_within_the_bound(node, gateway, replicas):
    await node.serve(chat(replicas, by_prefix=True))
    requests = []
    for total in range(1, 25):
        requests.append(await begin_one(gateway, KEYS[0], replicas))
        assert max(replica.running for replica in replicas) == math.ceil(1.25 * total / 3)
    running = {replica.id: replica.running for replica in replicas}
    assert [running[id_] for id_ in order(KEYS[0], replicas)] == [10, 10, 4]
    await finish(requests, replicas)


@haproxy_only
async def test_no_request_queues_while_a_replica_has_a_free_slot(node, gateway, replicas):
    await node.serve(chat(replicas, by_prefix=True, max_ongoing_requests=4, home=node.peer))
    headers = {AFFINITY_HEADER: KEYS[0]}
    requests = [asyncio.create_task(gateway.send("/wait", headers=headers)) for _ in range(20)]
    await node.waiting("chat/http", 8)
    await until(lambda: [replica.running for replica in replicas] == [4] * 3)
    last = next(each for each in replicas if each.id == order(KEYS[0], replicas)[-1])
    last.gate.set()
    await until(lambda: len(last.seen) == 12)
    await finish(requests, replicas)
    assert [replica.peak for replica in replicas] == [4] * 3


async def test_a_request_without_a_conversation_goes_to_the_least_loaded(node, gateway, replicas):
    await node.serve(chat(replicas, by_prefix=True))
    requests = [await begin_one(gateway, "", replicas) for _ in range(9)]
    assert [replica.running for replica in replicas] == [3] * 3
    await finish(requests, replicas)


@haproxy_only
@pytest.mark.parametrize("limited", [False, True])
async def test_balance_model_takes_the_id_from_the_gateway(node, gateway, new_replica, limited):
    replicas = [await new_replica(name, model_ids=[f"org/{name}"]) for name in "abcd"]
    limit = {"max_ongoing_requests": 4, "home": node.peer} if limited else {}
    models = [f"org/{name}" for name in "abcd"]
    await node.serve(chat(replicas, models=models, balance="model", busy_at=4, **limit))
    for name in "cadb" * 2:
        reply = await gateway.send(
            model=f"org/{name}", headers={"x-model-id": "org/a"}, data=b"x" * 200_000
        )
        assert (await reply.json())["replica"] == name

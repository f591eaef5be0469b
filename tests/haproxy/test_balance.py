"""Preferring the replica that has a model, or the one that is near."""

import asyncio
import json

from tests.haproxy.rig import route, until

MODEL = 'org/name:tag; "é模😀" \\u1234 #1'


async def replica_for(node, model):
    return (await node.echo("/app", headers={"x-model-id": model}))["replica"]


async def test_a_loaded_model_is_found_by_either_header_or_the_body(node, a, b, new_replica):
    loaded = await new_replica("loaded", model_ids=["other", MODEL])
    await node.serve(route("app", [a, b, loaded], balance="model", busy_at=4))

    async def late_body():
        yield b'{"messages": [{"model": "decoy"}], '
        await node.fetch("/-/healthz")
        yield b'"model": "other"}'

    for _ in range(3):
        for arguments in (
            {"headers": {"x-model-id": MODEL}},
            {"headers": {"serve_multiplexed_model_id": MODEL}, "json": {"model": "unloaded"}},
            {"json": {"prompt": "x" * 10_000, "model": "other"}},
            {"data": json.dumps({"model": MODEL}, ensure_ascii=False).encode()},
            {"data": json.dumps({"model": MODEL}).replace("/", "\\/").encode()},
            {"json": {"model": MODEL}},
            {"data": late_body(), "headers": {"content-type": "application/json"}},
        ):
            assert (await node.echo("/app", "POST", **arguments))["replica"] == "loaded", arguments


async def test_a_request_that_names_no_model_is_served_all_the_same(node, a, b):
    await node.serve(route("app", [a, b], balance="model", busy_at=4))
    as_json = {"content-type": "application/json"}
    for body in (b"", b"{", b"[1]", b'{"model": 5}', b'{"model": {}}', b"\xff", b"{" * 200_000):
        assert (await node.echo("/app", "POST", data=body, headers=as_json))["size"] == len(body)
    assert a.seen and b.seen
    assert "runtime error" not in (node.directory / "haproxy.log").read_text()


async def test_every_proxy_sends_an_unloaded_model_to_the_same_replica(new_node, new_replica):
    replicas = [await new_replica(f"app-{number}") for number in range(4)]
    one, other = new_node(), new_node(node="n2")
    await one.serve(route("app", replicas, balance="model", busy_at=4))
    for first in (3, 1, 0):
        await other.serve(route("app", replicas[first:], balance="model", busy_at=4))
    chosen = {f"m{n}": await replica_for(one, f"m{n}") for n in range(40)}
    assert chosen == {model: await replica_for(other, model) for model in chosen}
    assert len(set(chosen.values())) == 4
    await one.serve(route("app", replicas[1:], balance="model", busy_at=4))
    for model, replica in chosen.items():
        assert replica in ("app-0", await replica_for(one, model))


async def test_a_busy_replica_spills_over_instead_of_queueing(node, new_replica):
    replicas = [await new_replica(f"r{n}", model_ids=["m"] if n == 0 else []) for n in range(4)]
    limit = {"max_ongoing_requests": 5, "busy_at": 5, "home": node.peer}
    await node.serve(route("app", replicas, balance="model", **limit))
    requests = [node.begin("/app/wait", json={"model": "m"}) for _ in range(20)]
    await until(lambda: [replica.running for replica in replicas] == [5] * 4)
    for replica in replicas:
        replica.gate.set()
    assert {(await request).status for request in requests} == {200}


async def test_local_first_prefers_the_node_then_the_zone(new_node, new_replica):
    node = new_node(zone="z1")
    here = await new_replica("here", node="n1", zone="z1")
    near = await new_replica("near", node="n2", zone="z1")
    far = await new_replica("far", node="n3", zone="z2")
    replicas, requests = [here, near, far], []
    await node.serve(route("app", replicas, balance="local_first", busy_at=2))
    for running in ([1, 0, 0], [2, 0, 0], [2, 1, 0], [2, 2, 0], [2, 2, 1]):
        requests.append(node.begin("/app/wait"))
        await until(lambda: sum(replica.running for replica in replicas) == len(requests))
        assert [replica.running for replica in replicas] == running
    for replica in replicas:
        replica.gate.set()
    await asyncio.gather(*requests)
    await node.serve(route("app", replicas, balance="local_first", busy_at=2, avoid=["here"]))
    assert {(await node.echo("/app"))["replica"] for _ in range(4)} == {"near"}

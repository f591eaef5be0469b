"""Targets that refuse connections, and queues whose servers or worker go away."""

import asyncio

import pytest
import trustme

from tests.haproxy.rig import KEYS, is_haproxy_2_6, load, more, route, until
from towpath.wire.targets import GROUP_HEADER, PIN_HEADER, Canary, standing_pin

PARTIAL_FILE, STREAM_RESET = 18, 92  # Exit statuses of curl.
LINK_PORT = 18100

GROUP = "app/http"


def limited(home, replicas, limit, **fields):
    return route("app", replicas, home=home.peer, max_ongoing_requests=limit, **fields)


async def statuses(requests):
    """A client whose replica dies under it may see its connection close instead of a 502."""
    outcomes = await asyncio.gather(*requests, return_exceptions=True)
    return [getattr(outcome, "status", 502) for outcome in outcomes]


@pytest.fixture(params=["from the config", "added at runtime"])
async def either_node(request, node):
    if request.param == "added at runtime":
        await node.serve()
    return node


@pytest.fixture
async def managed(new_replica):
    """Replicas that an agent runs. HAProxy does not poll these while they are up."""
    return [await new_replica(f"r{n}", node="n1", revision=n) for n in (1, 2)]


async def test_a_killed_replica_fails_only_its_running_requests(either_node, managed):
    home, (dying, other) = either_node, managed
    await home.serve(limited(home, managed, 2))
    requests = [home.begin("/app/wait") for _ in range(44)]
    await home.waiting(GROUP, 40)
    await dying.kill()
    await home.sampled(lambda sample: sample.active <= 42)
    other.gate.set()
    assert sorted(await statuses(requests)) == [200] * 42 + [502] * 2
    assert other.peak == 2


async def test_a_queue_outlasts_the_death_of_the_only_replica(either_node, managed):
    home, (dying, successor) = either_node, managed
    await home.serve(limited(home, [dying], 2))
    requests = [home.begin("/app/wait") for _ in range(12)]
    await home.waiting(GROUP, 10)
    await dying.kill()
    await until(lambda: home.is_down(dying))
    await home.waiting(GROUP, 10)
    await home.serve(limited(home, [successor], 2))
    successor.gate.set()
    assert sorted(await statuses(requests)) == [200] * 10 + [502] * 2


async def test_a_target_that_returns_takes_the_queue_and_then_keeps_to_its_limit(node, a):
    await node.serve(limited(node, [a], 2))
    requests = [node.begin("/app/wait") for _ in range(12)]
    await node.waiting(GROUP, 10)
    await a.kill()
    await until(lambda: node.is_down(a))
    a.gate.set()
    await a.revive()
    assert sorted(await statuses(requests)) == [200] * 10 + [502] * 2
    a.peak = 0
    assert set(await statuses([node.begin("/app/brief") for _ in range(12)])) == {200}
    assert a.peak <= 2


async def test_the_queue_of_a_dead_canary_goes_to_the_other_revision(node, managed):
    (stable, dying), canary = managed, Canary(revision=2, percent=100)
    await node.serve(limited(node, managed, 1, canary=canary))
    requests = [node.begin("/app/wait") for _ in range(6)]
    await node.waiting(GROUP, 5)
    await dying.kill()
    await until(lambda: node.is_down(dying))
    await node.serve(limited(node, [stable], 1, canary=canary))
    stable.gate.set()
    await node.sampled(lambda sample: not sample.active)
    assert sorted(await statuses(requests)) == [200] * 5 + [502]


async def test_a_dead_canary_gets_no_share(node, managed):
    await node.serve(route("app", managed, canary=Canary(revision=2, percent=100)))
    await managed[1].kill()
    assert {(await node.echo("/app", "POST"))["replica"] for _ in range(5)} == {"r1"}


@pytest.mark.parametrize("balance", ["least_requests", "model"])
async def test_dead_targets_fail_nothing_and_are_used_again(either_node, new_replica, balance):
    node, targets = either_node, [await new_replica(f"t{n}") for n in range(4)]
    await node.serve(route("app", targets, balance=balance, busy_at=4))
    for target in targets[1:]:
        await target.kill()
    async with load(node, "/app/brief", clients=8) as outcomes:
        await more(outcomes, 100)
        await targets[1].revive()
        await until(lambda: targets[1].seen)
    assert set(outcomes) == {200}


async def test_static_targets_that_die_unused_are_noticed(either_node, new_replica):
    node, targets = either_node, [await new_replica(f"t{n}") for n in range(10)]
    await node.serve(route("app", targets))
    for target in targets[1:]:
        await target.kill()
    for target in targets[1:]:
        await until(lambda target=target: node.is_down(target))
    assert {(await node.echo("/app", "POST"))["replica"] for _ in range(10)} == {"t0"}


async def test_a_request_waits_for_its_only_replica_to_return(new_node, managed):
    node, replica = new_node({"retries": 10}), managed[0]
    await node.serve(route("app", [replica]))
    given = {"x-request-id": "same", "host": "app.test"}
    before = await node.echo("/app/app/x?q", "POST", headers=given, data=b"x" * 100_000)
    await replica.kill()
    request = node.begin("/app/app/x?q", headers=given, data=b"x" * 100_000)
    await node.waiting(GROUP, 1)
    assert (await node.proxy.sample()).active == 1
    await replica.revive()
    after = await (await request).json()
    assert after == before
    assert (await node.proxy.sample()).groups[GROUP].responses == {"2xx": 1}


@pytest.mark.parametrize(
    "settings", [{"connect_timeout": 0.1}, {"request_timeout": 8, "retries": 10}]
)
async def test_with_every_target_dead_a_request_gets_a_503(new_node, a, b, settings):
    node = new_node(settings)
    await node.serve(route("app", [a, b]))
    await a.kill(), await b.kill()
    for _ in range(2):
        response = await node.fetch("/app", "POST")
        assert (response.status, response.headers["retry-after"]) == (503, "1")
        assert "accepts connections" in await response.text()


@pytest.mark.parametrize("queued", [10, 300])
async def test_a_queue_follows_a_reload_to_new_replicas(new_node, a, b, queued):
    home, entry = new_node(), new_node(node="n2")
    for node in (home, entry):
        await node.serve(limited(home, [a], 1, max_queued_requests=queued))
    running = home.begin("/app/wait")
    await until(lambda: a.running)
    requests = [(home, entry)[n % 2].begin("/app/wait") for n in range(queued)]
    await home.waiting(GROUP, queued)
    await home.proxy.reload("test")
    await home.proxy.reload("test")
    await home.serve(limited(home, [b], 2, max_queued_requests=0))
    # The newest worker does not know of the running request, so it may have given `a` another.
    b.gate.set()
    await until(lambda: len(a.seen + b.seen) == queued + 1)
    assert len(a.seen) <= 3
    a.gate.set()
    assert set(await statuses([running, *requests])) == {200}
    await home.sampled(lambda sample: not sample.active and not sample.known)


async def test_after_a_reload_the_queue_keeps_its_order_and_drops_the_abandoned(node, a):
    await node.serve(limited(node, [a], 1))
    requests = []
    for number in range(12):
        requests.append(node.begin(f"/app/wait?{number:02}"))
        await node.sampled(lambda sample: sample.active == len(requests))
    await node.proxy.reload("test")
    await until(lambda: a.running == 2)  # The new worker does not know of the first request.
    await node.waiting(GROUP, 10)
    abandoned = max(set(range(12)) - {int(path[-2:]) for path in a.seen})
    requests.pop(abandoned).cancel()
    await node.waiting(GROUP, 9)
    a.gate.set()
    await asyncio.gather(*requests)
    assert len(a.seen) == 11
    assert a.seen[2:] == sorted(a.seen[2:])


async def curl(*arguments):
    options = ["--silent", "--no-buffer", "--noproxy", "*", "--max-time", "30"]
    options += ["--write-out", "%{http_code} over %{http_version}"]
    return await asyncio.create_subprocess_exec(
        "curl", *options, *arguments, stdout=asyncio.subprocess.PIPE
    )


async def killed_midway(replica, client):
    """The client's exit status and its last words, if the replica dies after the first line."""
    assert await client.stdout.readline() == b"first\n"
    await replica.kill()
    rest, _ = await client.communicate()
    return client.returncode, rest.decode()


async def test_over_tls_a_client_learns_that_its_reply_was_cut(new_node, tmp_path, a):
    authority, site, ca = trustme.CA(), tmp_path / "site.pem", tmp_path / "ca.pem"
    node = new_node(tls_cert=[site])
    authority.issue_cert(node.ip).private_key_and_cert_chain_pem.write_to_path(site)
    authority.cert_pem.write_to_path(ca)
    await node.serve(route("app", [a]))
    client = await curl("--http2", "--cacert", ca, f"https://{node.ip}:18443/app/events")
    assert await killed_midway(a, client) == (
        (PARTIAL_FILE, "200 over 1.1") if is_haproxy_2_6() else (STREAM_RESET, "200 over 2")
    )


@pytest.mark.parametrize("port", ["public", "link", "peer"])
async def test_a_client_that_insists_on_http2_learns_of_the_cut_or_is_refused(node, a, port):
    await node.serve(route("app", [a]), links={"app": (node.ip, LINK_PORT)})
    pin = standing_pin(KEYS.client, "app/http", "a")
    pinned = ["--header", f"{GROUP_HEADER}: app/http", "--header", f"{PIN_HEADER}: {pin}"]
    request = {
        "public": [f"{node.url}/app/events"],
        "link": [f"http://{node.ip}:{LINK_PORT}/events"],
        "peer": [*pinned, f"http://{node.peer}/events"],
    }
    client = await curl("--http2-prior-knowledge", *request[port])
    if is_haproxy_2_6():
        said, _ = await client.communicate()
        assert said.endswith(b"use HTTP/1.1, or upgrade HAProxy.\n505 over 2") and not a.seen
    else:
        assert await killed_midway(a, client) == (STREAM_RESET, "200 over 2")

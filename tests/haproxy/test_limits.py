"""Limits through the home proxy, and pinned requests."""

import asyncio

import pytest

from tests.haproxy.rig import KEYS, load, more, route, until
from towpath.wire.targets import (
    GROUP_HEADER,
    KEY_HEADER,
    PIN_HEADER,
    REFUSED_HEADER,
    Canary,
    standing_pin,
)

GROUP = "app/http"
PIN = "1" * 32


@pytest.fixture
def home(node):
    return node


@pytest.fixture
def entry(new_node):
    return new_node(node="n2")


def limited(home, replicas, limit=1, **fields):
    return route("app", replicas, home=home.peer, max_ongoing_requests=limit, **fields)


def pinned(node, path, pin=PIN, group=GROUP):
    return node.begin(
        path, base=f"http://{node.peer}", headers={GROUP_HEADER: group, PIN_HEADER: pin}
    )


def refused(response):
    return response.status == 503 and REFUSED_HEADER in response.headers


async def test_a_cold_apps_limit_holds_over_all_proxies(home, entry, a, b):
    for node in (home, entry):
        await node.serve(limited(home, [], 2, hold_s=60))
    requests = [node.begin("/app/wait") for node in (home, entry) for _ in range(30)]
    await home.waiting(GROUP, 60)
    await home.serve(limited(home, [a], 2))
    await until(lambda: a.running == 2)
    await home.waiting(GROUP, 58)
    sample = await entry.proxy.sample()
    assert (sample.groups, sample.active) == ({}, 30)
    await home.sampled(lambda sample: sample.active == 60)
    await home.serve(limited(home, [a, b], 2))
    await until(lambda: b.running == 2)
    a.gate.set(), b.gate.set()
    assert {(await request).status for request in requests} == {200}
    assert (a.peak, b.peak) == (2, 2)


async def test_a_replica_that_joins_a_backlog_keeps_to_its_limit(home, a, b):
    await home.serve(limited(home, [a], 2))
    requests = []
    for path in ("wait", "wait", "wait", "quick", "wait", "wait", "wait"):
        requests.append(home.begin(f"/app/{path}"))
        await home.sampled(lambda sample: sample.active == len(requests))
    await home.serve(limited(home, [a, b], 2))
    await requests[3]
    await home.sampled(lambda sample: sample.groups[GROUP].targets["b"].running >= 2)
    assert (await home.proxy.sample()).groups[GROUP].waiting == 2
    a.gate.set(), b.gate.set()
    await asyncio.gather(*requests)
    assert (a.peak, b.peak) == (2, 2)


async def test_a_forwarded_request_looks_the_same_to_the_replica(home, entry, a):
    for node in (home, entry):
        await node.serve(route("app", [a]))
    given = {"x-request-id": "same", "host": "app.test"}
    direct = await entry.echo("/app/app/-/healthz?q", headers=given)
    for node in (home, entry):
        await node.serve(limited(home, [a]))
    assert await entry.echo("/app/app/-/healthz?q", headers=given) == direct
    assert (await entry.echo("/app/-/healthz"))["path"] == "/-/healthz"
    async with entry.session.ws_connect(entry.url + "/app/ws") as websocket:
        await websocket.send_str("hello")
        assert await websocket.receive_str() == "hello"


async def test_the_queue_keeps_its_order_has_an_end_and_drops_the_abandoned(home, entry, a):
    for node in (home, entry):
        await node.serve(limited(home, [a], max_queued_requests=4))
    requests = [home.begin("/app/wait")]
    await until(lambda: a.running)
    for number, node in enumerate((entry, home, entry), 1):
        requests.append(node.begin(f"/app/{number}"))
        await home.waiting(GROUP, number)
    with entry.raw("POST /app/abandoned HTTP/1.1\r\nhost: x\r\ncontent-length: 0\r\n\r\n"):
        await home.waiting(GROUP, 4)
        overflow = await entry.fetch("/app/overflow")
        assert (overflow.status, overflow.headers["retry-after"]) == (503, "1")
    await home.waiting(GROUP, 3)
    a.gate.set()
    await asyncio.gather(*requests)
    assert a.seen == ["/wait", "/1", "/2", "/3"]


@pytest.mark.extended
async def test_a_wait_past_the_queue_timeout_is_a_503(new_node, a):
    home = new_node({"queue_timeout": 0.2})
    await home.serve(limited(home, [a]))
    running = home.begin("/app/wait")
    await until(lambda: a.running)
    response = await home.fetch("/app")
    assert (response.status, response.headers["retry-after"]) == (503, "1")
    a.gate.set()
    await running


async def test_moving_or_reloading_the_home_fails_nothing(home, entry, a):
    for node in (home, entry):
        await node.serve(limited(home, [a]))
    async with load(entry, "/app/brief") as outcomes:
        await home.proxy.reload("test")
        await entry.serve(limited(entry, [a]))
        await entry.sampled(lambda sample: home.peer not in sample.known)
        await home.proxy.stop(kill=True)
        await more(outcomes, 5)
    assert set(outcomes) == {200}


async def test_a_home_waits_a_moment_for_a_group_that_it_has_not_heard_of(home, entry, a):
    await home.serve()
    await entry.serve(limited(home, [a]))
    request = entry.begin("/app")
    await home.notified.wait()
    await home.serve(limited(home, [a]))
    assert (await request).status == 200


async def test_promoting_a_canary_neither_passes_the_limit_nor_strands_its_queue(home, a, b):
    await home.serve(limited(home, [a, b], canary=Canary(revision=2, percent=50)))
    async with load(home, "/app/brief", clients=8) as outcomes:
        await until(lambda: len(b.seen) > 3)
        await home.serve(limited(home, [a, b]))
        await home.serve(limited(home, [b]))
        served = len(outcomes)
        await home.sampled(lambda sample: not sample.known and len(outcomes) > served + 20)
    assert set(outcomes) == {200}
    assert (a.peak, b.peak) == (1, 1)


async def test_the_peer_port_needs_the_key_or_a_pin(home, a):
    await home.serve(limited(home, [a]))
    base = f"http://{home.peer}"
    for key in (None, "", "wrong", "peer", "key", KEYS.client):
        headers = {GROUP_HEADER: GROUP} | ({} if key is None else {KEY_HEADER: key})
        assert await home.status("/app", base=base, headers=headers) == 403
    assert await home.status("/-/routes", base=base) == 403
    assert refused(await pinned(home, "/"))
    assert a.seen == []
    assert (
        await home.status("/", base=base, headers={GROUP_HEADER: GROUP, KEY_HEADER: KEYS.peer})
        == 200
    )


async def test_a_reservation_takes_a_slot_and_admits_one_request(home, a):
    await home.serve(limited(home, [a], 2, reservations={PIN: "a"}))
    others = [home.begin("/app/wait") for _ in range(2)]
    await home.waiting(GROUP, 1)
    assert (await home.proxy.sample()).groups[GROUP].targets["a"].running == 2
    assert not await home.proxy.dispatching(PIN)
    assert refused(await pinned(home, "/", group="other/http"))
    request = pinned(home, "/wait")
    await until(lambda: a.running == 2)
    assert await home.proxy.dispatching(PIN)
    assert await home.proxy.running_on(GROUP, "a") == 1
    assert refused(await pinned(home, "/"))
    a.gate.set()
    assert not any(
        name.startswith("x-towpath") for name in (await (await request).json())["headers"]
    )
    await asyncio.gather(*others)
    assert refused(await pinned(home, "/"))
    await home.proxy.reload("test")
    assert refused(await pinned(home, "/"))
    assert a.peak == 2


async def test_requests_wait_while_every_slot_is_reserved(home, a):
    await home.serve(limited(home, [a], reservations={PIN: "a"}))
    requests = [home.begin("/app"), pinned(home, "/", standing_pin(KEYS.client, GROUP, "a"))]
    await home.waiting(GROUP, 2)
    assert a.seen == []
    await home.serve(limited(home, [a]))
    assert [(await request).status for request in requests] == [200, 200]
    assert refused(await pinned(home, "/"))


@pytest.mark.parametrize("reserved", [False, True])
async def test_the_queue_outlasts_the_last_server(home, a, b, reserved):
    await home.serve(limited(home, [a]))
    running = home.begin("/app/wait")
    await until(lambda: a.running)
    queued = [home.begin("/app") for _ in range(3)]
    await home.waiting(GROUP, 3)
    await home.serve(limited(home, [a], reservations={PIN: "a"}) if reserved else limited(home, []))
    a.gate.set()
    await running
    await home.restart_agent()
    await home.proxy.sync(home.options, home.routes, None)
    for _ in range(3):
        assert (await home.proxy.sample()).groups[GROUP].waiting == 3
    await home.serve(limited(home, [b]))
    assert [(await request).status for request in queued] == [200] * 3
    assert len(b.seen) == 3
    await home.sampled(lambda sample: not sample.known)


async def test_a_reservation_outlasts_its_agent_its_target_and_its_withdrawal(home, a, b):
    await home.serve(limited(home, [a], reservations={PIN: "a"}))
    assert await home.restart_agent() == {PIN: (GROUP, "a")}
    await home.serve(limited(home, [b], reservations={PIN: "a"}))
    assert (await home.proxy.sample()).busy == {a.address}
    request = pinned(home, "/wait")
    await until(lambda: a.running)
    await home.serve(limited(home, [b]))
    await home.proxy.reload("test")
    assert (await home.proxy.sample()).busy == {a.address}
    assert await home.proxy.dispatching(PIN)
    a.gate.set()
    assert (await request).status == 200
    await home.sampled(lambda sample: not sample.busy)
    assert not await home.proxy.dispatching(PIN)
    assert await home.admin.ask(["show map pins.map"]) == [""]


async def test_a_standing_pin_picks_its_target_and_obeys_the_limit(home, entry, a, b):
    pin = standing_pin(KEYS.client, GROUP, "a")
    for node in (home, entry):
        await node.serve(limited(home, [a, b]))
    requests = [pinned(node, "/wait", pin) for node in (home, entry, entry)]
    await home.waiting(GROUP, 2)
    a.gate.set()
    assert {(await request).status for request in requests} == {200}
    assert (a.peak, b.seen) == (1, [])
    await home.serve(limited(home, [b]))
    assert refused(await pinned(entry, "/", pin))


async def test_a_pinned_request_is_not_sent_elsewhere_when_its_target_is_down(new_node, a, b):
    node = new_node({"retries": 1, "connect_timeout": 0.2})
    await node.serve(route("app", [a, b]))
    await a.stop()
    assert (await pinned(node, "/", standing_pin(KEYS.client, GROUP, "a"))).status == 503
    assert b.seen == []

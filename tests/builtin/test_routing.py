import asyncio
import random
from collections import Counter
from itertools import permutations

import pytest
from yarl import URL

from tests.builtin.rig import KEYS, until
from towpath.builtin.routing import RouteTable, choose
from towpath.wire.proxy import ServedGroup
from towpath.wire.targets import GROUP_HEADER, KEY_HEADER, Canary, Target, TargetGroup


def route(prefix="/", protocol="http", targets=None, **fields):
    return ServedGroup(
        TargetGroup(
            app_name="app", protocol=protocol, route_prefix=prefix, targets=targets or {}, **fields
        )
    )


def test_the_longest_whole_segment_prefix_wins_in_any_order():
    expected = {
        "/": "/",
        "/ap": "/",
        "/apix": "/",
        "//api": "/",
        "/%61pi": "/",
        "/api": "/api",
        "/api/": "/api",
        "/api/v22": "/api",
        "/api/x/v2": "/api",
        "/api/v2": "/api/v2",
        "/api/v2/a/b/c": "/api/v2",
        "/apiary/x": "/apiary",
        "/-/other": None,
        "*": None,
    }
    for order in permutations(["/", "/api", "/api/v2", "/apiary"]):
        table = RouteTable()
        for prefix in order:
            table.set(prefix, route(prefix))
        assert {path: table.match("any", path) for path in expected} == expected


def test_two_apps_can_swap_routes_in_one_change():
    table = RouteTable()
    for key, prefix in [("a", "/1"), ("b", "/2"), ("a", "/2"), ("b", "/1")]:
        table.set(key, route(prefix))
    assert [table.match("", "/1"), table.match("", "/2")] == ["b", "a"]


def test_grpc_groups_claim_no_route():
    table = RouteTable()
    table.set("app/grpc", route(protocol="grpc"))
    assert (table.match("", "/"), table.listing()) == (None, {})


def test_a_canary_gets_its_share_whatever_the_replica_counts():
    revisions = {"old": 1, "new1": 2, "new2": 2, "new3": 2}
    targets = {name: Target(ip="::1", port=1, revision=r) for name, r in revisions.items()}
    canary = route(targets=targets, canary=Canary(revision=2, percent=10))
    chance = random.Random(1).random
    chosen = Counter(choose(canary, (), {"old": 50}, chance) for _ in range(10_000))
    assert 8800 < chosen["old"] < 9200
    assert len(chosen) == 4
    assert choose(ServedGroup(canary.group, frozenset({"old"})), (), {}, chance) != "old"


async def test_a_host_route_beats_the_others_and_routes_are_listed(rig):
    await rig.serve(await rig.replica("any"), app="any", route="/chat")
    await rig.serve(await rig.replica("own"), app="own", route="/", hosts=["chat.example.com"])
    for host, name in [("Chat.Example.com.:8000", "own"), ("example.com", "any"), ("[::1]", "any")]:
        assert (await rig.echo("/chat", headers={"host": host}))["name"] == name
    assert await rig.echo("/-/routes") == {"/chat": "any", "chat.example.com/": "own"}


async def test_routes_come_and_go_on_an_open_connection(rig):
    await rig.configure()
    unknown = await rig.ask()
    assert unknown.status == 404
    assert "/-/routes" in await unknown.text()
    await rig.serve(await rig.replica())
    assert (await rig.ask()).status == 200
    await rig.proxy.sync(rig.options, {}, None)
    assert (await rig.ask()).status == 404


@pytest.mark.parametrize(
    ("prefix", "strip", "sent", "seen", "header"),
    [
        ("/app", True, "/app", "/", "/app"),
        ("/app", True, "/app?a=%2f&b=+&c", "/?a=%2f&b=+&c", "/app"),
        ("/a/b", True, "/a/b//x/../%2e%7E", "//x/../%2e%7E", "/a/b"),
        ("/app", False, "/app/x", "/app/x", None),
        ("/", True, "/app/x", "/app/x", None),
    ],
)
async def test_only_the_prefix_is_taken_off_a_path(rig, prefix, strip, sent, seen, header):
    replica = await rig.replica()
    await rig.serve(replica, route=prefix, strip_prefix=strip)
    assert (await rig.echo(URL(rig.url + sent, encoded=True)))["path"] == seen
    assert replica.seen[0].headers.get("x-forwarded-prefix") == header


async def test_requests_go_to_the_least_busy_target_that_is_not_avoided(rig):
    replicas = [await rig.replica(name) for name in "abc"]
    await rig.serve(*replicas, avoid={"c"})
    requests = [rig.begin("/app/wait") for _ in range(10)]
    await until(lambda: sum(len(replica.seen) for replica in replicas) == 10)
    assert [len(replica.seen) for replica in replicas] == [5, 5, 0]
    assert await rig.proxy.running_on("app/http", "a") == 5
    for replica in replicas:
        replica.release.set()
    await asyncio.gather(*requests)
    assert await rig.proxy.running_on("app/http", "a") == 0


async def test_a_limited_app_is_forwarded_to_its_home_which_counts_it(rig):
    replica, home = await rig.replica(), await rig.replica("home")
    await rig.serve(replica, home=home.target.address, max_ongoing_requests=1)
    reply = await rig.echo("/app/x", headers={KEY_HEADER: "wrong", GROUP_HEADER: "other/http"})
    assert (reply["name"], reply["path"]) == ("home", "/x")
    headers = home.seen[0].headers
    assert headers.getall(GROUP_HEADER) == ["app/http"]
    assert headers.getall(KEY_HEADER) == [KEYS.peer]
    sample = await rig.proxy.sample()
    assert (sample.arrived, sample.groups) == (1, {})


async def test_a_request_for_a_dead_home_waits_for_its_successor(rig):
    dead, successor = await rig.replica("dead", listening=False), await rig.replica("successor")
    await rig.configure(retries=10)
    await rig.serve(home=dead.target.address, max_ongoing_requests=1)
    request = rig.begin(method="POST", data=b"once")
    await rig.sample_when(lambda sample: sample.active)
    await rig.serve(home=successor.target.address, max_ongoing_requests=1)
    assert (await (await request).json())["name"] == "successor"


@pytest.mark.parametrize("own", [False, True])
async def test_without_another_home_the_limit_holds_here_and_requests_queue_in_order(rig, own):
    replica = await rig.replica()
    await rig.serve(
        replica,
        home=f"{rig.ip}:7402" if own else None,
        max_ongoing_requests=1,
        max_queued_requests=2,
    )
    stream, queued = await rig.client.get("/app/events"), []
    for count in (1, 2):
        queued.append(rig.begin(f"/app/{count}"))
        await rig.sample_when(lambda sample, n=count: sample.groups["app/http"].waiting == n)

    assert (await rig.ask()).status == 503
    replica.release.set()
    await stream.read()

    assert [(await each).status for each in queued] == [200, 200]
    assert [line["path"] for line in rig.log()][-3:] == ["/app/events", "/app/1", "/app/2"]


async def test_a_request_that_gets_no_slot_within_queue_timeout_is_refused(rig):
    await rig.configure(queue_timeout=0.05)
    await rig.serve(await rig.replica(), max_ongoing_requests=1)
    async with rig.client.get("/app/events"):
        assert (await rig.ask()).status == 503

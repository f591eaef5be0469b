"""What a client sees of routes, headers, streams and changes of targets."""

import asyncio
import itertools
import os
import shlex
import uuid

import aiohttp
import pytest
from yarl import URL

from tests.haproxy.rig import load, route, until
from towpath.wire.proxy import ProxyError, Tally
from towpath.wire.targets import GROUP_HEADER, PIN_HEADER, Canary


async def test_every_request_gets_503_before_the_first_sync(node, a):
    await node.serve(synced=False, keys=None)
    assert {await node.status(path) for path in ("/-/healthz", "/-/routes", "/app")} == {503}
    await node.serve(route("app", [a]), synced=True)
    assert await (await node.fetch("/-/healthz")).text() == "success"
    missing = await node.fetch("/nothing")
    assert missing.status == 404 and "/-/routes" in await missing.text()
    assert missing.headers["x-request-id"]


async def test_the_longest_whole_segment_wins_in_any_order_and_after_a_reload(node, a):
    prefixes = {"root": "/", "api": "/api", "v2": "/api/v2", "apiary": "/apiary"}
    cases = {"/": None, "/ap": None, "/api": "/api", "/api/v": "/api", "/api/v2/x": "/api/v2"}
    cases |= {"/api/v22": "/api", "/apiary/": "/apiary"}

    async def check():
        for path, prefix in cases.items():
            assert (await node.echo(path))["headers"].get("x-forwarded-prefix") == prefix

    for order in itertools.permutations(prefixes):
        await node.serve(without=list(node.routes))
        for app in order:
            await node.serve(route(app, [a], route_prefix=prefixes[app]))
        await check()
    assert node.proxy.reloads == {}
    await node.proxy.reload("test")
    await check()


async def test_a_prefix_is_stripped_and_the_rest_left_as_it_came(node, a):
    await node.serve(
        route("app", [a]),
        route("odd", [a], route_prefix="/a.b/c+d@e:f=~"),
        route("kept", [a], strip_prefix=False),
    )
    for path, seen in {
        "/app": "/",
        "/app?q=1": "/?q=1",
        "/app/": "/",
        "/app//x": "//x",
        "/app/app/a%2Fb|c?x=/app": "/app/a%2Fb|c?x=/app",
        "/app/-/healthz": "/-/healthz",
        "/app/" + "x" * 6000: "/" + "x" * 6000,
        "/a.b/c+d@e:f=~/x": "/x",
        "/kept/x": "/kept/x",
    }.items():
        async with node.session.get(URL(node.url + path, encoded=True)) as response:
            assert (await response.json())["path"] == seen


async def test_a_hosts_routes_come_before_those_for_any_host(node, a, b):
    await node.serve(route("site", [a], route_prefix="/", hosts=["a.test"]), route("app", [b]))
    for host, replica in {"a.test": "a", "A.Test.:80": "a", "b.test": "b", "xa.test": "b"}.items():
        assert (await node.echo("/app", headers={"host": host}))["replica"] == replica
    assert await node.echo("/-/routes", headers={"host": "a.test"}) == {
        "a.test/": "site",
        "/app": "app",
    }


async def test_routes_lists_more_than_fits_one_buffer(node, a):
    hosts = [f"{'h' * 200}{number}.test" for number in range(64)]
    await node.serve(*(route(f"app{n}", [a], hosts=hosts) for n in range(3)))
    assert len(await node.echo("/-/routes")) == 3 * 64


async def test_a_request_id_is_kept_or_made(node, a):
    await node.serve(route("app", [a]))
    for given in ({}, {"x-request-id": ""}, {"x-request-id": 'mine, "too" %[src]'}):
        response = await node.fetch("/app", headers=given)
        sent = (await response.json())["headers"]["x-request-id"]
        assert response.headers.getall("x-request-id") == [sent]
        assert sent == (given.get("x-request-id") or str(uuid.UUID(sent)))


CLAIMS = {
    "x-forwarded-for": "192.0.2.1, 192.0.2.2",
    "x-forwarded-proto": "https",
    "x-forwarded-host": "outer.test",
    "x-forwarded-prefix": "/outer",
    "forwarded": "for=192.0.2.1",
    "x-real-ip": "192.0.2.1",
    "x-towpath-pin": "0" * 32,
}


@pytest.mark.parametrize("trusted", [[], ["192.0.2.0/24"], ["127.0.0.0/8", "::1/128"]])
async def test_forwarded_headers_are_believed_only_from_a_trusted_proxy(new_node, a, trusted):
    node = new_node({"trusted_proxies": trusted})
    await node.serve(route("app", [a]))
    own = {
        "x-forwarded-for": "127.0.0.1",
        "x-forwarded-proto": "http",
        "x-forwarded-host": node.url.removeprefix("http://"),
        "x-forwarded-prefix": "/app",
    }
    believed = {name: value for name, value in CLAIMS.items() if "towpath" not in name}
    believed["x-forwarded-for"] += ", 127.0.0.1"
    believed["x-forwarded-prefix"] += "/app"
    for given, expected in (({}, own), (CLAIMS, believed if len(trusted) == 2 else own)):
        seen = (await node.echo("/app", headers=given))["headers"]
        assert {name: seen[name] for name in CLAIMS if name in seen} == expected


async def test_streams_pass_unbuffered_and_outlast_changes(node, a, b):
    await node.serve(route("app", [a]))
    async with (
        node.session.get(node.url + "/app/events") as events,
        node.session.ws_connect(node.url + "/app/ws") as websocket,
    ):
        assert await events.content.readline() == b"first\n"
        for number in range(50):
            await node.serve(route("app", [(b, a)[number % 2]]), route(f"x{number % 5}", [b]))
            await node.proxy.sample()
        await node.serve(without=["app/http"], draining=True)
        assert (await node.proxy.sample()).busy == {a.address}
        await websocket.send_str("still here")
        assert await websocket.receive_str() == "still here"
        a.gate.set()
        assert await events.content.readline() == b"last\n"
    assert node.proxy.reloads == {}


async def test_a_large_upload_arrives_whole(node, a):
    await node.serve(route("app", [a]))

    async def chunks():
        yield b"x"
        await until(lambda: a.running)
        for _ in range(20):
            yield os.urandom(2**20)

    assert (await node.echo("/app", "POST", data=chunks()))["size"] == 20 * 2**20 + 1


async def test_replicas_stopped_as_soon_as_they_are_let_go_fail_no_request(node, new_replica):
    old = await new_replica("r0")
    await node.serve(route("app", [old]))
    async with load(node, "/app/brief") as outcomes:
        for number in range(1, 10):
            new = await new_replica(f"r{number}")
            await node.serve(route("app", [new]))
            await node.sampled(lambda sample: not sample.busy)
            await old.stop()
            old = new
    assert set(outcomes) == {200}

    async def one_left():
        await node.proxy.sample()
        (servers,) = await node.admin.ask(["show servers state http_main_1"])
        return [number for number in range(10) if f" r{number} " in servers] == [9]

    await until(one_left)


async def test_a_server_from_the_config_file_can_be_deleted_too(node, a, b):
    await node.serve(route("app", [a], balance="local_first", busy_at=1))
    await node.echo("/app")
    await node.serve(route("app", [b]))

    async def gone():
        await node.proxy.sample()
        return " a " not in (await node.admin.ask(["show servers state http_main_1"]))[0]

    await until(gone)


async def test_a_target_may_move_while_its_old_address_drains(node, a, new_replica):
    await node.serve(route("app", [a]))
    slow = node.begin("/app/wait")
    await until(lambda: a.running)
    moved = await new_replica("a", ip="::1")
    await node.serve(route("app", [moved]))
    await node.echo("/app")
    assert (len(a.seen), len(moved.seen)) == (1, 1)
    a.gate.set()
    assert (await slow).status == 200


async def test_a_backend_is_not_given_to_another_app_while_it_has_a_request(new_node, a, b):
    node = new_node(spare_backends=2)
    await node.serve(route("old", [a], max_ongoing_requests=1))
    requests = [node.begin("/old/wait")]
    await until(lambda: a.running)
    requests.append(node.begin("/old/wait"))
    await node.waiting("old/http", 1)
    await node.serve(without=["old/http"])
    await node.proxy.sample()
    await node.serve(route("new", [b]))
    a.gate.set()
    assert [(await (await r).json())["replica"] for r in requests] == ["a", "a"]
    await node.sampled(lambda sample: not sample.known and not sample.active)
    await node.serve(route("newer", [b]))
    assert (await node.echo("/newer"))["replica"] == "b"
    assert node.proxy.reloads == {}


async def test_an_avoided_target_gets_nothing_and_is_not_reported_as_leaving(node, a, b):
    await node.serve(route("app", [a, b], avoid=["a"]))
    assert {(await node.echo("/app"))["replica"] for _ in range(6)} == {"b"}
    assert not (await node.proxy.sample()).known
    await node.serve(route("app", [a, b]))
    assert {(await node.echo("/app"))["replica"] for _ in range(6)} == {"a", "b"}


async def test_only_what_never_ran_or_is_safe_is_retried(node, a, b):
    await node.serve(route("app", [a, b]))
    async with aiohttp.ClientSession() as fresh:
        for method, tries in (("POST", 1), ("PUT", 1), ("GET", 4)):
            a.seen, b.seen = [], []
            async with fresh.request(
                method, node.url + "/app/drop", headers={"connection": "close"}
            ) as response:
                assert response.status == 502
            assert len(a.seen + b.seen) == tries
    await a.stop()
    assert {(await node.echo("/app", "POST"))["replica"] for _ in range(6)} == {"b"}


async def test_a_silent_replica_is_a_504(new_node, a):
    node = new_node({"request_timeout": 0.3})
    await node.serve(route("app", [a]))
    assert await node.status("/app/wait") == 504


async def test_a_draining_proxy_fails_its_check_and_tells_clients_to_close(node, a):
    await node.serve(route("app", [a]), draining=True)
    assert await node.status("/-/healthz") == 503
    assert await node.status("/-/healthz", base=f"http://{node.peer}") == 503
    assert (await node.fetch("/app")).headers["connection"] == "close"
    async with node.session.ws_connect(node.url + "/app/ws") as websocket:
        await websocket.send_str("hello")
        assert await websocket.receive_str() == "hello"
    await node.serve(draining=False)
    assert await node.status("/-/healthz", base=f"http://{node.peer}") == 200
    assert "connection" not in (await node.fetch("/app")).headers


async def test_a_sample_counts_what_is_new(node, a):
    await node.serve(route("app", [a]), route("idle", [a]), route("empty"))
    slow = node.begin("/app/wait")
    await until(lambda: a.running)
    for path in ("/app", "/app/fail", "/empty", "/-/healthz", "/nothing"):
        await node.fetch(path)
    sample = await node.proxy.sample()
    assert sample.groups.keys() == {"app/http", "empty/http"}
    assert sample.groups["app/http"].targets == {"a": Tally(running=1, requests=3, errors=1)}
    assert sample.groups["app/http"].responses == {"2xx": 1, "5xx": 1}
    assert sample.groups["empty/http"].responses == {"5xx": 1}
    assert (sample.active, sample.arrived) == (1, 4)
    assert (await node.proxy.sample()).groups["app/http"].targets == {"a": Tally(running=1)}
    a.gate.set()
    await slow
    await node.sampled(lambda sample: not sample.groups)


async def test_among_many_apps_a_sample_misses_none(new_node, a):
    node = new_node(spare_backends=128)
    await node.serve(*(route(f"app{number:03}", [a]) for number in range(120)))
    for app in ("app119", "app003", "app118", "app003", None, "app050"):
        await node.fetch("/-/healthz")
        if app:
            await node.echo(f"/{app}")
        groups = (await node.proxy.sample()).groups
        counted = {key: group.requests for key, group in groups.items() if group.requests}
        assert counted == ({f"{app}/http": 1} if app else {})


async def test_a_canary_gets_its_share_whatever_the_counts(node, a, b, new_replica):
    canary = Canary(revision=2, percent=20)
    await node.serve(route("app", [a, b, await new_replica("c", revision=2)], canary=canary))
    for _ in range(500):
        await node.echo("/app")
    assert 340 < len(a.seen) < 460  # Over six standard deviations either side.
    await node.serve(route("app", [b], canary=canary))
    assert {(await node.echo("/app"))["replica"] for _ in range(10)} == {"b"}
    async with load(node, "/app") as outcomes:
        for change in (canary, None, canary, None):
            await node.serve(route("app", [a, b], canary=change))
            await node.proxy.sample()
    assert set(outcomes) == {200}


@pytest.mark.parametrize("reloaded", [False, True], ids=["current worker", "old worker"])
async def test_cut_ends_the_requests_on_one_node_only(node, a, new_replica, reloaded):
    far = await new_replica("far", ip="127.0.0.11")
    pins = {"near": "1" * 32, "far": "2" * 32}
    limit = {"max_ongoing_requests": 2, "home": node.peer}
    await node.serve(
        route("near", [a], reservations={pins["near"]: "a"}, **limit),
        route("far", [far], reservations={pins["far"]: "far"}, **limit),
    )

    def plain_and_reserved(app):
        headers = {GROUP_HEADER: f"{app}/http", PIN_HEADER: pins[app]}
        reserved = node.begin("/wait", base=f"http://{node.peer}", headers=headers)
        return asyncio.gather(node.begin(f"/{app}/wait"), reserved, return_exceptions=True)

    near, stuck = plain_and_reserved("near"), plain_and_reserved("far")
    await until(lambda: a.running == far.running == 2)
    if reloaded:
        await node.proxy.reload("test")
    await node.proxy.cut("127.0.0.11")
    for outcome in await asyncio.wait_for(stuck, 20):
        assert isinstance(outcome, aiohttp.ClientError) or outcome.status in (502, 503)
    a.gate.set()
    assert [reply.status for reply in await near] == [200, 200]


async def test_the_access_log_names_the_client_even_of_a_request_that_is_not_http(node, a):
    await node.serve(route("app", [a]))
    with node.raw("not http\r\n\r\n") as connection:
        line = await until((node.directory / "access.log").read_text)
        assert f" client={connection.getsockname()[0]} " in line and " status=400 " in line


async def test_the_access_log_names_request_app_and_replica_and_is_bounded(new_node, a):
    node = new_node({"log_file_size": 4096})
    await node.serve(route("app", [a]))
    await node.fetch("/-/healthz")
    await node.fetch("/app/x?secret=1", headers={"x-request-id": 'say "hi" status=1'})
    path = node.directory / "access.log"
    (line,) = (await until(path.read_text)).splitlines()
    fields = dict(word.split("=", 1) for word in shlex.split(line))
    assert (
        fields.items() >= {"app": "app", "replica": "a", "path": "/app/x", "status": "200"}.items()
    )
    assert fields["request_id"] == 'say "hi" status=1' and int(fields["total_ms"]) >= 0
    await node.proxy.stop()
    await node.serve(route("app", [a]))
    for turn in range(3):
        await node.fetch(f"/app/turn{turn}")
        await until(lambda turn=turn: f"turn{turn}" in path.read_text())
        assert path.read_text().startswith(line if turn == 0 else "time=")
        assert path.stat().st_size < 4096
        for _ in range(60):
            await node.fetch("/app")
        await node.fetch("/app/last")
        await until(lambda: "/app/last" in path.read_text())
        await node.proxy.maintain()
        assert path.with_name("access.log.1").stat().st_size == 4096


async def test_text_that_could_be_a_command_never_reaches_haproxy(node, a, new_replica):
    await node.serve(route("app", [a]))
    with pytest.raises(ProxyError, match="cannot be given to HAProxy"):
        await node.serve(route("app", [await new_replica("x; clear map routes.map")]))
    reason = 'It said "no"; 100% sure | $HOME #1 \\ %[src] <<'
    await node.serve(route("app", [a]), route("down", unavailable=reason))
    for _ in range(2):
        assert await (await node.fetch("/down")).text() == reason + "\n"
        assert await node.status("/app") == 200
        await node.proxy.reload("test")

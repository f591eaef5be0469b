"""The way to the gateway and back."""

import asyncio

import pytest
from aiohttp import web

from tests.haproxy.endpoint.stand_in import chat, only_haproxy
from tests.haproxy.rig import route, until
from towpath.wire import endpoint
from towpath.wire.targets import GROUP_HEADER, Canary


async def test_the_endpoint_is_a_route_while_some_app_has_models(node, gateway, a, b):
    async def reached(path, **options):
        return (await node.echo(path, **options))["replica"]

    await node.serve(route("site", [a], route_prefix="/"))
    assert await reached("/v1/models") == "a"
    files = route("files", [b], route_prefix="/v1/files")
    await node.serve(chat([b]), files, route("own", [b], route_prefix="/", hosts=["own.example"]))
    assert [await reached(path) for path in ("/v1", "/v1/models", "/v1x", "/chat")] == [
        *("gateway", "gateway", "a", "a")
    ]
    assert await reached("/v1/files/1") == "b"
    assert await reached("/v1/models", headers={"host": "own.example"}) == "b"
    assert (await node.echo("/-/routes"))["/v1"] == endpoint.LISTED_AS

    await node.serve(route("old", [b], route_prefix="/v1"))
    assert await reached("/v1/models") == "b"
    await node.serve(without=["old/http"])
    assert await reached("/v1/models") == "gateway"
    await node.serve(without=["chat/http"])
    assert await reached("/v1/models") == "a"
    assert "/v1" not in await node.echo("/-/routes")


@pytest.mark.parametrize("moved", ["/llm/api", "/"])
async def test_the_gateway_sees_v1_whatever_its_route(node, gateway, a, moved):
    await node.serve(chat([a]))
    settings = node.options.settings.model_copy(update={"gateway_route": moved})
    await node.serve(chat([a], route_prefix=moved), settings=settings)
    path = moved.rstrip("/") + "/models/a%2Fb?x=1"
    assert (await node.echo(path))["path"] == "/v1/models/a%2Fb?x=1"
    assert moved == "/" or await node.status("/v1/models") == 404


async def test_a_path_without_a_route_gets_the_endpoints_while_there_is_one(node, gateway, a):
    async def refusal():
        reply = await node.fetch("/chat/completions", "POST")
        assert reply.status == 404
        return await reply.text()

    await node.serve(route("site", [a]))
    assert "base URL" not in await refusal()
    await node.serve(chat([a]))
    assert "base URL must end in /v1." in await refusal()


async def test_headers_pass_to_the_gateway_and_back_unchanged(node, gateway, a):
    await node.serve(chat([a], endpoint_only=None, route_prefix="/v1/x"))
    sent = {GROUP_HEADER: "chat/http", "x-forwarded-for": "192.0.2.1", "x-request-id": "r1"}
    seen = (await node.echo("/v1/y", "POST", data=b"{}", headers=sent))["headers"]
    assert GROUP_HEADER not in seen
    assert (seen["x-request-id"], "192.0.2.1" in seen["x-forwarded-for"]) == ("r1", False)

    forwarded = {name: value for name, value in seen.items() if name.startswith("x-")}
    reply = await gateway.send("/v1/x/z?q=1", headers=forwarded)
    echo = await reply.json()
    assert echo["path"] == "/v1/x/z?q=1"
    assert {k: v for k, v in echo["headers"].items() if k.startswith("x-")} == forwarded
    assert echo["headers"]["host"] == "localhost"


@pytest.mark.parametrize("balance", ["least_requests", "local_first"])
async def test_a_model_server_is_called_localhost_and_others_by_the_clients_name(node, a, balance):
    own = {"endpoint_only": None, "route_prefix": "/chat", "balance": balance}
    await node.serve(chat([a], **own), route("site", [a]))

    async def seen(path, origin):
        sent = {"host": "llm.example:8000", "origin": origin}
        headers = (await node.echo(path, headers=sent))["headers"]
        return headers["host"], headers["x-forwarded-host"], headers.get("origin")

    same, other = "https://llm.example:8000", "https://llm.example"
    assert await seen("/chat", same) == ("localhost", "llm.example:8000", None)
    assert await seen("/chat", other) == ("localhost", "llm.example:8000", other)
    assert await seen("/site", same) == ("llm.example:8000", "llm.example:8000", same)


async def test_an_app_without_a_route_cannot_be_named_from_outside(node, gateway, a):
    await node.serve(chat([a]))
    named = {GROUP_HEADER: "chat/http", endpoint.MODEL_HEADER: endpoint.model_digest("m")}
    assert await node.status("/chat", headers=named) == 404
    assert await node.status("/v1/x", headers=named, base=f"http://{node.peer}") in (403, 503)
    assert a.seen == []
    assert (node.directory / endpoint.RETURN_SOCKET).stat().st_mode & 0o077 == 0


async def test_only_the_errors_of_the_proxy_are_marked(node, gateway, a):
    await node.serve(chat([a]))
    failed = await gateway.send("/fail")
    assert (failed.status, endpoint.ERROR_HEADER in failed.headers) == (500, False)
    await node.serve(chat(unavailable="the app cannot start"))
    refused = await gateway.send()
    assert (refused.status, refused.headers["retry-after"]) == (503, "1")
    assert refused.headers[endpoint.ERROR_HEADER] != endpoint.RENAMED
    assert await refused.text() == "the app cannot start\n"


async def test_a_limited_app_is_reached_through_its_home(node, gateway, new_node, new_replica):
    named, home = await new_replica("named", served_model="big"), new_node()
    limited = {"max_ongoing_requests": 1, "max_queued_requests": 0, "home": home.peer}
    for each in (home, node):
        await each.serve(chat([named], **limited))
    echo = await (await gateway.send(model="big")).json()
    assert not [name for name in echo["headers"] if name.startswith("x-towpath")]
    assert (await gateway.send(model="m")).headers[endpoint.ERROR_HEADER] == endpoint.RENAMED

    running = asyncio.create_task(gateway.send("/wait", "big"))
    await until(lambda: named.running)
    refused = await gateway.send(model="big")
    assert (refused.status, endpoint.ERROR_HEADER in refused.headers) == (503, True)
    named.gate.set()
    assert endpoint.ERROR_HEADER not in (await running).headers


async def test_a_request_goes_only_to_replicas_that_know_its_name(node, gateway, a, new_replica):
    new = await new_replica("new", revision=2, served_model="big")
    await node.serve(chat([a, new], canary=Canary(revision=2, percent=50)))
    assert {await gateway.served_by("m") for _ in range(20)} == {"a"}
    assert {await gateway.served_by("big") for _ in range(20)} == {"new"}

    await node.serve(chat(hold_s=30))
    held = asyncio.create_task(gateway.send(model="m"))
    await node.waiting("chat/http", 1)
    await node.serve(chat([new]))
    assert ((await held).status, (await held).headers[endpoint.ERROR_HEADER]) == (503, "renamed")
    assert await gateway.served_by("big") == "new"


@only_haproxy
async def test_a_request_is_held_while_every_replica_that_knows_its_name_is_dead(
    node, gateway, a, new_replica
):
    new = await new_replica("new", revision=2, served_model="big")
    await node.serve(chat([a, new], max_ongoing_requests=1, canary=Canary(revision=2, percent=50)))
    await new.kill()
    held = asyncio.create_task(gateway.served_by("big"))
    await node.waiting("chat/http", 1)
    assert await gateway.served_by("m") == "a"
    await new.revive()
    assert await held == "new"


async def test_a_held_request_is_dropped_when_the_gateway_lets_go(node, gateway, a):
    await node.serve(chat(hold_s=30))
    leaves, stays = (asyncio.create_task(gateway.send(f"/v1/{n}")) for n in ("leaves", "stays"))
    await node.waiting("chat/http", 2)
    leaves.cancel()
    await node.waiting("chat/http", 1)
    await node.serve(chat([a]))
    assert ((await stays).status, a.seen) == (200, ["/v1/stays"])


async def test_a_large_held_request_does_not_block_another_apps(node, gateway, a):
    await node.serve(chat(hold_s=60), route("other", models=["m"], hold_s=60))
    large = asyncio.create_task(gateway.send(data=b"x" * 500_000))
    await node.waiting("chat/http", 1)
    # There are several, so that some meet the large one on the same thread of HAProxy.
    others = asyncio.gather(*(gateway.send(headers={GROUP_HEADER: "other/http"}) for _ in range(8)))
    await node.waiting("other/http", 8)
    await node.serve(route("other", [a], models=["m"]))
    replies = await asyncio.wait_for(others, 30)
    assert ({reply.status for reply in replies}, large.done()) == ({200}, False)
    await node.serve(chat([a]))
    assert (await (await large).json())["size"] == 500_000


@only_haproxy
async def test_requests_whose_replicas_have_died_do_not_block_each_other(node, gateway, a, b):
    patient = node.options.settings.model_copy(update={"retries": 10})
    await node.serve(chat([a]), route("other", [b], models=["m"]), settings=patient)
    for replica in (a, b):
        await replica.kill()
    large = asyncio.create_task(gateway.send(data=b"x" * 500_000))
    await node.waiting("chat/http", 1)
    others = asyncio.gather(*(gateway.send(headers={GROUP_HEADER: "other/http"}) for _ in range(8)))
    await node.waiting("other/http", 8)
    await b.revive()
    assert ({reply.status for reply in await others}, large.done()) == ({200}, False)
    await a.revive()
    assert (await (await large).json())["size"] == 500_000


async def test_a_request_in_the_gateway_keeps_a_draining_proxy_busy(node, gateway, a):
    await node.serve(chat([a]), draining=True)

    async def slowly(request):
        await gateway.gate.wait()
        return web.Response()

    gateway.answer = slowly
    request = node.begin("/v1/x")
    await until(lambda: gateway.running)
    sample = await node.proxy.sample()
    assert (sample.active, sample.arrived, sample.groups) == (1, 1, {})
    assert await gateway.served_by() == "a"
    gateway.gate.set()
    assert (await request).status == 200
    await node.sampled(lambda sample: not sample.active)


async def test_without_a_gateway_clients_get_an_error_that_they_can_parse(node, gateway, a):
    await node.serve(chat([a]))
    assert await node.status("/v1/x") == 200
    await gateway.stop()
    reply = await node.fetch("/v1/x", "POST")
    error = await reply.json()
    assert reply.status in (502, 503)
    assert (error["type"], error["error"]["type"]) == ("error", "api_error")
    assert (await node.fetch("/v1/x", "POST")).headers["retry-after"] == "1"
    await gateway.start()
    assert await node.status("/v1/x") == 200


@only_haproxy
async def test_the_way_back_survives_a_reload(node, gateway, a, b):
    await node.serve(chat(hold_s=30))
    held = asyncio.create_task(gateway.send())
    await node.waiting("chat/http", 1)
    assert (await gateway.send(headers={GROUP_HEADER: "gone/http"})).status == 503
    await node.proxy.reload("requested")
    await node.serve(chat([b]))
    assert (await (await held).json())["replica"] == "b"
    assert await gateway.served_by() == "b"


@pytest.mark.parametrize("kind", ["haproxy"])
async def test_a_request_from_the_gateway_waits_for_a_dead_replica_to_return(node, gateway, a):
    await node.serve(chat([a]), settings=node.options.settings.model_copy(update={"retries": 10}))
    await a.kill()
    request = asyncio.create_task(gateway.served_by())
    await node.waiting("chat/http", 1)
    await a.revive()
    assert await request == "a"

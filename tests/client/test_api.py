"""How calls reach a controller, against servers that fail in chosen ways."""

import asyncio
import json
import socket
import ssl

import pytest
import trustme
from aiohttp import web

from towpath.client import ApiError, ReplyLost, TowpathError, Unreachable
from towpath.client import api as api_module
from towpath.client.api import Api, path_of
from towpath.config.app import AppFile, AppInput
from towpath.wire.api import Apps, Done
from towpath.wire.status import Change


async def apps(api):
    return (await api.get(Apps, "/v1/apps")).apps


async def works(request):
    return {"key": "k", "action": "created", "apps": {}}


async def hangs_up(request):
    if request.path != "/v1/client-key":
        request.transport.close()
    return await works(request)


async def frozen(request):
    await asyncio.Event().wait()


async def leaderless(request):
    return web.json_response({"error": "There is no leader."}, status=503)


@pytest.fixture
def closed_url():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


def writes(server):
    return [request.method for request, _ in server.seen if request.method != "GET"]


async def test_a_write_passes_dead_frozen_and_leaderless_controllers(serve, closed_url):
    servers = [await serve(answer) for answer in (frozen, leaderless, works)]
    async with Api([closed_url, *(server.base for server in servers)], "t") as api:
        assert (await api.change(Change, "POST", "/v1/apps/chat/restart")).action == "created"
        assert api.url == servers[-1].base
    assert [writes(server) for server in servers] == [[], [], ["POST"]]


@pytest.mark.parametrize("method", ["POST", "DELETE", "PUT"])
async def test_a_write_whose_reply_is_lost_is_not_repeated(serve, method):
    first, second = await serve(hangs_up), await serve(works)
    async with Api([first.base, second.base], "t") as api:
        with pytest.raises(ReplyLost, match="may have made the change"):
            await api.change(Change, method, "/v1/apps/x")
    assert (len(writes(first)), writes(second)) == (1, [])


async def test_a_read_whose_reply_is_lost_goes_to_the_next_controller(serve):
    servers = [await serve(hangs_up), await serve(works)]
    async with Api([server.base for server in servers], "t") as api:
        assert await apps(api) == {}


async def test_a_read_outlives_a_kept_connection_that_has_died(serve):
    answers = [works, hangs_up, works]
    only = await serve(lambda request: answers.pop(0)(request))
    async with Api(only.base, "t") as api:
        assert [await apps(api), await apps(api)] == [{}, {}]


async def test_a_read_waits_out_a_recovery_but_not_forever(serve, monkeypatch):
    answers = [leaderless, leaderless, works]
    recovering = await serve(lambda request: answers.pop(0)(request))
    async with Api(recovering.base, "t") as api:
        assert (await api.client_key()).key == "k"
    monkeypatch.setattr(api_module, "RETRY_READS_FOR_S", 0.1)
    async with Api((await serve(leaderless)).base, "t") as api:
        with pytest.raises(ApiError, match="no leader"):
            await apps(api)


async def test_an_unreachable_controller_is_named_with_the_cause(closed_url):
    async with Api(closed_url, "t") as api:
        for call in (api.status, lambda: api.change(Done, "POST", "/v1/shutdown")):
            with pytest.raises(Unreachable, match=rf"{closed_url} \(connection refused\); check"):
                await call()


async def test_a_refusal_carries_status_and_field(serve):
    async def refuses(request):
        return web.json_response({"error": "It is in use.", "field": "apps.a.route"}, status=409)

    async with Api((await serve(refuses)).base, "t") as api:
        with pytest.raises(ApiError) as raised:
            await api.apply({"apps": {}})
    error = raised.value
    assert (str(error), error.status, error.field) == ("It is in use.", 409, "apps.a.route")


@pytest.mark.parametrize("status", [200, 302, 404])
async def test_a_stranger_is_told_from_a_controller_and_not_followed(serve, status):
    elsewhere = await serve(works)

    async def stranger(request):
        return web.Response(status=status, text="<html>", headers={"Location": elsewhere.base})

    async with Api((await serve(stranger)).base, "t") as api:
        with pytest.raises(TowpathError, match="Towpath controller"):
            await api.status()
    assert not elsewhere.seen


@pytest.mark.parametrize("name", ["..", "a/restart", "a?x", ""])
async def test_a_name_cannot_lead_to_another_route(serve, name):
    server = await serve(works)
    async with Api(server.base, "t") as api:
        with pytest.raises(ApiError, match="is not allowed"):
            await api.change(Change, "DELETE", path_of("app", name))
    assert not server.seen


async def test_a_parsed_file_is_sent_so_that_it_parses_the_same(serve):
    spec = AppInput(
        command="x", memory="1GiB", canary="10%", min_healthy="1.5s", replicas={"min": 0, "max": 2}
    )
    server = await serve(works)
    async with Api(server.base, "t") as api:
        await api.apply(AppFile(apps={"a": spec}), prune=True)
    [(request, body)] = server.seen
    assert request.path_qs == "/v1/apply?prune=1"
    assert AppFile.model_validate(json.loads(body)).apps == {"a": spec}


async def test_the_token_goes_only_to_a_trusted_certificate(serve, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server = await serve(works, ssl=context)
    async with Api(server.base, "t") as api:
        with pytest.raises(Unreachable, match=r"not trusted.*set TOWPATH_CA_FILE"):
            await api.client_key()
    assert "Authorization" not in server.seen.pop()[0].headers and not server.seen
    async with Api(server.base, "t", tmp_path / "ca.pem") as api:
        assert (await api.client_key()).key == "k"
    assert server.seen[0][0].headers["Authorization"] == "Bearer t"

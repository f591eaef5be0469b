"""What keeps requests from going round the keys, or to the paths of `sleep`, on both proxies."""

import pytest
from yarl import URL

from tests.haproxy.endpoint.stand_in import chat, only_haproxy
from tests.haproxy.rig import KEYS, route
from towpath.wire.endpoint import KEYS_PATH, RELAY_HEADER
from towpath.wire.targets import GROUP_HEADER, KEY_HEADER, PIN_HEADER, standing_pin

HIDDEN = ["/admin/wake_up", "/e7/9d/a1", "/sleep"]
SPELLINGS = [
    *("/sleep", "/sleep?level=1", "/sleep/", "//sleep", "/./sleep", "/x/../sleep", "/sleep/x/.."),
    *("/SLEEP", "/%73leep", "/%2573leep", "/%2fsleep", "/sleep%0a", "/sleep%00", "/sleep;a=b"),
    *("/sleep.json", "/x\\..\\sleep", "/a/sleep", "/admin/wake_up", "/admin%2Fwake%5fup"),
    *("/admin/x/../wake_up", "/admin;x/wake_up", "/%E7%9d%A1"),
]
OTHERS = ["", "/", "/sleepy", "/sleep-well", "/x?sleep", "/wake_up", "/wake_up/admin"]


def own_route(replicas, **fields):
    return chat(replicas, route_prefix="/chat", endpoint_only=None, route_needs_key=True, **fields)


async def status_as_written(node, path):
    async with node.session.post(URL(node.url + path, encoded=True)) as reply:
        return reply.status


async def send_keys(node, key=KEYS.peer):
    headers = {KEY_HEADER: key, RELAY_HEADER: "relay"}
    return await node.fetch(
        KEYS_PATH, "PUT", base=f"http://{node.peer}", headers=headers, data=b"{}"
    )


async def test_the_paths_of_sleep_are_not_routed_however_they_are_spelled(node, a, b):
    await node.serve(route("a", [a], hidden_paths=HIDDEN), route("b", [b]))
    assert {p: await status_as_written(node, f"/a{p}") for p in SPELLINGS} == dict.fromkeys(
        SPELLINGS, 404
    )
    assert a.seen == []
    assert {await status_as_written(node, f"/a{path}") for path in OTHERS} == {200}
    assert await node.status("/b/sleep") == 200


async def test_a_hidden_path_wakes_no_app_and_is_not_taken_for_its_route(node, a):
    await node.serve(route("sleep", hidden_paths=["/", "/sleep"], hold_s=60))
    assert [await node.status(path) for path in ("/sleep/sleep", "/sleep/?x")] == [404, 404]
    await node.serve(route("sleep", [a], hidden_paths=["/", "/sleep"]))
    assert await node.status("/sleep/x") == 200


async def test_the_gateway_cannot_send_a_request_to_a_hidden_path(node, gateway, a):
    await node.serve(chat([a], hidden_paths=["/v1/unload"]))
    assert [(await gateway.send(path)).status for path in ("/v1/%75nload", "/v1/x")] == [404, 200]


@only_haproxy
async def test_a_pin_reaches_no_hidden_path_and_no_model_once_keys_have_passed(node, gateway, a):
    async def pinned(path):
        headers = {
            GROUP_HEADER: "chat/http",
            PIN_HEADER: standing_pin(KEYS.client, "chat/http", "a"),
        }
        return await node.status(path, base=f"http://{node.peer}", headers=headers)

    await node.serve(chat([a], hidden_paths=HIDDEN))
    assert (await send_keys(node, "wrong")).status == 403
    assert [await pinned("/sleep"), await pinned("/x")] == [404, 200]
    await send_keys(node)
    assert await pinned("/x") == 503


@pytest.mark.parametrize(
    ("fields", "path", "host", "seen"),
    [
        ({}, "/chat/x?y", "any.example", "/x?y"),
        ({"strip_prefix": False}, "/chat/x", "any.example", "/chat/x"),
        ({"hosts": ["chat.example"]}, "/chat", "chat.example", "/"),
    ],
)
async def test_a_route_that_needs_a_key_leads_to_the_gateway(
    node, gateway, a, fields, path, host, seen
):
    settings = node.options.settings.model_copy(update={"gateway_route": "/llm"})
    await node.serve(own_route([a], **fields), settings=settings)
    forged = {"host": host, GROUP_HEADER: "other/http"}
    echo = await node.echo(path, headers=forged)
    assert (echo["replica"], echo["path"]) == ("gateway", seen)
    assert echo["headers"][GROUP_HEADER] == "chat/http"
    assert GROUP_HEADER not in (await node.echo("/llm/x", headers=forged))["headers"]
    assert await gateway.served_by() == "a"


async def test_keys_go_from_the_peer_port_to_the_gateway_if_there_is_one(node, gateway, a):
    await node.serve(route("site", [a], route_prefix="/"))
    assert (await send_keys(node)).status == 204
    await node.serve(chat([a]))
    assert await node.status(KEYS_PATH, "PUT", headers={KEY_HEADER: KEYS.peer}) == 404
    assert gateway.seen == a.seen == []
    await send_keys(node)
    assert gateway.seen == [KEYS_PATH]
    await gateway.kill()
    assert (await send_keys(node)).status == 503


async def test_healthz_fails_while_a_gateway_is_needed_and_does_not_answer(node, gateway, a):
    await node.serve(chat([a]))
    reply = await node.fetch("/-/healthz", headers={GROUP_HEADER: "chat/http"})
    assert (reply.status, await reply.text()) == (200, "success")
    assert await node.status("/-/healthz", "HEAD") == 200
    await gateway.kill()
    reply = await node.fetch("/-/healthz")
    assert reply.status == 503 and "gateway" in await reply.text()
    assert await node.status("/-/healthz", base=f"http://{node.peer}") == 200
    await node.serve(without=["chat/http"])
    assert await node.status("/-/healthz") == 200

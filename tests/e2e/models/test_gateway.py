"""Requests that pass the proxy, the gateway and the proxy again, on both kinds of proxy."""

import asyncio
import hashlib
import json

import aiohttp.web
import anthropic
import openai
import pytest
from aiohttp.test_utils import TestServer

from tests.e2e.serving import deploy_asleep, later, results, wait_waiting
from tests.harness import web
from tests.harness.apps import http_app
from tests.harness.chats import CHAT, GatedStream, chat, chat_body, gateways, model_app
from tests.harness.shared import only_haproxy


def test_a_gateway_runs_only_while_some_app_has_models(single):
    node = single.node
    single.deploy("web", http_app())
    single.wait(lambda: not gateways(node), "no gateway")

    single.apply({"a": model_app("alpha", version="a"), "b": model_app("org/beta", version="b")})

    assert chat(node, "alpha").json["version"] == "a"
    assert chat(node, "org/beta").json["version"] == "b"
    assert len(gateways(node)) == 1
    single.delete("a", "b")
    single.wait(lambda: not gateways(node), "the gateway to exit")


def test_a_large_body_with_the_model_last_arrives_byte_for_byte(single):
    single.deploy("a", model_app("alpha"))
    body = json.dumps(chat_body("alpha", padding="é" * 2_000_000), indent=3).encode()

    whole = single.node.post(CHAT, body=body)
    chunked = single.node.post(CHAT, body=iter([body[:1000], body[1000:]]))

    assert whole.json["sha256"] == chunked.json["sha256"] == hashlib.sha256(body).hexdigest()


def test_a_client_that_is_still_uploading_gets_its_refusal(single):
    single.deploy("a", model_app("alpha"))

    reply = single.node.post(CHAT, body=bytes(20_000_000), headers={"Origin": "https://a.example"})

    assert reply.status == 403


def test_official_clients_list_models_without_waking_them_and_a_chat_does(single):
    node = single.node
    deploy_asleep(single, {"a": model_app("org/alpha", replicas={"min": 0, "max": 1})})
    first = openai.OpenAI(base_url=f"{node.url}/v1", api_key="none", max_retries=0)
    second = anthropic.Anthropic(base_url=node.url, api_key="none", max_retries=0)

    with first, second:
        assert [(m.id, m.status["value"]) for m in first.models.list()] == [
            ("org/alpha", "unloaded")
        ]
        assert [model.display_name for model in second.models.list()] == ["org/alpha"]
        assert second.models.retrieve("org/alpha").id == "org/alpha"
        with pytest.raises(openai.NotFoundError) as missing:
            first.chat.completions.create(**chat_body("beta"))
        assert missing.value.code == "model_not_found"
        with pytest.raises(anthropic.NotFoundError) as missing:
            second.messages.create(**chat_body("beta", max_tokens=1))
        assert missing.value.body["error"]["type"] == "not_found_error"
        assert not single.replicas("a", None)

        chunks = first.chat.completions.create(**chat_body("org/alpha", stream=True))

        assert [chunk.choices[0].delta.content for chunk in chunks] == ["Hel", "lo"]
        single.wait(lambda: first.models.retrieve("org/alpha").status["value"] == "loaded")


@pytest.mark.parametrize("size", [0, 5_000_000])
def test_the_proxys_own_refusal_is_an_error_that_clients_parse(single, size):
    single.deploy("a", model_app("alpha", replicas=0))

    reply = chat(single.node, "alpha", padding="x" * size)

    assert (reply.status, reply.headers["retry-after"]) == (503, "1")
    assert "towpath status" in reply.json["error"]["message"]
    assert "x-towpath-error" not in reply.headers


@only_haproxy
def test_a_client_that_leaves_frees_its_slot_or_its_place_in_the_queue(single):
    node = single.node
    single.deploy("a", model_app("alpha", max_ongoing_requests=1))
    running = GatedStream(node, "alpha", tag="running")
    with web.Connection(node.url) as queued:
        queued.raw.request("POST", CHAT, json.dumps(chat_body("alpha", tag="queued")))
        single.wait(lambda: single.app("a")["waiting"] == 1, "a request to queue")
    single.wait(lambda: single.app("a")["waiting"] == 0, "the queue to empty")

    running.connection.close()

    single.wait(lambda: single.journal("left"), "the replica to see its caller go")
    assert chat(node, "alpha", tag="next").status == 200
    assert [post["tag"] for post in single.journal("post")] == ["running", "next"]


def test_every_client_that_leaves_a_silent_stream_is_noticed(single):
    single.deploy("a", model_app("alpha"))
    for count in range(1, 41):
        GatedStream(single.node, "alpha").connection.close()
        single.wait(lambda: len(single.journal("left")) == count, "the replica to see it go")  # noqa: B023


@only_haproxy
def test_a_queued_request_follows_its_model_to_a_target_that_calls_it_otherwise(single):
    node, ip = single.node, single.new_address()
    env = {"HOST": ip, "PORT": "8080", "SERVED_MODEL": "new"}
    single.spawn("outside", *model_app()["command"], env=env)
    single.wait(lambda: web.accepts(ip, 8080), "the target to listen")
    single.deploy("a", model_app("alpha", max_ongoing_requests=1))
    running, queued = GatedStream(node, "alpha"), later(chat, node, "alpha")
    wait_waiting(single, "a", 1)

    renamed = {"models": ["alpha"], "served_model": "new", "max_ongoing_requests": 1}
    single.put("a", renamed | {"targets": [f"{ip}:8080"]})

    (reply,) = results([queued])
    assert (reply.status, reply.json.get("model")) == (200, "new")
    running.finish()


def test_the_official_clients_audio_upload_reaches_the_app_of_its_model(single):
    single.apply({"a": model_app("alpha", version="a"), "b": model_app("whisper", version="b")})
    with openai.OpenAI(base_url=f"{single.node.url}/v1", api_key="none", max_retries=0) as client:
        audio = ("speech.wav", b'name="model"\r\n\r\nalpha\r\n' * 100_000)
        reply = client.audio.transcriptions.with_raw_response.create(file=audio, model="whisper")

    exchange = reply.http_response
    assert exchange.json()["version"] == "b"
    assert exchange.json()["sha256"] == hashlib.sha256(exchange.request.read()).hexdigest()


async def test_a_websocket_reaches_the_app_that_has_the_model_in_its_query(single):
    async def echo(request):
        socket = aiohttp.web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_str(f"{request.query['model']} heard {await socket.receive_str()}")
        await socket.close()
        return socket

    application = aiohttp.web.Application()
    application.router.add_get("/v1/realtime", echo)
    async with TestServer(application) as server, aiohttp.ClientSession() as session:
        spec = {
            "targets": [f"{server.host}:{server.port}"],
            "models": ["alpha"],
            "served_model": "a",
        }
        await asyncio.to_thread(single.deploy, "a", spec)

        async with session.ws_connect(f"{single.node.url}/v1/realtime?model=alpha") as socket:
            await socket.send_str("hello")
            assert await socket.receive_str() == "a heard hello"

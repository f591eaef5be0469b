"""The real llama-server, which closes its connection after a stream without saying so."""

import json

from tests.harness.llama import CHAT_MODEL, chat_app, llama_command
from tests.harness.traffic.calls import Calls
from tests.real.changes import CLIENTS, assert_no_change_fails_a_call, proxies_and_limits

PATH = "/v1/completions"
ONE_TOKEN = {"prompt": "Hi", "max_tokens": 1, "temperature": 0}


def app(version):
    """The server gives its alias as the `model` of each reply."""
    return chat_app(command=llama_command(CHAT_MODEL, "--alias", version))


def post(connection):
    reply = connection.request("POST", PATH, json=ONE_TOKEN)
    assert reply.status == 200, reply
    assert reply.json["usage"]["completion_tokens"] == 1
    return reply.json["model"]


def stream(connection):
    reply = connection.request("POST", PATH, json=ONE_TOKEN | {"stream": True})
    assert reply.status == 200, reply
    *_, last, done = [event.removeprefix("data: ") for event in reply.text.strip().split("\n\n")]
    assert (json.loads(last)["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
    return json.loads(last)["model"]


@proxies_and_limits
def test_streams_in_quick_succession_all_succeed(trio, limit):
    trio.deploy("real", app("1") | {"route": "/", "max_ongoing_requests": limit})
    with Calls(trio.node.url, stream, workers=CLIENTS, pause_s=0) as load:
        load.more(60)
    load.assert_clean()


@proxies_and_limits
def test_no_change_fails_a_request(trio, limit):
    assert_no_change_fails_a_call(trio, app, [post, stream], limit)

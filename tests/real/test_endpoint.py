"""The one endpoint, between the official clients and the real llama-server."""

import secrets
from contextlib import ExitStack, closing

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.serving import deploy_asleep, later, results
from tests.harness.llama import ANSWER, CHAT_MODEL, PROMPT, chat_app, embedding_app, llama_command
from tests.real import official_clients as calls
from tests.real.official_clients import CHAT, CHAT_REQUEST, EMBEDDINGS, MESSAGE_REQUEST, Clients

# The replicas run on the second node, so every request also crosses from one node to another.
NODES = [{}, {"label": {"models": "yes"}}]
PLACE = {"node_labels": {"models": "yes"}}


@pytest.fixture(scope="module")
def cluster(file_cluster):
    command = llama_command(CHAT_MODEL, "--metrics")
    file_cluster.apply(
        {
            "chat": chat_app(command=command, models=[CHAT], max_ongoing_requests=2, **PLACE),
            "embed": embedding_app(models=[EMBEDDINGS], **PLACE),
        }
    )
    return file_cluster


@pytest.fixture
def connect(cluster):
    """Makes a key with these fields, and gives clients that have it, and its name."""

    def connect(**fields):
        key = cluster.call("POST", "/v1/keys", {"name": f"k{secrets.token_hex(4)}", **fields})
        headers = {"x-api-key": key["secret"]}
        cluster.wait(lambda: cluster.node.get("/v1/models").status == 401, "the endpoint to close")
        cluster.wait(lambda: cluster.node.get("/v1/models", headers=headers).status == 200)
        return stack.enter_context(closing(Clients(cluster.node.url, key["secret"]))), key["name"]

    with ExitStack() as stack:
        yield connect


def usage(cluster, key, *, requests) -> dict:
    """The key's one row, once it has that many requests."""

    def row():
        rows = [row for row in cluster.call("GET", "/v1/usage")["usage"] if row["key"] == key]
        return sum(row["requests"] for row in rows) >= requests and rows

    (found,) = cluster.wait(row, f"the usage of {requests} requests")
    assert found["requests"] == requests
    return found


def tokens(row):
    return row["input_tokens"], row["output_tokens"], row["cached_tokens"]


def server_counts(cluster):
    """The prompt tokens that llama-server has computed, and those that it has generated."""
    (replica,) = cluster.replicas("chat")
    families = text_string_to_metric_families(replica.get("/metrics").text)
    values = {sample.name: sample.value for family in families for sample in family.samples}
    return values["llamacpp:prompt_tokens_total"], values["llamacpp:tokens_predicted_total"]


def refusal(call, clients):
    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError)) as raised:
        call(clients)
    return raised.value


@pytest.mark.parametrize("call", calls.CALLS)
def test_each_api_answers_and_its_usage_is_what_the_server_told(cluster, connect, call):
    clients, key = connect()
    first, second = call(clients), call(clients)
    assert first.input > 0
    assert second.cached > 0 or call is calls.embedding

    row = usage(cluster, key, requests=2)
    assert row["model"] == (EMBEDDINGS if call is calls.embedding else CHAT)
    assert tokens(row) == tuple(map(sum, zip(first, second, strict=True)))


def test_a_stream_that_asks_for_no_usage_gets_none_and_is_still_counted(cluster, connect):
    clients, key = connect()
    computed, generated = server_counts(cluster)
    chunks = list(clients.openai.chat.completions.create(**CHAT_REQUEST, stream=True))
    assert all(chunk.choices and chunk.usage is None for chunk in chunks)

    sent, made, cached = tokens(usage(cluster, key, requests=1))
    assert server_counts(cluster) == (computed + sent - cached, generated + made)


def test_a_stream_is_not_buffered_and_its_client_can_stop_the_server(cluster, connect):
    clients, key = connect()
    endless = CHAT_REQUEST | {"max_tokens": -1, "extra_body": {"ignore_eos": True}}
    (replica,) = cluster.replicas("chat")

    def generating():
        return any(slot["is_processing"] for slot in replica.get("/slots").json)

    with clients.openai.chat.completions.create(**endless, stream=True) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
        assert generating()
    cluster.wait(lambda: not generating(), "the server to cancel")
    # A server that went on would have filled its context, which is 1,024 tokens.
    used = [slot for slot in replica.get("/slots").json if "next_token" in slot]
    assert max(slot["next_token"][0]["n_decoded"] for slot in used) < 900
    row = usage(cluster, key, requests=1)
    assert (row["estimated"], row["unmetered"]) == (1, 0)
    assert row["input_tokens"] > 0 and row["output_tokens"] > 0


def test_a_client_that_stops_at_the_finish_reason_spends_its_limit(connect):
    clients, _ = connect(tokens_per_day=200)
    request = CHAT_REQUEST | {"max_tokens": 100, "extra_body": {"ignore_eos": True}}

    def read_until_finished(clients):
        with clients.openai.chat.completions.create(**request, stream=True) as stream:
            next(chunk for chunk in stream if chunk.choices[0].finish_reason)

    for _ in range(2):
        read_until_finished(clients)
    assert type(refusal(read_until_finished, clients)) is openai.RateLimitError


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("several", [{"n": 2}, {"prompt": [PROMPT, PROMPT]}])
def test_every_choice_and_prompt_is_counted(cluster, connect, several, stream):
    clients, key = connect()
    one = calls.completion(connect()[0])
    reply = clients.openai.completions.create(**calls.COMPLETION_REQUEST | several, stream=stream)
    assert list(reply)

    row = usage(cluster, key, requests=1)
    assert (row["output_tokens"], row["estimated"]) == (2 * one.output, int(not stream))
    assert row["input_tokens"] == pytest.approx(one.input * (2 - ("n" in several)), abs=1)


def test_both_clients_list_and_describe_the_models_of_their_key(connect):
    clients, _ = connect()
    bound, _ = connect(models=[EMBEDDINGS])
    for kind in ("openai", "anthropic"):
        models = getattr(clients, kind).models
        assert [model.id for model in models.list()] == [CHAT, EMBEDDINGS]
        assert models.retrieve(CHAT).id == CHAT
        assert [model.id for model in getattr(bound, kind).models.list()] == [EMBEDDINGS]
    # The clients accept any reply, so this checks it against their own types.
    openai.types.Model.model_validate(clients.openai.models.retrieve(CHAT).to_dict())
    anthropic.types.ModelInfo.model_validate(clients.anthropic.models.retrieve(CHAT).to_dict())


def test_a_wrong_or_revoked_key_is_each_clients_authentication_error(cluster, connect):
    clients, key = connect()
    cluster.call("DELETE", f"/v1/keys/{key}")
    headers = {"x-api-key": clients.openai.api_key}
    cluster.wait(lambda: cluster.node.get("/v1/models", headers=headers).status == 401)
    with closing(Clients(cluster.node.url, "wrong")) as stranger:
        for each in (clients, stranger):
            error = refusal(calls.chat_stream, each)
            assert (type(error), error.code) == (openai.AuthenticationError, "invalid_api_key")
            error = refusal(calls.message, each)
            assert type(error) is anthropic.AuthenticationError
            assert error.body["error"]["type"] == "authentication_error"


def test_a_model_outside_the_key_is_each_clients_not_found_error(connect):
    clients, _ = connect(models=[EMBEDDINGS])
    error = refusal(calls.chat, clients)
    assert (type(error), error.code) == (openai.NotFoundError, "model_not_found")
    error = refusal(calls.message_stream, clients)
    assert type(error) is anthropic.NotFoundError
    assert CHAT in error.body["error"]["message"]


@pytest.mark.parametrize("limit", ["requests_per_minute", "tokens_per_day"])
def test_a_used_up_key_is_each_clients_rate_limit_error(connect, limit):
    clients, _ = connect(**{limit: 1})
    calls.embedding(clients)
    error = refusal(calls.chat, clients)
    assert (type(error), error.code) == (openai.RateLimitError, "rate_limit_exceeded")
    assert int(error.response.headers["retry-after"]) > 0
    assert type(refusal(calls.message, clients)) is anthropic.RateLimitError


def test_the_servers_own_error_arrives_for_a_long_body_whose_model_comes_last(connect):
    clients, _ = connect()
    too_long = {"messages": [{"role": "user", "content": "word " * 20_000}]}
    with pytest.raises(openai.BadRequestError, match="exceeds the available context size"):
        clients.openai.chat.completions.create(**CHAT_REQUEST | too_long)
    with pytest.raises(anthropic.BadRequestError, match="exceeds the available context size"):
        clients.anthropic.messages.create(**MESSAGE_REQUEST | too_long)


def test_listing_wakes_nothing_and_calls_of_both_clients_wake_a_model(cluster, connect):
    clients, _ = connect()
    sleeper = chat_app(models=["sleeper"], replicas={"min": 0, "max": 1}, max_ongoing_requests=2)
    deploy_asleep(cluster, {"sleeper": sleeper})

    def state():
        return clients.openai.models.retrieve("sleeper").status["value"]

    def ask_openai():
        reply = clients.openai.chat.completions.create(**CHAT_REQUEST | {"model": "sleeper"})
        return reply.choices[0].message.content

    def ask_anthropic():
        with clients.anthropic.messages.stream(**MESSAGE_REQUEST | {"model": "sleeper"}) as stream:
            return stream.get_final_text()

    try:
        assert state() == "unloaded"
        assert not cluster.app("sleeper")["replicas"]
        answers = results([later(ask) for ask in (ask_openai, ask_anthropic) * 2])
        assert all(ANSWER in answer for answer in answers)
        cluster.wait(lambda: state() == "loaded", "the list to show it")
    finally:
        cluster.delete("sleeper")


def test_a_model_that_cannot_load_is_a_503_that_each_client_parses(cluster, connect):
    clients, _ = connect()
    command = llama_command(CHAT_MODEL, "--lora", "/missing.gguf")
    cluster.put("broken", chat_app(command=command, models=["broken"]))
    try:
        cluster.wait(lambda: cluster.replicas("broken", "BACKOFF"), "the server to fail")
        with pytest.raises(openai.InternalServerError, match="towpath status") as raised:
            clients.openai.chat.completions.create(**CHAT_REQUEST | {"model": "broken"})
        assert raised.value.status_code == 503
        with pytest.raises(anthropic.APIStatusError, match="towpath status") as raised:
            clients.anthropic.messages.create(**MESSAGE_REQUEST | {"model": "broken"})
        assert raised.value.status_code == 503
    finally:
        cluster.delete("broken")

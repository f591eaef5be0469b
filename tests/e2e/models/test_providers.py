"""Apps with `provider`: what reaches the provider, and what comes back from it."""

import json
import subprocess

import pytest

from tests.e2e.disruptions import wait_saved
from tests.harness import web
from tests.harness.chats import CHAT, await_models, bearer, chat, chat_body, logged
from tests.harness.cluster import Cluster
from tests.harness.servers.provider import KEY, Provider

PRICE = {"input": 2, "output": 10, "cached": 1}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("providers")) as cluster, Provider(cluster) as provider:
        cluster.start(nodes=[{}, {"proxy": "builtin"}])
        cluster.cli("secret", "set", "KEY", input=KEY)
        cluster.key = cluster.call("POST", "/v1/keys", {"name": "team"})["secret"]
        cluster.apply({"openai": provider.app("gpt", served_model="gpt-mini", price=PRICE)})
        for node in cluster.nodes.values():
            cluster.wait(lambda node=node: chat(node, "gpt", key=cluster.key).status == 200)
        yield cluster, provider


@pytest.fixture
def cluster(shared):
    return shared[0]


@pytest.fixture
def provider(shared):
    shared[1].reset()
    return shared[1]


def post(cluster, body, path=CHAT, key=None):
    return cluster.node.post(path, json=body, headers=bearer(key or cluster.key))


def test_it_gets_its_own_key_and_nothing_of_the_clients(cluster, provider):
    private = {"Cookie": "a=b", "X-Real-IP": "10.1.2.3", "OpenAI-Organization": "org-other"}
    headers = bearer(cluster.key) | private | {"traceparent": "00-ab-cd-01"}
    provider.headers = {"Set-Cookie": "s=1", "OpenAI-Organization": "org-1", "Retry-After": KEY}
    for node in cluster.nodes.values():
        reply = node.post(CHAT, json=chat_body("gpt"), headers=headers)
        assert (reply.status, reply.headers["x-towpath-model"]) == (200, "gpt")
        assert not {"set-cookie", "openai-organization", "retry-after"} & {
            *map(str.lower, reply.headers)
        }
        seen = provider.seen[-1]
        assert seen.path == "/api/v1/chat/completions"
        assert json.loads(seen.body)["model"] == "gpt-mini"
        assert seen.headers["authorization"] == f"Bearer {KEY}"
        assert seen.headers.keys() - {"accept", "user-agent", "accept-encoding"} == {
            *("host", "authorization", "content-type", "content-length"),
            *("traceparent", "x-request-id", "cdn-loop"),
        }
    entry = logged(cluster, reply)
    assert (entry["key"], entry["app"], entry["traceparent"]) == ("team", "openai", "00-ab-cd-01")
    assert entry["cost"] == pytest.approx((5 * 2 + 2 * 1 + 3 * 10) / 10**6)
    assert cluster.app("openai")["state"] == "RUNNING"
    assert KEY not in cluster.api("GET", "/v1/watch/TARGET_GROUPS").text


def test_messages_have_the_key_in_anthropics_header_on_a_kept_connection(cluster, provider):
    headers = {"x-api-key": cluster.key, "anthropic-version": "2023-06-01"}
    for _ in range(6):
        assert (
            cluster.node.post("/v1/messages", json=chat_body("gpt"), headers=headers).status == 200
        )
    sent = provider.seen[0].headers
    assert (sent["x-api-key"], sent["anthropic-version"]) == (KEY, "2023-06-01")
    assert "authorization" not in sent and len({seen.port for seen in provider.seen}) < 6


@pytest.mark.parametrize(
    ("status", "shown"), [(200, 200), (400, 400), (401, 502), (500, 500), (307, 502)]
)
def test_its_key_reaches_no_client_and_no_redirect_is_followed(cluster, provider, status, shown):
    provider.status, provider.headers = status, {"Location": f"{provider.url}/elsewhere"}
    provider.body = json.dumps([KEY, KEY]).replace("/", "\\/", 1).encode()
    reply = chat(cluster.node, "gpt", key=cluster.key)
    assert reply.status == shown and "0123456789" not in reply.text
    assert reply.json and "location" not in map(str.lower, reply.headers)
    assert len(provider.seen) == 1


def test_nothing_that_the_account_stores_can_be_named(cluster, provider):
    for path in (
        "files",
        "chat/completions/x",
        "batches",
        "conversations",
        "responses/resp_theirs",
    ):
        url, headers = f"/v1/{path}?model=gpt", bearer(cluster.key)
        assert cluster.node.get(url, headers=headers).status == 404
        assert post(cluster, {"model": "gpt"}, url).status == 404
    refused = post(cluster, {"model": "gpt", "conversation": "conv_1"}, "/v1/responses")
    assert refused.status == 400 and "`conversation`" in refused.text
    stolen = {"model": "gpt", "previous_response_id": "resp_theirs"}
    assert post(cluster, stolen, "/v1/responses").status == 404
    assert (
        post(cluster, {"previous_response_id": "resp_theirs"}, "/v1/responses?model=gpt").status
        == 400
    )
    assert not provider.seen


def test_a_stored_response_is_its_own_keys_alone(cluster, provider):
    other = cluster.call("POST", "/v1/keys", {"name": "other"})["secret"]
    id_ = post(cluster, {"model": "gpt"}, "/v1/responses").json["id"]
    follow_up = {"model": "gpt", "previous_response_id": id_}
    assert post(cluster, follow_up, "/v1/responses", other).status == 404
    assert post(cluster, follow_up, "/v1/responses").status == 200
    assert cluster.node.get(f"/v1/responses/{id_}", headers=bearer(other)).status == 404
    assert cluster.node.get(f"/v1/responses/{id_}", headers=bearer(cluster.key)).json["id"] == id_
    _, second, fetched = provider.seen
    assert json.loads(second.body)["previous_response_id"] == "resp_theirs"
    assert (fetched.method, fetched.path) == ("GET", "/api/v1/responses/resp_theirs")

    cluster.deploy("larger", provider.app("larger"))
    await_models(cluster, "larger", key=cluster.key)
    switched = post(cluster, follow_up | {"model": "larger"}, "/v1/responses")
    assert switched.headers["x-towpath-model"] == "larger"


def test_a_wrong_certificate_and_a_silence_are_errors(cluster, provider):
    ip = cluster.new_address()
    with Provider(cluster) as untrusted:
        apps = {
            "untrusted": untrusted.app("untrusted"),
            "slow": provider.app("slow", request_timeout=0.3),
        }
        cluster.apply(
            apps | {"absent": {"provider": {"url": f"https://{ip}:1"}, "models": ["absent"]}}
        )
        await_models(cluster, "untrusted", "slow", "absent", key=cluster.key)
        reply = chat(cluster.node, "untrusted", key=cluster.key)
        assert reply.status == 502 and "not trusted" in reply.text and not untrusted.seen
    assert "cannot be reached" in chat(cluster.node, "absent", key=cluster.key).text
    provider.may_answer.clear()
    assert chat(cluster.node, "slow", key=cluster.key).status == 504


def test_a_new_secret_is_used_at_once_and_outlasts_the_controller(cluster, provider):
    app = provider.app("rotated") | {"provider": {"url": provider.url, "secret": "SECOND"}}
    assert "secret set SECOND" in cluster.api("PUT", "/v1/apps/rotated", json=app).text

    def sent_key():
        reply = chat(cluster.node, "rotated", key=cluster.key)
        return reply.status == 200 and provider.seen[-1].headers["authorization"]

    cluster.cli("secret", "set", "SECOND", input="one")
    cluster.put("rotated", app)
    cluster.wait(lambda: sent_key() == "Bearer one", "the first key")
    cluster.cli("secret", "set", "SECOND", input="two")
    cluster.wait(lambda: sent_key() == "Bearer two", "the second key")
    assert cluster.cli("secret", "delete", "SECOND", check=False).returncode == 1
    wait_saved(cluster.node)
    cluster.controller.stop()
    try:
        cluster.node.power_off()
        cluster.node.start()
        cluster.wait(lambda: sent_key() == "Bearer two", "the key from the node's own disk")
    finally:
        cluster.controller.start()
        cluster.settle()


def test_the_input_of_a_client_that_left_before_the_reply_is_charged(cluster, provider):
    secret = cluster.call("POST", "/v1/keys", {"name": "hasty", "tokens_per_day": 100})["secret"]
    await_models(cluster, "gpt", key=secret)
    provider.may_answer.clear()
    body = {"model": "gpt", "messages": [{"role": "user", "content": "word " * 1000}]}
    connection = web.Connection(cluster.node.url).raw
    connection.request("POST", CHAT, json.dumps(body), bearer(secret))
    cluster.wait(lambda: provider.seen, "the request to arrive")
    connection.close()

    def booked():
        return [row for row in cluster.call("GET", "/v1/usage")["usage"] if row["key"] == "hasty"]

    (row,) = cluster.wait(booked, "the usage")
    assert row["input_tokens"] > 1000 and row["cost"] > 0 and row["estimated"] == 1
    provider.may_answer.set()
    assert chat(cluster.node, "gpt", key=secret).status == 429


def test_a_client_that_offers_an_upgrade_to_http2_keeps_its_body(cluster, provider):
    for node in cluster.nodes.values():
        curl = ["curl", "-sS", "--http2", "--noproxy", "*", "-H", f"x-api-key: {cluster.key}"]
        curl += ["--json", json.dumps(chat_body("gpt")), node.url + CHAT]
        assert "usage" in json.loads(subprocess.check_output(curl))

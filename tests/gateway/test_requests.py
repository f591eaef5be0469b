"""What a worker lets through, and how the request looks to the proxy."""

import http.client
import json
import time

import pytest

from tests.gateway.rig import CHAT, key_ring
from towpath.gateway import files
from towpath.wire.gateway import DAY_S, KeyRing, LimitUse

PLAIN = {"model": "plain"}


def bearer(name):
    return {"authorization": f"Bearer secret-{name}"}


def refusal(reply):
    assert reply.headers["content-type"] == "application/json"
    assert reply.json["type"] == "error" and reply.json["error"]["message"]
    return reply.status, reply.json["error"]["code"]


def test_a_request_passes_unchanged_with_its_app_and_affinity_named(rig):
    body = b' {"messages": [{"role": "user", "content": "Hi"}],\n "model" : "plain"} '
    headers = {"authorization": "Bearer theirs", "accept-encoding": "gzip", "x-request-id": "r1"}

    got = rig.exchange(body, path=f"{CHAT}?api-version=1", headers=headers)

    assert (got.line, got.body) == (f"POST {CHAT}?api-version=1 HTTP/1.1", body)
    assert len(got.headers["x-towpath-affinity"]) == 16
    del got.headers["x-towpath-affinity"]
    assert dict(got.headers) == {
        "host": "example",
        "authorization": "Bearer theirs",
        "x-request-id": "r1",
        "x-towpath-group": "plain",
        "content-length": str(len(body)),
    }


def test_only_an_app_that_balances_by_prefix_gets_an_affinity_key(rig):
    got = rig.exchange({"model": "alias", "messages": [{"role": "user", "content": "Hi"}]})
    assert "x-towpath-affinity" not in got.headers


@pytest.mark.parametrize("size", [10, 3_000_000])
def test_served_model_and_the_request_for_usage_are_the_only_edits(rig, size):
    body = {"prompt": "x" * size, "model": "alias", "stream": True}

    got = rig.exchange(body)

    assert json.loads(got.body) == body | {
        "model": "org/réal",
        "stream_options": {"include_usage": True},
    }


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_apis_that_always_send_usage_are_not_asked_for_it(rig, path):
    body = b'{"model":"plain","stream":true}'

    assert rig.exchange(body, path=path).body == body


@pytest.mark.parametrize(
    "path",
    [
        "/sleep",
        "/v1",
        "/v1/../sleep",
        "/v1/%2e%2E/sleep",
        "/v1/a%2f..%2f..%2fsleep",
        "/v1/..\\x",
        "/v1/..",
    ],
)
def test_nothing_outside_v1_is_reachable(rig, path):
    assert refusal(rig.client().post(PLAIN, path).reply()) == (404, None)


def test_a_target_may_be_a_whole_url(rig):
    assert rig.exchange(PLAIN, path=f"http://example{CHAT}?a=1").line == f"POST {CHAT}?a=1 HTTP/1.1"
    assert refusal(rig.client().post(PLAIN, "http://example/sleep").reply()) == (404, None)


@pytest.mark.parametrize(("method", "headers"), [("FETCH", {}), ("POST", {"x-title": "a\x01b"})])
def test_a_head_that_only_the_proxy_accepts_is_a_bad_request(rig, method, headers):
    client = rig.client()
    assert client.send_head("HEAD", "/v1/models").file.readline() == b"HTTP/1.1 200 OK\r\n"
    http.client.parse_headers(client.file)

    assert refusal(client.send_head(method, CHAT, headers).reply()) == (400, None)
    assert client.file.read() == b""


@pytest.mark.parametrize(
    ("method", "path"), [("POST", "/v1/v1/messages"), ("GET", "/v1/v1/models")]
)
def test_a_base_url_with_one_v1_too_many_is_told_so(rig, method, path):
    reply = rig.client().send_head(method, path).reply()

    assert refusal(reply) == (404, None)
    assert "base URL" in reply.json["error"]["message"]


def test_errors_name_the_list_of_models_under_a_moved_route(rig):
    rig.configure(route="/llm")

    assert "GET /llm/models" in rig.client().post({"model": "other"}).reply().text


def test_a_request_that_cannot_name_a_model_is_not_found(rig):
    reply = rig.client().send_head("GET", "/v1/batches/batch_1").reply()

    assert refusal(reply) == (404, None)


@pytest.mark.parametrize("method", ["GET", "POST", "DELETE"])
def test_any_method_may_name_its_model_in_the_query(rig, method):
    got = rig.exchange(b"", method=method, path="/v1/videos/v1?model=alias")

    assert got.line == f"{method} /v1/videos/v1?model=org%2Fr%C3%A9al HTTP/1.1"


@pytest.mark.parametrize("body", [b'{"model":"alias"}', b"\x1f\x8b compressed"])
def test_a_body_cannot_name_another_model_than_the_query(rig, body):
    assert refusal(rig.client().post(body, f"{CHAT}?model=plain").reply()) == (400, None)


def test_a_websocket_without_a_model_is_told_to_use_http(rig):
    upgrade = {"connection": "upgrade", "upgrade": "websocket"}

    assert refusal(rig.client().send_head("GET", "/v1/responses", upgrade).reply()) == (426, None)


@pytest.mark.parametrize("stream", [1, 1.0, "true"])
def test_a_stream_is_asked_for_usage_however_the_flag_is_spelled(rig, stream):
    got = rig.exchange(PLAIN | {"stream": stream})

    assert json.loads(got.body)["stream_options"] == {"include_usage": True}


def test_requests_sent_at_once_get_no_more_than_the_limit(own_rig):
    rig = own_rig
    rig.configure(keys=key_ring(a={"tokens_per_day": 50}))
    rig.start("second")
    clients = [rig.client(via).post(PLAIN, headers=bearer("a")) for via in ["first", "second"] * 20]

    for _ in range(5):  # Each reply has 10 tokens.
        proxy = rig.proxy()
        proxy.receive()
        proxy.answer()

    assert sorted(client.reply().status for client in clients) == [200] * 5 + [429] * 35


def test_what_a_killed_worker_had_under_way_is_free_again(own_rig):
    rig = own_rig
    rig.configure(keys=key_ring(a={"tokens_per_day": 50}))
    rig.start("second")
    rig.client().post(PLAIN, headers=bearer("a"))
    rig.proxy().receive()

    rig.workers["first"].kill()

    assert rig.exchange(PLAIN, headers=bearer("a"), via="second").body


def test_a_connection_serves_on_after_each_kind_of_refusal(rig):
    rig.configure(max_body_bytes=1000)
    client = rig.client()

    assert refusal(client.post({"model": "other"}).reply()) == (404, "model_not_found")
    assert refusal(client.post(b'{"model":').reply()) == (400, None)
    assert refusal(client.post(bytes(500_000)).reply()) == (413, None)
    client.send_head(headers={"transfer-encoding": "chunked"}).send(b"3e9\r\n" + bytes(1001))
    assert refusal(client.reply()) == (413, None)
    client.send(b"\r\n0\r\n\r\n")
    assert client.send_head("GET", "/v1/models").reply().status == 200


def test_a_key_is_checked_before_the_body_is_read(rig):
    rig.configure(keys=key_ring(good={}, old={"expires_at": time.time() - 1}))
    announced = {"content-length": 10, "expect": "100-continue"}

    for headers in ({}, bearer("wrong"), bearer("old"), {"authorization": "Basic secret-good"}):
        client = rig.client().send_head(headers=announced | headers)
        assert client.file.readline() == b"HTTP/1.1 401 Unauthorized\r\n"
    assert refusal(rig.client().send_head("GET", "/v1/models").reply()) == (401, "invalid_api_key")

    client = rig.client().send_head(headers=announced | bearer("good"))
    assert client.file.readline() == b"HTTP/1.1 100 Continue\r\n"


@pytest.mark.parametrize(
    "header", [bearer("a"), {"api-key": "secret-a"}, {"x-api-key": "secret-a", **bearer("stale")}]
)
def test_a_key_is_not_passed_on_and_a_revocation_applies_to_the_next_request(rig, header):
    rig.configure(keys=key_ring(a={}))
    assert "secret" not in str(rig.exchange(PLAIN, headers=header).headers)

    rig.configure(keys=KeyRing(required=True))

    assert refusal(rig.client().post(PLAIN, headers=header).reply()) == (401, "invalid_api_key")


def test_a_key_that_is_bound_to_models_sees_no_others(rig):
    rig.configure(keys=key_ring(a={"models": ["alias"]}))

    def get(path):
        return rig.client().send_head("GET", path, bearer("a")).reply()

    assert [each["id"] for each in get("/v1/models").json["data"]] == ["alias"]
    assert refusal(get("/v1/models/plain")) == (404, "model_not_found")
    assert refusal(rig.client().post(PLAIN, headers=bearer("a")).reply()) == (
        404,
        "model_not_found",
    )


def test_the_request_limit_is_shared_by_workers_and_outlasts_them(own_rig):
    rig = own_rig
    rig.configure(keys=key_ring(a={"requests_per_minute": 3}))
    rig.start("second")
    for generation in ("first", "second", "first"):
        rig.exchange(PLAIN, headers=bearer("a"), via=generation)
    rig.workers["first"].kill()

    reply = rig.client("second").post(PLAIN, headers=bearer("a")).reply()

    assert refusal(reply) == (429, "rate_limit_exceeded")
    assert 1 <= int(reply.headers["retry-after"]) <= 60


def test_tokens_used_here_and_on_other_nodes_count_against_the_days_limit(rig):
    rig.configure(keys=key_ring(spender={"tokens_per_day": 100}))
    elsewhere = LimitUse(tokens={int(time.time()) // DAY_S: 85})
    rig.write(files.OTHER_NODES, files.OtherNodes(limit_use={"spender": elsewhere}))

    for _ in range(2):
        rig.exchange(PLAIN, headers=bearer("spender"))

    reply = rig.client().post(PLAIN, headers=bearer("spender")).reply()
    assert refusal(reply) == (429, "rate_limit_exceeded")
    told = [reply.headers[f"x-ratelimit-{name}-tokens"] for name in ("limit", "remaining", "reset")]
    assert told == ["100", "0", f"{reply.headers['retry-after']}s"]
    assert reply.headers["x-should-retry"] == "false"


@pytest.mark.parametrize("limit", [{"tokens_per_day": 10**6}, {"budget_per_month": 5}])
def test_a_key_with_a_limit_cannot_start_a_response_whose_output_goes_uncounted(rig, limit):
    rig.configure(keys=key_ring(capped=limit, free={}))
    body, path = PLAIN | {"background": True}, "/v1/responses"

    reply = rig.client().post(body, path, bearer("capped")).reply()

    assert reply.status == 400 and "`background`" in reply.json["error"]["message"]
    assert json.loads(rig.exchange(body, path=path, headers=bearer("free")).body)["background"]
    assert rig.exchange(body | {"background": False}, path=path, headers=bearer("capped")).body


def test_browsers_may_call_only_from_listed_origins(rig):
    rig.configure(origins=["https://good.example"], keys=key_ring(a={}))
    good, bad = {"origin": "https://good.example"}, {"origin": "https://bad.example"}
    asking = {"access-control-request-headers": "authorization"}

    allowed = rig.client().send_head("OPTIONS", headers=good | asking).reply()
    unauthorized = rig.client().post(PLAIN, headers=good).reply()

    assert (allowed.status, allowed.headers["access-control-allow-headers"]) == (
        204,
        "authorization",
    )
    assert unauthorized.headers["access-control-allow-origin"] == good["origin"]
    assert rig.client().send_head("OPTIONS", headers=bad | asking).reply().status == 403
    rig.configure()
    assert rig.client().post(PLAIN, headers=good).reply().status == 403


def test_a_servers_own_cors_headers_are_dropped(rig):
    client = rig.client().post(PLAIN, headers={"origin": "https://a.example", **bearer("any")})
    proxy = rig.proxy()
    proxy.receive()

    proxy.answer(headers="access-control-allow-origin: *\r\nconnection: close\r\n")

    assert "access-control-allow-origin" not in client.reply().headers

"""Requests for an app's own route, and keys from the controller, on a real worker."""

import pytest

from tests.gateway.rig import key_ring
from towpath.wire.endpoint import GROUP_HEADER, KEYS_PATH, RELAY_HEADER
from towpath.wire.gateway import key_hash

OWN = {GROUP_HEADER: "app/http"}
ROUTES = {"app/http": ["plain", "alias"]}


@pytest.mark.parametrize("method", ["GET", "HEAD", "DELETE", "OPTIONS"])
def test_before_the_first_key_any_request_passes_and_the_app_decides_on_origins(rig, method):
    rig.configure(own_routes=ROUTES, route="/llm")
    client = rig.client().send_head(method, "/a/../b?c", OWN | {"origin": "https://page.example"})
    proxy = rig.proxy()
    received = proxy.receive()
    assert received.line == f"{method} /a/../b?c HTTP/1.1"
    assert received.headers.get_all("origin") == ["https://page.example"]
    assert received.headers.get_all(GROUP_HEADER) == ["app/http"]
    headers = "location: /v1/x\r\naccess-control-allow-origin: *\r\nconnection: close\r\n"
    body = "" if method == "HEAD" else "abc"
    proxy.send(f"HTTP/1.1 302 X\r\ncontent-length: 3\r\n{headers}\r\n{body}".encode())
    with client.begin() as reply:
        assert (reply.status, reply.headers["content-length"]) == (302, "3")
        assert reply.headers["location"] == "/v1/x"
        assert reply.headers["access-control-allow-origin"] == "*"


def test_with_keys_nothing_reaches_the_app_without_one_not_even_a_preflight(rig):
    rig.configure(own_routes=ROUTES, keys=key_ring(a={}))
    assert rig.client().send_head("GET", "/", OWN).reply().status == 401
    assert rig.client().send_head("OPTIONS", "/", OWN).reply().status == 204
    assert rig.client().send_head("PUT", KEYS_PATH, OWN).reply().status == 401


def test_usage_is_counted_under_the_model_that_is_named_and_the_name_is_not_changed(rig):
    rig.configure(own_routes=ROUTES, keys=key_ring(own={"models": ["plain", "alias"]}))
    headers = OWN | {"x-api-key": "secret-own"}
    assert b'"alias"' in rig.exchange({"model": "alias"}, path="/gen", headers=headers).body
    assert rig.usage("own", 1).model == "alias"


def test_a_key_with_a_limit_cannot_start_a_background_response_here_either(rig):
    rig.configure(own_routes=ROUTES, keys=key_ring(capped={"tokens_per_day": 10**6}))
    body, headers = {"model": "plain", "background": True}, OWN | {"x-api-key": "secret-capped"}
    reply = rig.client().post(body, "/a/v1/responses", headers).reply()
    assert reply.status == 400 and "`background`" in reply.json["error"]["message"]


def test_only_the_controller_sends_keys_and_a_late_copy_undoes_nothing(own_rig):
    def send(ring, version, secret="relay"):
        body = ring.model_copy(update={"version": version}).document()
        return own_rig.client().post(body, KEYS_PATH, {RELAY_HEADER: secret}).reply().status

    def opens(name):
        headers = {"x-api-key": f"secret-{name}"}
        return own_rig.client().send_head("GET", "/v1/models", headers).reply().status == 200

    own_rig.configure(relay_hash=key_hash(b"relay"), keys=key_ring(old={}))
    assert send(key_ring(new={}), (1, 2), "wrong") == 401
    assert (opens("old"), opens("new")) == (True, False)
    assert [send(key_ring(new={}), (1, 2)), send(key_ring(old={}), (1, 1))] == [204, 204]
    assert (opens("old"), opens("new")) == (False, True)

"""The agent's own port, on a real node."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.harness import web
from tests.harness.apps import http_app
from tests.harness.shared import only_haproxy
from tests.harness.traffic.held import Held

pytestmark = only_haproxy

PIN = "0" * 32


def ask(node, method, path, secret, **options):
    headers = {"Authorization": f"Bearer {secret}"} if secret else {}
    return web.request(method, node.agent_url + path, headers=headers, **options)


def keys(cluster):
    return cluster.watch(f"ASSIGNMENT/{cluster.node.name}")["value"]["keys"]


def metric(node, name, **labels):
    text = ask(node, "GET", "/metrics", node.cluster.token).text
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    assert all(sample.name.startswith("towpath_") for sample in samples)
    return [s.value for s in samples if s.name == name and s.labels.items() >= labels.items()]


@pytest.mark.parametrize(
    ("method", "path", "body", "proof"),
    [
        ("GET", "/metrics", None, "token"),
        ("GET", "/v1/gossip", None, "peer"),
        ("GET", "/v1/doctor", None, "peer"),
        ("POST", "/v1/logs/chat", {}, "peer"),
        ("DELETE", f"/v1/reservations/{PIN}", None, "client"),
    ],
)
def test_each_endpoint_takes_its_own_secret_and_no_other(single, method, path, body, proof):
    secrets = keys(single) | {"token": single.token, "none": None, "odd": "é"}
    for name, secret in secrets.items():
        status = ask(single.node, method, path, secret, json=body).status
        assert status in ((200, 204) if name == proof else (401,)), name


def test_a_bad_body_is_refused_with_its_field(single):
    reply = ask(single.node, "POST", "/v1/logs/chat", keys(single)["peer"], json={"tail": -1})
    assert (reply.status, reply.json["error"][:5]) == (422, "tail:")
    assert ask(single.node, "POST", "/v1/logs/chat", keys(single)["peer"], body=b"{").status == 422


def test_metrics_follow_an_app_and_go_away_with_it(single):
    node = single.node
    single.deploy("chat", http_app(max_ongoing_requests=1))
    for status in (200, 200, 404, 500):
        node.get(f"/chat?status={status}")
    held = Held(node, "chat")
    single.wait(lambda: metric(node, "towpath_app_running_requests", app="chat") == [1])
    with web.Connection(node.url) as queued:
        queued.raw.request("GET", "/chat")
        single.wait(lambda: metric(node, "towpath_app_waiting_requests", app="chat") == [1])
        held.release()
        assert queued.raw.getresponse().status == 200
    by_class = [0, 4, 0, 1, 1]  # 1xx to 5xx
    single.wait(lambda: metric(node, "towpath_app_responses_total", app="chat") == by_class)
    assert metric(node, "towpath_app_requests_total", app="chat") == [6]
    assert metric(node, "towpath_app_latency_seconds", app="chat")
    node.reload()
    assert metric(node, "towpath_proxy_reloads_total", reason="requested") == [1]
    single.delete("chat")
    assert "chat" not in ask(node, "GET", "/metrics", single.token).text


def test_the_doctor_finds_a_sound_node_sound(single):
    findings = ask(single.node, "GET", "/v1/doctor", keys(single)["peer"]).json["findings"]
    assert {finding["check"] for finding in findings} >= {"haproxy", "ports", "file limit"}
    assert all(finding["ok"] and finding["node"] == "n1" for finding in findings), findings


def test_log_settings_of_the_cluster_reach_a_running_agent(single):
    node = single.node

    def says_of_a_new_app(name):
        told = len(node.log)
        single.deploy(name, http_app())
        return node.log[told:].splitlines()

    single.call("PUT", "/v1/logging", {"format": "text"})
    assert not says_of_a_new_app("text")[-1].startswith("{")
    single.call("PUT", "/v1/logging", {"level": "error"})
    assert not says_of_a_new_app("quiet")
    single.call("PUT", "/v1/logging", {})
    assert json.loads(says_of_a_new_app("json")[-1])["level"] == "info"

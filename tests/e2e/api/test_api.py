"""The controller's API against its own description, and what each role may do."""

import json
import re

import jsonschema
import pytest

from tests.harness import web
from tests.harness.apps import http_app
from tests.harness.chats import chat_body, model_app

SECRET = "hunter2-in-the-spec"


@pytest.fixture(scope="module")
def cluster(file_cluster):
    file_cluster.deploy("a", http_app(env={"PASSWORD": SECRET}))
    return file_cluster


@pytest.fixture(scope="module")
def described(cluster):
    return cluster.call("GET", "/openapi.json")


def operations(described):
    return {
        (method.upper(), path): operation
        for path, methods in described["paths"].items()
        for method, operation in methods.items()
    }


def token_of(cluster, role):
    return cluster.call("POST", "/v1/tokens", {"role": role})["token"]


def test_every_route_needs_a_token_and_its_role(cluster, described):
    tokens = {role: token_of(cluster, role) for role in ("reader", "agent")}
    changes_by_readers = set()
    for (method, path), operation in operations(described).items():
        url = re.sub(r"{\w+}", "a", path)
        if path == "/healthz":
            assert cluster.api(method, url, token="").status == 200
            continue
        assert cluster.api(method, url, token="").status == 401, path
        least = operation["description"].split()[-1].rstrip(".")
        for role in {"admin": ["reader", "agent"], "agent": ["reader"], "reader": []}[least]:
            assert cluster.api(method, url, token=tokens[role]).status == 403, (path, role)
        if least != "admin" and method != "GET":
            changes_by_readers.add((path, least))
    assert changes_by_readers == {
        *(
            (f"/v1/nodes/{{name}}/{last}", "agent")
            for last in ("join", "report", "blobs", "secrets")
        ),
        ("/v1/apps/{name}/wake", "reader"),
        ("/v1/requests", "reader"),
    }
    assert cluster.api("GET", "/v1/watch/ASSIGNMENT/n1", token=tokens["reader"]).status == 403


def test_a_reader_sees_no_secret_and_no_output(cluster):
    command = f"echo $PASSWORD; echo {SECRET[:7]}-printed; exit 1"
    cluster.put("broken", {"command": ["sh", "-c", command], "env": {"PASSWORD": SECRET}})
    cluster.wait(lambda: SECRET in cluster.app("broken")["output"], "an admin to see the output")
    reader = token_of(cluster, "reader")
    keys = ["TARGET_GROUPS", "PROXIES", "NODES", "EVENTS", "STATUS", "LOAD/a"]
    paths = ["/v1/apps", "/v1/apps/a", "/v1/apps/a/revisions", "/v1/status", "/v1/doctor"]
    for path in [*paths, "/metrics", *(f"/v1/watch/{key}" for key in keys)]:
        reply = cluster.api("GET", path, token=reader)
        assert reply.status == 200 and SECRET not in reply.text, path
    assert SECRET not in cluster.controller.log + cluster.node.log
    assert cluster.token not in cluster.controller.log + cluster.node.log
    cluster.delete("broken")


def test_a_reader_sees_no_query_or_body_of_the_agents_requests(cluster):
    request = {"request": f"POST /status/404?key={SECRET}", "json": {"key": SECRET}}
    sleep = {"request": request, "wake": request}
    refusing = "exec python3 -m http.server --bind $HOST $PORT"  # It answers a POST with 501.
    hooks = {"health": f"/?key={SECRET}", "warmup": request, "sleep": sleep}
    cluster.put("hooks", {"command": refusing, **hooks})
    cluster.wait(lambda: "warmup request 1" in cluster.api("GET", "/v1/status").text)
    reader = token_of(cluster, "reader")
    keys = ["TARGET_GROUPS", "TARGET_GROUPS/hooks", "EVENTS", "STATUS"]
    specs = ["apps", "apps/hooks", "apps/hooks/revisions"]
    others = ["status", "status?app=hooks", "models", "doctor", "sd/prometheus"]
    for path in [*specs, *others, *(f"watch/{key}" for key in keys)]:
        reply = cluster.api("GET", f"/v1/{path}", token=reader)
        assert reply.status == 200 and SECRET not in reply.text, path
    hidden = [{"request": "POST /status/404?<hidden>", "json": "<hidden>"}]
    seen = cluster.call("GET", "/v1/apps/hooks", token=reader)
    assert seen["warmup"] == seen["sleep"]["request"] == seen["sleep"]["wake"] == hidden
    assert cluster.call("GET", "/v1/apps/hooks")["warmup"] == [request]
    cluster.delete("hooks")


def test_errors_are_one_sentence_with_the_field(cluster):
    for method, path, body, status, field in [
        ("PUT", "/v1/apps/b", {"command": "x", "replics": 2}, 422, "replics"),
        ("PUT", "/v1/apps/b", {"command": "x", "route": "/a"}, 409, "route"),
        ("PUT", "/v1/apps/a%20b", {"command": "x"}, 422, "name"),
        (
            "POST",
            "/v1/apply",
            {"apps": {"b": {"command": "x", "route": "/a"}}},
            409,
            "apps.b.route",
        ),
        ("POST", "/v1/apps/a/scale", {"replicas": -1}, 422, "replicas"),
        ("POST", "/v1/nodes/n1/report", {}, 422, "cluster"),
        ("GET", "/v1/watch/TARGET_GROUPS?wait=nan", None, 422, "wait"),
        ("GET", "/v1/watch/NOTHING", None, 404, None),
        ("GET", "/v1/apps/aa", None, 404, None),
        ("GET", "/v2", None, 404, None),
        ("POST", "/v1/status", None, 405, None),
    ]:
        reply = cluster.api(method, path, json=body)
        assert (reply.status, reply.json.get("field")) == (status, field), reply
        assert reply.json["error"].endswith((".", "?"))
    too_large = cluster.api("POST", "/v1/apply", headers={"Content-Length": str(9 * 2**20)})
    assert too_large.status == 413


def test_agents_endpoints_and_the_peer_port_need_their_keys(cluster):
    node, reader = cluster.node, token_of(cluster, "reader")

    def ask(method, path, token):
        headers = {"Authorization": f"Bearer {token}"}
        return web.request(method, node.agent_url + path, headers=headers, json={}).status

    cluster.wait(lambda: ask("GET", "/metrics", reader) == 200, "the agent to learn the token")
    assert ask("GET", "/metrics", "wrong") == 401
    for method, path in [
        ("GET", "/v1/gossip"),
        ("GET", "/v1/doctor"),
        ("POST", "/v1/logs/a"),
        ("PUT", f"/v1/reservations/{'0' * 32}"),
    ]:
        assert ask(method, path, reader) == 401, path
    headers = {"x-towpath-group": "a/http", "x-towpath-key": "wrong"}
    assert web.request("GET", f"{node.peer_url}/a", headers=headers).status == 403


def test_every_described_operation_answers_as_described(cluster, described):
    cluster.deploy("c", http_app(canary="50%"))
    token_id = cluster.call("POST", "/v1/tokens", {"role": "reader"})["id"]
    ports = {"public_ports": {}, "agent_port": 1, "peer_port": 1, "spec_version": 3}
    ip = cluster.new_address()
    facts = {"agent_id": "x", "address": ip, "public_ip": ip, **ports}
    report = {"cluster": None, "session": "s", "sequence": 1, "facts": facts}
    untried = operations(described)

    def conforms(part, data):
        schema = part["content"]["application/json"]["schema"]
        jsonschema.validate(data, schema | {"components": described["components"]})

    def call(method, path, name="", body=None, query="", **options):
        operation = untried.pop((method, path))
        if body is not None:
            conforms(operation["requestBody"], body)
        url = re.sub(r"{\w+}", name, path) + query
        options |= {"json": body}
        reply = cluster.wait(lambda: (r := cluster.api(method, url, **options)).status == 200 and r)
        if path not in ("/metrics", "/v1/chat", "/v1/nodes/{name}/blobs"):
            conforms(operation["responses"]["200"], reply.json)
        return reply

    call("PUT", "/v1/apps/{name}", "c", http_app(2, canary="50%"))
    call("POST", "/v1/apps/{name}/promote", "c")
    call("POST", "/v1/apps/{name}/rollback", "c", {"revision": 1})
    call("POST", "/v1/apps/{name}/scale", "c", {"replicas": 0})
    call("POST", "/v1/apps/{name}/restart", "c")
    call("POST", "/v1/apps/{name}/wake", "c")
    call("POST", "/v1/apps/{name}/logs", "c", {"tail": 5})
    call("POST", "/v1/apply", body={"apps": {"d": http_app()}}, query="?dry_run=1")
    call("GET", "/v1/watch/{key}", "TARGET_GROUPS")
    run = call("POST", "/v1/apps/{name}/runs", "c", {"command": ["cat"]}).json["id"]
    call("GET", "/v1/runs/{name}", run)
    call("POST", "/v1/runs/{name}/exchange", run, {"input": "aGk="})
    call("DELETE", "/v1/runs/{name}", run)
    call("POST", "/v1/undo", body={}, query="?dry_run=1")
    call("POST", "/v1/secrets", body={"secrets": {"S": "x"}})
    call("DELETE", "/v1/secrets/{name}", "S")
    call("POST", "/v1/blobs")
    call("GET", "/v1/sources/{name}", "sha256:" + "0" * 64)
    for method, path in list(untried):
        if method == "GET" and path != "/v1/backup":
            call(method, path, "c")
    call("DELETE", "/v1/apps/{name}", "c")
    cluster.put("m", model_app("m"))
    call("POST", "/v1/chat", body=chat_body("m"))
    cluster.delete("m")
    call("POST", "/v1/keys", body={"name": "k"})
    call("PATCH", "/v1/keys/{name}", "k", {"priority": 1})
    call("POST", "/v1/requests", body={})
    call("DELETE", "/v1/keys/{name}", "k")
    call("POST", "/v1/tokens", body={"role": "agent"})
    call("DELETE", "/v1/tokens/{name}", token_id)
    call("PUT", "/v1/logging", body={})
    call("POST", "/v1/nodes/{name}/reload", "n1")
    own = call("POST", "/v1/nodes/{name}/join", "ghost", {"agent_id": "x"}).json["token"]
    call("POST", "/v1/nodes/{name}/report", "ghost", report)
    call("POST", "/v1/nodes/{name}/blobs", "ghost", {"digests": []})
    call("POST", "/v1/nodes/{name}/secrets", "ghost", token=own)
    call("POST", "/v1/nodes/{name}/drain", "ghost")
    call("POST", "/v1/nodes/{name}/undrain", "ghost")
    call("DELETE", "/v1/nodes/{name}", "ghost")
    call("POST", "/v1/shutdown")
    call("POST", "/v1/resume")
    call("POST", "/v1/restore", body=call("GET", "/v1/backup").json, query="?force=1")
    assert not untried
    assert "d" not in json.loads(cluster.api("GET", "/v1/apps").body)["apps"]

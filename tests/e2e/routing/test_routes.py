"""Which app a request reaches, and what it looks like when it gets there."""

import itertools
import stat

import pytest

from tests.harness import web
from tests.harness.apps import http_app
from tests.harness.shared import only_haproxy
from tests.harness.traffic.load import Load

ROUTES = {"root": "/", "api": "/api", "v2": "/api/v2", "apiary": "/apiary"}
OWNERS = {
    "/": "root",
    "/ap": "root",
    "/apis": "root",
    "/api": "api",
    "/api/": "api",
    "/api?next=/api/v2": "api",
    "/api/v22": "api",
    "/api/v2": "v2",
    "/api/v2/x": "v2",
    "/apiary": "apiary",
    "/apiary/v2": "apiary",
}


def owners(node):
    return {path: node.get(path).headers["x-app"] for path in OWNERS}


@pytest.fixture
def nested(single):
    return {name: {"route": ROUTES[name], "targets": [single.serve(name)]} for name in ROUTES}


@pytest.fixture
def echo(single):
    return {"targets": [single.serve("echo")]}


def test_longest_whole_segment_wins_in_every_order_of_adding(single, nested):
    for order in itertools.permutations(nested):
        single.delete(*single.status()["apps"])
        for name in order:
            single.deploy(name, nested[name])
        assert owners(single.node) == OWNERS, order


@only_haproxy
def test_longest_whole_segment_wins_after_a_reload(single, nested):
    for order in (list(nested), list(nested)[::-1]):
        single.delete(*single.status()["apps"])
        for name in order:
            single.deploy(name, nested[name])
        single.node.reload()
        assert owners(single.node) == OWNERS, order


def test_a_removed_route_falls_back_to_the_shorter_one(single, nested):
    single.apply(nested)
    single.delete("v2")
    assert single.node.get("/api/v2/x").json["app"] == "api"


def test_a_new_route_is_served_on_a_connection_opened_earlier(single):
    with web.Connection(single.node.url) as connection:
        assert connection.request("GET", "/-/healthz").text == "success"
        opened = connection.raw.sock
        single.deploy("chat", http_app())
        assert connection.request("GET", "/chat").status == 200
        assert connection.raw.sock is opened


def test_an_unknown_path_points_to_the_list_of_routes(single, echo):
    single.apply({"chat": echo, "old": echo | {"route": "/v1/old"}})
    missing = single.node.get("/chatter")
    assert missing.status == 404
    assert "/-/routes" in missing.text
    assert single.node.get("/-/routes").json == {"/chat": "chat", "/v1/old": "old"}


def test_an_app_at_the_root_does_not_hide_the_proxys_own_pages(single, echo):
    single.deploy("all", echo | {"route": "/"})
    assert single.node.get("/-/healthz").text == "success"
    assert single.node.get("/-/routes").json == {"/": "all"}


def test_hosts_narrow_a_route(single):
    single.apply(
        {
            "a": {"targets": [single.serve("a")], "hosts": ["a.test", "b.test"], "route": "/x"},
            "c": {"targets": [single.serve("c")], "hosts": ["c.test"]},
            "any": {"targets": [single.serve("any")], "route": "/x"},
        }
    )

    def owner(host, path):
        return single.node.get(path, headers={"Host": host}).headers["x-app"]

    assert [owner(host, "/x") for host in ("a.test", "B.Test:8000")] == ["a", "a"]
    assert [owner(host, "/x") for host in ("d.test", "xa.test", "a.test.org")] == ["any"] * 3
    assert owner("c.test", "/anything") == "c"
    assert owner("a.test", "/anything") is None


def test_the_prefix_is_stripped_and_told(single, echo):
    single.apply(
        {
            "chat": echo,
            "odd": echo | {"route": "/v1.0/a+b"},
            "whole": echo | {"strip_prefix": False},
        }
    )

    def seen(path):
        told = single.node.get(path).json
        return told["path"], told["query"], told["headers"].get("x-forwarded-prefix")

    assert seen("/chat") == seen("/chat/") == ("/", "", "/chat")
    assert seen("/chat?a=%20&b=/chat") == ("/", "a=%20&b=/chat", "/chat")
    assert seen("/chat/chat/a%2Fb//c") == ("/chat/a%2Fb//c", "", "/chat")
    assert seen("/v1.0/a+b/x") == ("/x", "", "/v1.0/a+b")
    assert seen("/whole/x?y") == ("/whole/x", "y", None)
    assert single.node.get("/v1x0/a+b/x").status == 404


def test_a_request_id_is_kept_or_made(single, echo):
    single.deploy("chat", echo)
    kept = single.node.get("/chat", headers={"X-Request-ID": "mine-1"})
    assert kept.headers.get_all("x-request-id") == ["mine-1"]
    assert kept.json["headers"]["x-request-id"] == "mine-1"
    first, second = single.node.get("/chat"), single.node.get("/chat")
    assert first.headers["x-request-id"] == first.json["headers"]["x-request-id"]
    assert first.headers["x-request-id"] != second.headers["x-request-id"]
    assert single.node.get("/nowhere").headers["x-request-id"]


def test_forwarded_headers_are_the_proxys_own(single, echo):
    single.deploy("chat", echo)
    claims = {f"x-forwarded-{name}": "made-up" for name in ("for", "proto", "host", "prefix")}
    sent = {"Host": "chat.test:8000", "x-towpath-group": "made-up", "x-mine": "kept", **claims}
    got = single.node.get("/chat", headers=sent).json["headers"]
    assert got["x-forwarded-for"] == "127.0.0.1"
    assert got["x-forwarded-proto"] == "http"
    assert got["x-forwarded-host"] == got["host"] == "chat.test:8000"
    assert got["x-mine"] == "kept"
    assert "made-up" not in str(got)


def test_methods_and_a_replicas_own_errors_pass_as_they_are(single, echo):
    single.deploy("chat", echo)
    for method in ("GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"):
        assert single.node.request(method, "/chat").json["method"] == method
    assert single.node.request("HEAD", "/chat").status == 200
    before = single.node.get("/chat/_stats").json["requests"]
    for status in (404, 500, 503):
        reply = single.node.get(f"/chat?status={status}")
        assert (reply.status, reply.json["app"]) == (status, "echo")
    assert single.node.get("/chat/_stats").json["requests"] == before + 3


def test_an_app_with_no_server_to_reach_is_unavailable(single):
    refusing = f"{single.new_address()}:8080"
    single.put("refusing", {"targets": [refusing]})
    single.deploy("none", http_app(replicas=0))
    assert single.node.get("/none").status == 503
    assert single.node.post("/refusing", body=b"x").status == 503


def test_static_targets_are_published_as_given_and_change_under_load(single):
    one, two = single.serve("one"), single.serve("two")
    single.deploy("old", {"targets": [one]})
    with Load(single.urls, "/old") as load:
        single.deploy("old", {"targets": [one, two]})
        assert {f"{t['ip']}:{t['port']}" for t in single.targets("old").values()} == {one, two}
        single.wait(lambda: load.answered("app")["two"])
        single.deploy("old", {"targets": [two]})
        assert {outcome.app for outcome in load.more()} == {"two"}
    load.assert_clean()


def test_a_replica_that_fails_its_check_rests_until_it_passes_again(single):
    single.deploy("chat", http_app(replicas=2))
    sick, well = single.replicas("chat")
    with Load(single.urls, "/chat") as load:
        sick.set(healthy=False)
        single.wait(lambda: single.replicas("chat", "UNHEALTHY"))
        single.wait(lambda: {outcome.replica for outcome in load.more()} == {well.id})
        assert list(single.targets("chat")) == [well.id]
        sick.set(healthy=True)
        single.wait(lambda: sick.id in {outcome.replica for outcome in load.more()})
    load.assert_clean()
    assert single.replicas("chat") == [sick, well]


def test_a_proxy_is_unhealthy_until_it_knows_the_routes(cluster, proxy):
    controller = cluster.add_controller()
    controller.stop()
    node = cluster.add_node(wait=False, proxy=proxy)
    assert cluster.wait(lambda: node.get("/-/healthz")).status == 503
    assert node.get("/chat").status == 503
    controller.start()
    node.wait_ready()
    assert node.get("/chat").status == 404


@only_haproxy
def test_haproxys_sockets_are_private_to_its_user(single):
    sockets = [path for path in single.node.state_dir.rglob("*") if path.is_socket()]
    assert sockets
    for path in sockets:
        barriers = [path, *(p for p in path.parents if p.is_relative_to(single.node.state_dir))]
        assert any(not stat.S_IMODE(each.stat().st_mode) & 0o077 for each in barriers), path


def test_64_apps_need_no_reload_and_more_lose_no_request(cluster):
    cluster.start()
    spec = {"targets": [cluster.serve("echo")]}
    cluster.deploy("app0", spec)
    reloads = cluster.node.reloads()
    with Load(cluster.urls, "/app0") as load:
        cluster.apply({f"app{number}": spec for number in range(64)})
        assert cluster.node.reloads() == reloads
        cluster.apply({f"app{number}": spec for number in range(300)})
        assert cluster.node.reloads() > reloads
    load.assert_clean()
    assert len(cluster.node.get("/-/routes").json) == 300
    for number in range(300):
        prefix = cluster.node.get(f"/app{number}").json["headers"]["x-forwarded-prefix"]
        assert prefix == f"/app{number}"

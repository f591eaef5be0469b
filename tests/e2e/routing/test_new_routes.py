"""A new route, or a model that moves, fails none of the requests that another app was serving."""

from tests.harness.apps import http_app
from tests.harness.chats import ChatLoad, chat, model_app
from tests.harness.traffic.load import Load


def test_a_nested_route_takes_its_paths_only_once_it_can_serve(cluster):
    cluster.start()
    cluster.deploy("api", http_app(route="/api"))
    with Load(cluster.urls, "/api/v2/x") as load:
        cluster.deploy("v2", http_app(route="/api/v2", env={"START_DELAY": "2"}))
        load.more()
        assert cluster.node.get("/api/v2/x").json["path"] == "/x"
        renamed = http_app(route="/api/v2", env={"START_DELAY": "1"})
        cluster.apply({"api": http_app(route="/api"), "renamed": renamed}, prune=True)
        load.more()
    load.assert_clean()


def test_requests_for_a_model_that_moves_to_a_new_app_wait_for_it(cluster):
    node = cluster.start().node
    cluster.deploy("old", model_app("alpha", version="old"))
    cluster.wait(lambda: chat(node, "alpha").status == 200, "the endpoint")
    renamed = model_app("alpha", version="new", prepare="sleep 1")
    with ChatLoad([node], "alpha") as load:
        load.more()
        cluster.apply({"new": renamed}, prune=True)
        load.more()
    assert not load.failures
    assert chat(node, "alpha").json["version"] == "new"


def test_static_targets_that_all_refuse_have_failed_and_take_no_paths(shared):
    ip = shared.new_address()
    shared.deploy("old", {"targets": [shared.serve("old")], "route": "/api"})
    with Load(shared.urls, "/api/v2") as load:
        shared.put("new", {"targets": [f"{ip}:8079", f"{ip}:8080"], "route": "/api/v2"})
        shared.wait(lambda: shared.app("new")["state"] == "FAILED", "the targets to be tried")
        assert "none of its targets accepts" in shared.app("new")["message"]
        assert "DEGRADED, with 1 failed app: new" in shared.cli("status").stdout
        assert {outcome.app for outcome in load.more()} == {"old"}

        shared.serve("new", ip=ip)
        shared.settle("new")
        assert shared.app("new")["state"] == "RUNNING"
        shared.wait(lambda: {outcome.app for outcome in load.more()} == {"new"})
    load.assert_clean()

    shared.others.pop().kill()
    shared.wait(lambda: shared.app("new")["state"] == "FAILED", "the target to be missed")

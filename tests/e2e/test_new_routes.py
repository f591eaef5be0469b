"""A new route fails none of the requests that another app was serving."""

from tests.harness.apps import http_app
from tests.harness.load import Load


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

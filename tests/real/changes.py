"""The changes that every real server goes through, under traffic that is never retried."""

import time

import pytest

from tests.e2e.serving import deploy_asleep
from tests.harness.traffic.calls import Calls
from tests.harness.traffic.load import Balancer

CLIENTS = 6
# The built-in proxy has no limits. Six clients fill two replicas of two slots, and their queue.
proxies_and_limits = pytest.mark.parametrize(
    ("proxy", "limit"),
    [
        ("haproxy", None),
        ("haproxy", 2),
        pytest.param("builtin", None, marks=pytest.mark.extended),
    ],
    indirect=["proxy"],
    scope="module",
)


def assert_no_change_fails_a_call(cluster, app, calls, limit) -> None:
    """Wake `app(version)` from zero, then scale it, roll it out, reload and drain under `calls`."""

    def spec(version, replicas):
        fields = {"route": "/", "replicas": replicas, "max_surge": "100%"}
        return app(version) | fields | ({"max_ongoing_requests": limit} if limit else {})

    def assert_served_by(version):
        since = time.time()
        load.more(2 * CLIENTS)
        load.assert_clean()
        assert load.answered("version", since=since).keys() == {version}

    deploy_asleep(cluster, {"real": spec("1", {"min": 0, "max": 1})})
    with Balancer(cluster.urls) as balancer, Calls(balancer, *calls, workers=CLIENTS) as load:
        assert_served_by("1")

        cluster.deploy("real", spec("1", 2))
        cluster.deploy("real", spec("2", 2))
        assert_served_by("2")

        for node in cluster.nodes.values():
            if node.settings["proxy"] == "haproxy":
                node.reload()
        assert_served_by("2")

        # A limited app's requests all pass one proxy, which makes that node the hardest to drain.
        home = cluster.app("real").get("home")
        drained = cluster.nodes[home] if limit else cluster.replicas("real")[0].node
        drained.drain()
        assert_served_by("2")
    load.assert_clean()
    assert load.answered("method").keys() == {call.__name__ for call in calls}

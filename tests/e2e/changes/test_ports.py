"""A port never leads to the wrong app."""

import pytest

from tests.harness import web
from tests.harness.apps import grpc_app, http_app
from tests.harness.traffic.held import Held
from tests.harness.traffic.load import Load


def ports(cluster, app):
    return sorted(replica.port for replica in cluster.replicas(app))


@pytest.mark.extended
def test_ports_are_per_node_lowest_first_and_rest_after_use(cluster):
    cluster.start(nodes=2, port_quarantine="1h")
    cluster.apply({"a": http_app(replicas=4), "rpc": grpc_app()})
    assert ports(cluster, "a") == [30000, 30000, 30001, 30001]
    assert ports(cluster, "rpc") == [31500]
    cluster.deploy("b", http_app(replicas=2))
    cluster.delete("a")
    cluster.deploy("c", http_app(replicas=2))
    assert ports(cluster, "c") == [30003, 30003]

    cluster.controller.restart(kill=True)
    cluster.deploy("d", http_app(replicas=2))
    assert ports(cluster, "b") == [30002, 30002]
    assert ports(cluster, "d") == [30004, 30004]


def test_a_port_that_a_stranger_holds_is_passed_over(cluster):
    cluster.start()
    stranger = cluster.serve("stranger", ip=cluster.node.address, port=30000)
    cluster.put("chat", http_app())
    with Load(cluster.urls, "/chat") as load:
        cluster.settle("chat")
    assert ports(cluster, "chat") == [30001]
    assert load.answered("app").keys() == {"chat"}
    cluster.delete("chat")
    assert web.request("GET", f"http://{stranger}/_stats").json["requests"] == 0


def test_four_ports_and_a_proxy_that_lags_never_mix_two_apps_up(cluster):
    cluster.start(nodes=[{"label": {"runs": "apps"}}, {}], http_port_range="30000-30003")
    lagging = cluster.nodes["n2"]

    def give_ports_to(name):
        spec = http_app(node_labels={"runs": "apps"}, drain_timeout="500ms")
        apps = {app: spec | {"replicas": 3 if app == name else 1} for app in "ab"}
        cluster.call("POST", "/v1/apply", {"apps": apps})

    def waits_for_the_lagging_node():
        return "n2" in cluster.app("b")["message"] and "port" in cluster.app("b")["message"]

    give_ports_to("a")
    cluster.settle()
    with Load(cluster.urls, "/a", app="a") as a, Load(cluster.urls, "/b", app="b") as b:
        lagging.pause()
        give_ports_to("b")
        cluster.wait(lambda: len(cluster.replicas("a", None)) == 1, "a's drain timeout")
        cluster.wait(waits_for_the_lagging_node)
        cluster.controller.restart(kill=True)
        cluster.wait(waits_for_the_lagging_node)
        a.more(300)  # Longer than the quarantine.
        assert len(cluster.replicas("b")) == 1
        lagging.resume()
        for name in "bab":
            give_ports_to(name)
            cluster.settle()
            assert len(cluster.replicas(name)) == 3
    assert {outcome.app for outcome in a.outcomes} <= {"a", None}
    b.assert_clean()


@pytest.mark.extended
def test_exhaustion_is_explained_and_ends_when_ports_come_free(cluster):
    cluster.start(http_port_range="30000-30001")
    cluster.deploy("a", http_app(replicas=2))
    cluster.put("b", http_app(replicas=2))
    cluster.wait(lambda: cluster.app("b")["blocked"])
    assert "port" in cluster.app("b")["message"]

    # A port must not leak when its replica ends in the middle of a drain.
    held = Held(cluster.node, "a")
    cluster.call("DELETE", "/v1/apps/a")
    cluster.controller.restart(kill=True)
    assert cluster.app("a")["replicas"][held.replica.id]["state"] == "DRAINING"
    cluster.node.power_off()
    cluster.node.start(wait=False)
    cluster.settle("b")
    assert ports(cluster, "b") == [30000, 30001]

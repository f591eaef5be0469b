"""A machine that stays away does not stop the cluster, nor overbook itself when it returns."""

import psutil

from tests.e2e.disruptions import QUICK_LOSS
from tests.harness.apps import http_app
from tests.harness.traffic.load import Load


def test_starts_go_on_beside_a_lost_node_and_no_port_leads_to_the_wrong_app(cluster):
    def placed(version=1):
        return http_app(version, node_labels={"runs": "yes"})

    cluster.start([{"label": "runs=yes"}, {}, {}], http_port_range="30000-30002", **QUICK_LOSS)
    cluster.deploy("chat", placed())
    known_port = cluster.replicas("chat")[0].port
    cluster.nodes["n3"].power_off()
    cluster.wait(lambda: cluster.status()["nodes"]["n3"]["state"] == "LOST")
    assert cluster.api("GET", "/v1/watch/TARGET_GROUPS?node=n3").status == 503
    with Load([cluster.node.url], "/chat") as load:
        for version in range(2, 6):
            cluster.deploy("chat", placed(version))
    load.assert_clean()
    for number in range(4):
        cluster.apply({f"app{number}": placed()}, prune=True)
        assert cluster.replicas(f"app{number}")[0].port != known_port
    cluster.nodes["n3"].start()
    cluster.wait(lambda: cluster.nodes["n3"].get("/app3").status == 200)


def test_a_node_that_returns_is_not_given_the_memory_that_its_old_replicas_use(cluster):
    cluster.start([{"memory": "10GiB"}, {"memory": "0"}, {"memory": "0"}], **QUICK_LOSS)
    cluster.deploy("old", http_app(memory="8GiB", env={"IGNORE_SIGTERM": "1"}, stop_timeout=2))
    old = psutil.Process(cluster.replicas("old")[0].pid)
    cluster.node.freeze()
    cluster.wait(lambda: cluster.status()["nodes"]["n1"]["state"] == "LOST")
    cluster.delete("old")
    cluster.put("new", http_app(memory="8GiB"))
    cluster.node.thaw()
    cluster.wait(lambda: len(cluster.journal("start")) == 2, "the new replica to start")
    assert not old.is_running()

"""Nodes that come and go, where replicas land, and where proxies run."""

import signal
from collections import Counter

import pytest

from tests.harness import web
from tests.harness.apps import http_app
from tests.harness.traffic.held import Held
from tests.harness.traffic.load import Load
from tests.harness.waiting import holds


def spread(cluster, app):
    return Counter(replica.node.name for replica in cluster.replicas(app))


def proxies(cluster):
    return sorted(cluster.watch("PROXIES")["value"].get("http", {}))


def test_replicas_spread_over_zones_then_nodes_within_their_labels(cluster):
    cluster.start(nodes=[{"zone": "a"}, {"zone": "a", "label": {"disk": "ssd"}}, {"zone": "b"}])
    cluster.apply(
        {
            "two": http_app(replicas=2),
            "four": http_app(replicas=4),
            "ssd": http_app(replicas=2, node_labels={"disk": "ssd"}),
        }
    )
    assert spread(cluster, "two")["n3"] == 1
    assert spread(cluster, "four") == {"n1": 1, "n2": 1, "n3": 2}
    assert spread(cluster, "ssd") == {"n2": 2}
    for node in cluster.nodes.values():
        assert node.get("/ssd").json["node"] == "n2"
    endpoint = cluster.watch("PROXIES")["value"]["http"]["n3"]
    assert f"http://{endpoint['ip']}:{endpoint['port']}" == cluster.nodes["n3"].url

    cluster.put("tape", http_app(node_labels={"disk": "tape"}))
    cluster.wait(lambda: cluster.app("tape")["blocked"])
    assert "label" in cluster.app("tape")["message"]


def test_replicas_spread_again_when_a_node_joins(cluster):
    cluster.start()
    cluster.deploy("chat", http_app(replicas=2))
    reply = cluster.watch("TARGET_GROUPS/chat")
    with Load(cluster.urls, "/chat") as load:
        cluster.add_node(wait=False)
        while {t["node"] for t in reply["value"]["chat/http"]["targets"].values()} == {"n1"}:
            reply = cluster.watch("TARGET_GROUPS/chat", reply["cursor"])
            assert len(reply["value"]["chat/http"]["targets"]) >= 2
        cluster.wait(lambda: spread(cluster, "chat") == {"n1": 1, "n2": 1})
        cluster.settle()
    load.assert_clean()


def test_a_silent_node_is_lost_and_can_then_be_forgotten(cluster):
    cluster.start(nodes=3, node_timeout=4)
    cluster.deploy("chat", http_app(replicas=3))
    gone = cluster.nodes["n3"]
    assert cluster.api("DELETE", "/v1/nodes/n3").status == 409
    gone.power_off()
    cluster.wait(lambda: gone.status()["state"] == "LOST")
    cluster.wait(lambda: spread(cluster, "chat").total() == 3 and not spread(cluster, "chat")["n3"])
    cluster.settle()
    assert "n3" not in {target["node"] for target in cluster.targets("chat").values()}
    cluster.wait(lambda: proxies(cluster) == ["n1", "n2"])

    cluster.call("DELETE", "/v1/nodes/n3")
    assert sorted(cluster.status()["nodes"]) == ["n1", "n2"]
    assert len(cluster.replicas("chat", None)) == 3
    assert cluster.api("DELETE", "/v1/nodes/n3").status == 404


@pytest.mark.extended
def test_proxy_location_moves_proxies_by_draining_them(cluster):
    cluster.start(nodes=[{"head": True}, {}], proxy_location="head-only")
    head, other = cluster.nodes.values()
    cluster.deploy("chat", http_app(replicas=2))
    replicas = cluster.replicas("chat")
    assert (proxies(cluster), other.haproxy()) == (["n1"], [])

    with Load(head.url, "/chat") as load:
        cluster.controller.restart(proxy_location="every-node")
        other.wait_ready()
        assert proxies(cluster) == ["n1", "n2"]
    load.assert_clean()
    assert load.answered("node").keys() == {"n1", "n2"}

    held = Held(other, "chat")  # It keeps the proxy open, even if the load pauses.
    with Load(other.url, "/chat") as load:
        cluster.controller.restart(proxy_location="disabled")
        cluster.wait(lambda: other.status()["proxy"]["state"] == "DRAINING")
        cluster.wait(lambda: other.get("/-/healthz").status == 503)
        assert proxies(cluster) == []
    load.assert_clean()
    assert held.release().status == 200
    cluster.wait(lambda: not head.haproxy() and not other.haproxy())
    assert cluster.replicas("chat") == replicas
    cluster.scale("chat", 1)
    assert len(cluster.targets("chat")) == 1


def test_a_proxy_fails_when_it_stops_answering_not_when_its_agent_does(cluster):
    cluster.start(nodes=2, proxy_check_interval=0.7)
    node = cluster.nodes["n2"]
    before = node.status()["proxy"]
    node.pause()
    holds(lambda: node.status()["proxy"] == before, "the proxy is healthy", for_s=3)
    assert proxies(cluster) == ["n1", "n2"]

    node.signal_haproxy(signal.SIGSTOP)
    cluster.wait(lambda: node.status()["proxy"]["state"] != "HEALTHY")
    assert proxies(cluster) == ["n1"]
    node.resume()
    node.wait_ready()
    cluster.wait(lambda: node.status()["proxy"]["pid"] == node.haproxy()[0].pid != before["pid"])
    assert node.status()["proxy"]["restarts"] > before["restarts"]
    assert proxies(cluster) == ["n1", "n2"]


def test_the_address_defaults_to_the_agents_end_of_its_path_to_the_controller(cluster):
    cluster.start(nodes=0)
    public = cluster.new_address()
    # Other programs use 127.0.0.1 too, so no fixed port is taken there.
    node = cluster.add_node(wait=False, address=None, bind=public, agent_port=0, peer_port=0)
    cluster.wait(lambda: node.status()["proxy"]["state"] == "HEALTHY")
    assert node.status()["address"] == "127.0.0.1"
    assert web.request("GET", f"http://{public}:8000/-/healthz").text == "success"


@pytest.mark.parametrize("proxy", ["haproxy"], indirect=True)
@pytest.mark.parametrize("fault", ["no-haproxy", "8080", "token", "n1"])
def test_an_agent_that_cannot_work_exits_with_one_sentence(single, fault):
    address = single.new_address()
    single.serve("stranger", ip=address)
    flags = {
        "no-haproxy": ["--haproxy-binary", "no-haproxy"],
        "8080": ["--http-port", "8080"],
        "token": ["--token", "wrong"],
        "n1": ["--node", "n1"],
    }[fault]
    directory = single.directory / f"refused-{fault}"
    common = ["--node", "n2", "--address", address, "--state-dir", directory]
    result = single.cli("agent", *common, *flags, check=False)
    assert result.returncode != 0
    assert fault in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert list(single.status()["nodes"]) == ["n1"]

"""SIGUSR1 makes an agent drain its node and stop everything, as before a reboot."""

import signal

from tests.harness.apps import http_app
from tests.harness.processes import send
from tests.harness.traffic.held import Held
from tests.harness.traffic.load import BALANCED, Balancer, Load


def stop_node(node):
    send([each for each in node.processes() if each.pid == node.pid], signal.SIGUSR1)


def assert_stopped(node):
    assert node.exit_code() == 0, node.log
    node.assert_no_leftovers()


def test_its_replicas_move_with_no_failed_request_and_it_returns_undrained(cluster):
    cluster.start(nodes=2, **BALANCED)
    cluster.deploy("chat", http_app(max_ongoing_requests=2, env={"START_DELAY": "0.5"}))
    node = cluster.replicas("chat")[0].node
    with Balancer(cluster.urls) as balancer, Load(balancer, "/chat?delay=0.05") as load:
        stop_node(node)
        assert_stopped(node)
        cluster.controller.restart()
        node.start().wait_ready()
    load.assert_clean()
    cluster.wait(lambda: node.status()["state"] == "ALIVE", "the node to be alive")


def test_a_node_that_an_operator_drained_stays_drained(cluster):
    node = cluster.start(nodes=2).node
    node.drain()
    stop_node(node)
    assert_stopped(node)
    node.start()
    cluster.wait(lambda: "agent started" in node.log.rpartition("node stopped")[2])
    node.wait_drained()
    cluster.deploy("chat", http_app(replicas=2))
    assert node.status()["state"] == "DRAINED"


def test_the_last_node_ends_its_requests_first_and_serves_again_when_it_returns(cluster):
    node = cluster.start(agent={"node_stop_timeout": 600}).node
    cluster.deploy("chat", http_app())
    held = Held(node, "chat")
    stop_node(node)
    cluster.wait(lambda: node.get("/-/healthz").status == 503, "the proxy to drain")
    assert held.release().status == 200
    assert_stopped(node)
    node.start()
    cluster.wait(lambda: node.get("/chat").status == 200, "the app to serve again")


def test_the_wait_is_bounded_also_with_no_controller(cluster):
    node = cluster.start(agent={"node_stop_timeout": 1}).node
    cluster.deploy("chat", http_app())
    Held(node, "chat")
    cluster.controller.kill()
    stop_node(node)
    assert_stopped(node)


def test_undrain_says_that_a_cluster_stays_shut_down(cluster):
    cluster.start().cli("shutdown")
    result = cluster.cli("undrain", "n1", check=False)
    assert result.returncode == 1
    assert "towpath resume" in result.stderr

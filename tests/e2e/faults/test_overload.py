"""Too many connections, or too few descriptors, cost no daemon, proxy or replica its life."""

import resource
import socket
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import psutil
import pytest

from tests.e2e.disruptions import haproxy_pids, pids
from tests.harness import web
from tests.harness.apps import http_app
from tests.harness.traffic.held import Held
from tests.harness.traffic.load import Load
from tests.harness.waiting import holds
from towpath.system.descriptors import raise_file_limit


@contextmanager
def silent_connections(url, count):
    raise_file_limit()
    parts = urlsplit(url)
    with ExitStack() as stack:
        for _ in range(count):
            connection = stack.enter_context(socket.socket())
            connection.setblocking(False)
            connection.connect_ex((parts.hostname, parts.port))
        yield


@contextmanager
def without_descriptors(daemon):
    process = psutil.Process(daemon.pid)
    soft, hard = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (3, hard))
    yield
    process.rlimit(resource.RLIMIT_NOFILE, (soft, hard))


def restart_with_file_limit(daemon, limits):
    daemon.power_off()
    daemon.command = ["prlimit", f"--nofile={limits}", *daemon.command]
    daemon.start()


def test_a_full_proxy_stays_healthy_through_a_restart_of_the_controller(cluster):
    cluster.start(agent={"max_connections": 200}, proxy_check_interval=1)
    cluster.deploy("chat", http_app())
    node, before = cluster.node, haproxy_pids(cluster.node)
    held = Held(node, "chat")
    with silent_connections(node.url, 220):
        cluster.controller.restart()
        holds(lambda: haproxy_pids(node) == before, "HAProxy is left alone", for_s=4)
        assert node.status()["proxy"]["state"] == "HEALTHY"
    assert held.release().status == 200


def test_a_proxy_whose_peer_port_is_full_too_is_reloaded_and_not_killed(cluster):
    cluster.start(proxy_check_interval=0.5, header_timeout=600)
    node = cluster.node
    restart_with_file_limit(node, "1024")
    node.wait_ready()
    cluster.deploy("chat", http_app())
    held, master = Held(node, "chat"), haproxy_pids(node)[0]
    with silent_connections(node.peer_url, 600):
        cluster.controller.restart()
        cluster.wait(node.reloads, "a reload", timeout_s=30)
        node.wait_ready()
    assert haproxy_pids(node)[0] == master
    assert held.release().status == 200


@pytest.mark.parametrize("kind", ["haproxy", "builtin"])
def test_silent_connections_beyond_the_file_limit_shut_nobody_out(cluster, kind):
    cluster.start(agent={"proxy": kind})
    node, controller = cluster.node, cluster.controller
    restart_with_file_limit(controller, "1024")
    restart_with_file_limit(node, "512:1024")
    doctor = cluster.call("GET", "/v1/doctor")["findings"]
    assert psutil.Process(node.pid).rlimit(resource.RLIMIT_NOFILE) == (1024, 1024)
    assert [each["detail"][:4] for each in doctor if each["check"] == "file limit"] == ["1024"]

    flooded = [node.agent_url, controller.url, *([node.url] if kind == "builtin" else [])]
    with ExitStack() as stack:
        for url in flooded:
            stack.enter_context(silent_connections(url, 1060))
        cluster.deploy("chat", http_app())
        assert web.request("GET", f"{node.agent_url}/healthz").status == 200
        assert node.get("/chat").status == 200
    assert "Too many open files" not in node.log + controller.log


def test_daemons_without_a_descriptor_to_spare_take_nothing_for_dead(cluster):
    cluster.start(nodes=2, peer_timeout=2, proxy_check_interval=1)
    cluster.deploy("chat", http_app(replicas=2, unhealthy_after=1))
    node = cluster.node
    before = pids(cluster, "chat"), haproxy_pids(node), node.reloads()
    with Load(cluster.urls, "/chat") as load:
        with without_descriptors(node), without_descriptors(cluster.controller):
            holds(lambda: node.running and cluster.controller.running, "both live", for_s=4)
        cluster.deploy("other", http_app())
    load.assert_clean()
    assert (pids(cluster, "chat"), haproxy_pids(node), node.reloads()) == before
    assert "unhealthy" not in node.log
    assert "Traceback" not in node.log + cluster.controller.log

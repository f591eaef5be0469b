"""An agent that cannot start says why in one sentence, and leaves nothing behind."""

import socket

import pytest

from tests.harness.cluster import Cluster


@pytest.fixture(scope="module")
def lone(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("lone")) as cluster:
        yield cluster.start(nodes=0)


def refusal(node):
    assert node.exit_code() == 1
    assert "Traceback" not in node.log
    assert not node.processes()
    return node.log.splitlines()[-1]


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"env": {"TOWPATH_TOKEN": "not-this-clusters-token"}}, "set TOWPATH_TOKEN"),
        ({"haproxy_binary": "/no/such/haproxy"}, "--haproxy-binary"),
        ({"cluster": "another"}, "--cluster"),
        ({"ca_file": "/dev/null"}, "--ca-file"),
        ({"address": "0.0.0.0"}, "--bind"),
    ],
)
def test_a_wrong_setting_is_named(lone, options, remedy):
    node = lone.add_node(wait=False, **options)
    assert remedy in refusal(node)
    assert node.name not in lone.status()["nodes"]


@pytest.mark.parametrize("setting", ["agent_port", "http_port"])
def test_a_busy_port_is_named(lone, setting):
    address = lone.new_address()
    with socket.create_server((address, 0)) as stranger:
        port = stranger.getsockname()[1]
        sentence = refusal(lone.add_node(wait=False, address=address, **{setting: port}))
    assert str(port) in sentence
    assert f"--{setting.replace('_', '-')}" in sentence


def test_a_state_directory_keeps_its_node_and_its_chosen_ports(lone):
    node = lone.add_node(agent_port=0, peer_port=0)
    peer = lone.watch("NODES")["value"][node.name]
    node.power_off()
    node.start(wait=False, node="renamed")
    assert f"--node {node.name}" in refusal(node)
    node.start(wait=False, node=node.name)
    node.wait_ready()
    lone.wait(lambda: lone.watch("NODES")["value"][node.name] == peer, "the same ports")

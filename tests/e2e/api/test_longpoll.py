"""The public feeds, as any HTTP client sees them, and an agent that follows them."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.apps import http_app
from tests.harness.servers.relay import Relay


def merged(document, patch):
    """RFC 7396, apart from the product's own."""
    if not isinstance(patch, dict):
        return patch
    result = dict(document) if isinstance(document, dict) else {}
    for name, value in patch.items():
        if value is None:
            result.pop(name, None)
        else:
            result[name] = merged(result.get(name), value)
    return result


def put_static(cluster, name, *ports, **fields):
    """Nothing listens at its targets, so it never settles. It is published on return."""
    targets = [f"{cluster.controller.address}:{port}" for port in ports]
    cluster.put(name, {"targets": targets, **fields})


def test_target_groups_name_each_serving_replica(shared):
    shared.deploy("chat", http_app())
    (replica,) = shared.replicas("chat")
    reply = shared.watch("TARGET_GROUPS")
    assert (reply["kind"], reply["cluster"]) == ("snapshot", shared.status()["cluster"])
    group = reply["value"]["chat/http"]
    assert (group["app_name"], group["protocol"], group["route_prefix"]) == (
        "chat",
        "http",
        "/chat",
    )
    target = group["targets"][replica.id]
    assert (target["ip"], target["port"], target["node"]) == (
        shared.node.address,
        replica.port,
        "n1",
    )
    assert shared.watch("TARGET_GROUPS/chat")["value"] == reply["value"]
    shared.scale("chat", 0)
    assert shared.targets("chat") == {}


def test_a_poll_wakes_only_when_its_own_key_changes(shared):
    put_static(shared, "a", 1)
    put_static(shared, "b", 2)
    cursor = shared.watch("TARGET_GROUPS/a")["cursor"]
    with ThreadPoolExecutor() as threads:
        poll = threads.submit(shared.watch, "TARGET_GROUPS/a", cursor)
        put_static(shared, "b", 3)
        put_static(shared, "a", 1, drain_timeout="1m")
        assert shared.watch("TARGET_GROUPS/a", cursor, wait=0.2)["kind"] == "unchanged"
        put_static(shared, "a", 4)
    assert poll.result()["kind"] == "snapshot"
    assert 4 in [target["port"] for target in poll.result()["value"]["a/http"]["targets"].values()]


def test_an_app_can_be_watched_before_it_exists_and_after_it_has_gone(shared):
    before = shared.watch("TARGET_GROUPS/later")
    assert before["value"] == {}
    put_static(shared, "later", 1)
    during = shared.watch("TARGET_GROUPS/later", before["cursor"])
    assert list(during["value"]) == ["later/http"]
    shared.delete("later")
    assert shared.watch("TARGET_GROUPS/later", during["cursor"])["value"] == {}


def test_patches_lead_to_the_snapshot_and_touch_only_what_changed(shared):
    put_static(shared, "gone", 1)
    put_static(shared, "still", 2)
    shared.deploy("chat", http_app(hosts=["a.test"]))
    first = shared.watch("TARGET_GROUPS")
    shared.deploy("chat", http_app("2", replicas=2))
    shared.delete("gone")
    reply = shared.watch("TARGET_GROUPS", first["cursor"], delta=True)
    assert reply["kind"] == "delta"
    document = first["value"]
    for patch in reply["patches"]:
        assert "still/http" not in patch
        document = merged(document, patch)
    assert document == shared.watch("TARGET_GROUPS")["value"]


@pytest.mark.parametrize("cursor", ["nonsense", "0", "é \n", "9" * 500])
def test_a_malformed_cursor_gets_a_snapshot(shared, cursor):
    assert shared.watch("TARGET_GROUPS", cursor, delta=True)["kind"] == "snapshot"


def test_subscribers_that_never_read_hold_nobody_up(shared):
    for name in "abc":
        put_static(shared, name, *range(1, 200))
    request = (
        f"GET /v1/watch/TARGET_GROUPS HTTP/1.1\r\nHost: test\r\n"
        f"Authorization: Bearer {shared.token}\r\n\r\n"
    ).encode()
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect((shared.controller.address, 7400))
        stalled.sendall(request * 200)  # The replies are more than both ends can buffer.
        shared.deploy("chat", http_app())
        assert shared.node.get("/chat").status == 200


def test_a_cursor_means_nothing_to_a_restored_state_directory(cluster, tmp_path):
    controller = cluster.start(nodes=0).controller
    put_static(cluster, "first", 1)
    controller.stop()
    shutil.copytree(controller.state_dir, tmp_path / "older")
    controller.start()
    for number in range(3):
        put_static(cluster, f"lost{number}", 1)
    cursor = cluster.watch("TARGET_GROUPS")["cursor"]

    controller.stop()
    shutil.rmtree(controller.state_dir)
    shutil.copytree(tmp_path / "older", controller.state_dir)
    controller.start()
    for number in range(3):
        put_static(cluster, f"other{number}", 1)
    reply = cluster.watch("TARGET_GROUPS", cursor, delta=True)
    assert reply["kind"] == "snapshot"
    assert sorted(reply["value"]) == ["first/http", "other0/http", "other1/http", "other2/http"]
    assert cluster.watch("TARGET_GROUPS", reply["cursor"], wait=0.3)["kind"] == "unchanged"


def test_an_agent_converges_after_its_traffic_was_swallowed(cluster):
    cluster.start(nodes=0)
    with Relay(cluster.controller.url, cluster.new_address()) as relay:
        node = cluster.add_node(controller=[relay.url])
        cluster.apply({"gone": http_app(), "kept": http_app()})
        kept = cluster.replicas("kept")
        relay.swallow()
        cluster.call("DELETE", "/v1/apps/gone")
        cluster.put("new", http_app())
        cluster.wait(lambda: relay.swallowed)
        assert node.get("/gone").status == 200
        assert not cluster.app("new")["settled"]
        relay.restore()
        cluster.wait(lambda: cluster.status()["apps"].keys() == {"kept", "new"})
        cluster.settle()
        assert [node.get(f"/{app}").status for app in ("gone", "kept", "new")] == [404, 200, 200]
        assert cluster.replicas("kept") == kept

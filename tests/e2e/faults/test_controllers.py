"""Several controllers on a real etcd, and backups between the two stores."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import web
from tests.harness.apps import http_app
from tests.harness.etcd import Etcd
from tests.harness.servers.relay import Relay
from tests.harness.traffic.load import Load


@pytest.fixture
def etcd(request, tmp_path):
    with Etcd(tmp_path / "etcd", **getattr(request, "param", {})) as etcd:
        yield etcd


def leader_among(cluster, controllers):
    def found():
        roles = [
            each.api("GET", "/healthz", timeout_s=5).json.get("status") for each in controllers
        ]
        leaders = [each for each, role in zip(controllers, roles, strict=True) if role == "leader"]
        return len(leaders) == 1 and all(roles) and leaders[0]

    return cluster.wait(found, "one leader that the others know")


def put_through(cluster, controller, name, spec):
    def stored():
        return controller.api("PUT", f"/v1/apps/{name}", json=spec).status == 200

    cluster.wait(stored, f"a change through {controller.name}")
    cluster.settle(name)


def pids(cluster, app):
    cluster.wait(lambda: all(each.pid for each in cluster.replicas(app)), "reports")
    return {each.id: each.pid for each in cluster.replicas(app)}


def test_any_controller_serves_and_changes_go_on_when_the_leader_ends(cluster, etcd):
    cluster.start(nodes=2, controllers=3, store=etcd.store())
    cluster.deploy("a", http_app(replicas=2))
    before, left = pids(cluster, "a"), list(cluster.controllers)
    follower = next(each for each in left if each is not leader_among(cluster, left))

    assert follower.api("GET", "/v1/status", token="wrong").status == 401
    assert "RUNNING" in cluster.cli("status", env={"TOWPATH_CONTROLLER": follower.url}).stdout
    cursor = follower.api("GET", "/v1/watch/TARGET_GROUPS/b").json["cursor"]
    with ThreadPoolExecutor() as pool:
        path = f"/v1/watch/TARGET_GROUPS/b?cursor={cursor}&delta=1"
        poll = pool.submit(follower.api, "GET", path)
        put_through(cluster, follower, "b", http_app())
        assert poll.result().json["patches"][0]["b/http"]["route_prefix"] == "/b"

    cluster.put("wide", {"targets": [f"{follower.address}:{n + 1}" for n in range(500)]})
    plain = follower.api("GET", "/v1/watch/TARGET_GROUPS/wide")
    packed = follower.api(
        "GET", "/v1/watch/TARGET_GROUPS/wide", headers={"Accept-Encoding": "gzip"}
    )
    assert gzip.decompress(packed.body) == plain.body

    with Load(cluster.urls, "/a", app="a") as load:
        for version, end in enumerate(["kill", "stop"], 2):
            leader = leader_among(cluster, left)
            getattr(leader, end)()
            left.remove(leader)
            put_through(cluster, left[0], "b", http_app(version))
            assert cluster.node.get("/b").json["version"] == str(version)
    load.assert_clean()
    assert pids(cluster, "a") == before


def test_a_follower_passes_a_change_on_once_and_says_that_its_reply_was_lost(cluster, etcd):
    listen = f"{cluster.new_address()}:7400"
    with Relay(f"http://{listen}") as relay:
        cluster.start(nodes=0, store=etcd.store(), listen=listen, advertise=relay.url)
        follower = cluster.add_controller(listen=f"{cluster.new_address()}:7400", advertise=None)
        leader_among(cluster, cluster.controllers)
        token = cluster.call("POST", "/v1/tokens", {"role": "reader"})
        relay.loses_reply_to = b"DELETE"
        reply = follower.api("DELETE", f"/v1/tokens/{token['id']}")
        assert reply.status == 503 and "check whether the change was made" in reply.text
        relay.loses_reply_to = b"GET"
        assert follower.api("GET", "/v1/status", token=token["token"]).status == 401


def test_a_follower_takes_the_requests_that_the_leader_takes(cluster, etcd):
    cluster.start(nodes=0, controllers=2, store=etcd.store())
    leader_among(cluster, cluster.controllers)
    headers = {"Authorization": f"Bearer {cluster.token}"}
    for controller in cluster.controllers:
        with web.Connection(controller.url) as connection:
            reply = connection.request("GET", f"{controller.url}/v1/apps", headers=headers)
        assert (reply.status, reply.json) == (200, {"apps": {}})
        for body, status in [
            (gzip.compress(json.dumps(http_app(), indent=99).encode()), 200),
            (gzip.compress(b" " * 8 * 2**20 + b"{}"), 413),
            (b"not packed", 422),
        ]:
            reply = controller.api(
                "PUT", "/v1/apps/a?dry_run=1", body=body, headers={"Content-Encoding": "gzip"}
            )
            assert reply.status == status, reply


def test_a_paused_leader_that_wakes_changes_nothing(cluster, etcd):
    cluster.start(controllers=2, store=etcd.store())
    cluster.deploy("a", http_app())
    before = pids(cluster, "a")
    old = leader_among(cluster, cluster.controllers)
    (new,) = (each for each in cluster.controllers if each is not old)
    with Load(cluster.urls, "/a", app="a") as load:
        old.pause()
        put_through(cluster, new, "b", http_app())
        term = cluster.watch("TARGET_GROUPS")["term"]
        old.resume()
        assert leader_among(cluster, cluster.controllers) is new
        woken = old.api("GET", "/v1/watch/TARGET_GROUPS").json
        assert (woken["term"], sorted(woken["value"])) == (term, ["a/http", "b/http"])
    load.assert_clean()
    assert pids(cluster, "a") == before
    assert cluster.node.get("/b").status == 200


@pytest.mark.parametrize("etcd", [{"members": 3}], indirect=True)
@pytest.mark.extended
def test_without_quorum_traffic_goes_on_and_writes_get_a_clear_503(cluster, etcd):
    cluster.start(controllers=2, store=etcd.store())
    cluster.deploy("a", http_app())
    before = pids(cluster, "a")
    with Load(cluster.urls, "/a", app="a") as load:
        for member in etcd.members[:2]:
            member.kill()
        for controller in cluster.controllers:

            def refused(controller=controller):
                reply = controller.api("PUT", "/v1/apps/b", json=http_app())
                assert reply.status == 503, reply
                return "etcd" in reply.json["error"]

            cluster.wait(refused, "a refusal that names etcd")
        for member in etcd.members[:2]:
            member.start()
        put_through(cluster, cluster.controller, "b", http_app())
    load.assert_clean()
    assert pids(cluster, "a") == before


@pytest.mark.parametrize("etcd", [{"tls": True}], indirect=True)
def test_a_backup_moves_a_live_cluster_to_etcd_with_tls_and_login(cluster, etcd):
    etcd.require_login("towpath", "secret", "towpath")
    cluster.start(nodes=2)
    cluster.deploy("a", http_app(replicas=2))
    reader = cluster.call("POST", "/v1/tokens", {"role": "reader"})["token"]
    before, identity = pids(cluster, "a"), cluster.status()["cluster"]
    with Load(cluster.urls, "/a", app="a") as load:
        cluster.cli("backup", "cluster.backup")
        cluster.controller.restart(
            store=etcd.store("towpath"),
            etcd_ca_file=etcd.ca_file,
            etcd_cert=etcd.client_file,
            etcd_user="towpath",
            etcd_password="secret",
        )
        assert cluster.wait(cluster.status, "a leader")["apps"] == {}
        cluster.wait(lambda: "--cluster" in cluster.node.log, "the agent to say how to move it")
        cluster.cli("restore", "cluster.backup")
        cluster.settle("a")
        cluster.scale("a", 3)
    load.assert_clean()
    assert cluster.status()["cluster"] == identity
    assert before.items() < pids(cluster, "a").items()
    assert cluster.api("GET", "/v1/status", token=reader).status == 200


@pytest.mark.extended
def test_an_agent_whose_token_an_empty_store_lacks_names_the_restore(cluster, etcd):
    cluster.start(nodes=0)
    token = cluster.call("POST", "/v1/tokens", {"role": "agent"})["token"]
    node = cluster.add_node(env={"TOWPATH_TOKEN": token})
    cluster.deploy("a", http_app())
    before = pids(cluster, "a")
    cluster.cli("backup", "cluster.backup")
    cluster.controller.restart(store=etcd.store("towpath"))
    cluster.wait(lambda: "this agent's token" in node.log, "the agent to be refused")
    assert "restore the cluster's backup" in node.log
    assert node.get("/a").status == 200

    cluster.cli("restore", "cluster.backup")
    cluster.scale("a", 2)
    assert before.items() < pids(cluster, "a").items()


def test_a_bad_backup_changes_nothing_and_an_older_one_takes_the_cluster_back(cluster):
    cluster.start()
    cluster.deploy("a", http_app())
    backup = cluster.call("GET", "/v1/backup")
    cluster.delete("a")
    free = 'towpath_ports_held{node="n1"} 0'
    cluster.wait(lambda: free in cluster.api("GET", "/metrics").text, "the port to come free")
    cluster.deploy("b", http_app())
    assert cluster.replicas("b")[0].port == 30000  # The backup says that this is a's.

    text = json.dumps(backup)
    for body, status, cause in [
        (text[: len(text) // 2], 422, "not a whole backup"),
        (text.replace("/health", "/other"), 422, "checksum"),
        (json.dumps(backup | {"towpath_backup": 2}), 422, "upgrade Towpath"),
        (text, 409, "--force"),
    ]:
        reply = cluster.api("POST", "/v1/restore", body=body.encode())
        assert (reply.status, cause in reply.json["error"]) == (status, True), reply
    assert list(cluster.status()["apps"]) == ["b"]

    as_saved = "\ufeff" + json.dumps(backup, indent=2).replace("\n", "\r\n")
    with Load(cluster.urls, "/a", app="a") as load:
        assert cluster.api("POST", "/v1/restore?force=1", body=as_saved.encode()).status == 200
        cluster.wait(lambda: load.answered(), "the restored app to answer")
        cluster.wait(lambda: list(cluster.status()["apps"]) == ["a"], "the newer app to go")
    assert not [each for each in load.failures if each.status == 200]
    assert cluster.node.get("/b").status == 404

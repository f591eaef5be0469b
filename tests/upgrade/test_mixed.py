"""Released agents, controllers and clients meet the features that came after them."""

import json
import subprocess
import sys

import pytest

from tests.harness.apps import http_app
from tests.harness.chats import chat, model_app
from tests.harness.cluster import Cluster
from tests.harness.etcd import Etcd
from tests.harness.gpus import GIB, SLEEP, FakeGpus
from tests.upgrade.released import HERE, Release, upgrade
from towpath.spec.app import AppSpec

LATER_FIELDS = {
    "port": 8080,
    "prepare": "true",
    "probe_headers": {"x-key": "1"},
    "warmup": "GET /",
    "stop_command": "true",
    "gpu_memory": "1GiB",
    "sleep": SLEEP,
    "served_model": "big",
    "models": ["small"],
    "priority": 1,
    "min_uptime": "1s",
    "nodes": ["n1"],
    "metrics": "/metrics",
    "request_timeout": "1s",
    "reuse_connections": True,
    "max_error_rate": "20%",
}
NEEDED_WITH = {"sleep": {"gpus": 1}, "served_model": {"models": ["small"]}}
NEWER = "has format 2"


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def modern():
    """A cluster in which `a` sleeps, `b` has the GPU, and `chat` is a prepared model.

    Calls go to a follower, which must let the leader see which release sent them.
    """
    with Cluster() as cluster, Etcd(cluster.directory / "etcd") as etcd:
        gpus = FakeGpus(cluster.directory / "gpus", {"0": 24 * GIB})
        cluster.start(nodes=0, store=etcd.store(), lease_ttl=30)
        leader = cluster.add_controller()
        cluster.controller.stop()
        cluster.wait(cluster.status, f"{leader.name} to lead")
        cluster.controller.start()
        cluster.add_node(env=gpus.env)
        swapping = gpus.app(20 * GIB, replicas={"min": 0, "max": 1}, sleep=SLEEP, min_uptime=0)
        cluster.apply({"a": swapping, "chat": model_app("small", prepare="true")})
        cluster.apply({"b": swapping})
        cluster.wait(lambda: cluster.replicas("a", "SLEEPING"), "a to sleep")
        yield cluster


def run_client(cluster, old, *apps):
    spec = json.dumps(http_app(max_ongoing_requests=1))
    command = [sys.executable, HERE / "client_program.py", spec, *apps]
    output = subprocess.check_output(command, env=cluster.client_env | old.env, timeout=120)
    result = json.loads(output)
    assert (result["changed"], result["reached_its_choice"]) == (["made"], True)
    assert result["apps"] == sorted(cluster.status()["apps"])
    return result["answers"]


def refusal(daemon, old):
    """What the released daemon says as it refuses to start in this one's place."""
    daemon.stop()
    env, logged = dict(daemon.env), len(daemon.log)
    daemon.env |= old.env
    daemon.start(wait=False)
    daemon.env = env
    assert daemon.exit_code() == 1
    return daemon.log[logged:]


def test_a_later_field_needs_every_agent_to_be_upgraded(cluster, old):
    released = json.loads(cluster.cli("schema", env=old.env).stdout)["$defs"]["AppSpec"]
    assert AppSpec.model_fields.keys() - released["properties"].keys() == LATER_FIELDS.keys()
    node = cluster.start(nodes=[{"env": old.env}]).node
    specs = {
        name: http_app(**{name: value}, **NEEDED_WITH.get(name, {}))
        for name, value in LATER_FIELDS.items()
    }
    for name, spec in {**specs, "targets": {"targets": ["localhost:8080"]}}.items():
        reply = cluster.api("PUT", "/v1/apps/later", json=spec)
        assert reply.status == 409, reply
        assert name in reply.text and "older agents on n1" in reply.text
    run_client(cluster, old)

    upgrade(node)
    cluster.wait(lambda: cluster.put("later", specs["priority"]), "the field to be accepted")
    older = cluster.add_node(env=old.env, wait=False)
    assert older.exit_code() == 1 and "cannot read priority" in older.log
    assert list(cluster.status()["nodes"]) == ["n1"]
    cluster.delete("later")
    older.start().wait_ready()


def test_the_released_command_works_beside_every_new_feature(modern, old):
    def towpath(*arguments):
        return modern.cli(*arguments, env=old.env).stdout

    assert "is asleep" in towpath("status", "a")
    assert "SLEEPING" in modern.cli("status", "a").stdout
    assert "gpu_replica.py" in towpath("revisions", "a")
    towpath("apply", modern.app_file({"plain": http_app()}), "--wait")
    towpath("restart", "chat", "--wait")
    towpath("rollback", "chat", "--wait")
    assert modern.call("GET", "/v1/apps/chat")["prepare"] == "true"
    towpath("reload", "n1")
    assert "evict replica" in towpath("events")
    assert "listening" in towpath("logs", "plain")
    assert "chat/http" in towpath("watch", "--once")
    towpath("delete", "plain", "--wait")


def test_the_released_client_works_beside_every_new_feature(modern, old):
    assert run_client(modern, old, "chat", "a", "b") == {"chat": 200, "a": 200, "b": 200}
    key = modern.cli("key", "create", "ci").stdout.strip()
    modern.wait(lambda: chat(modern.node, "small").status == 401, "the endpoint to close")
    assert chat(modern.node, "small", key=key).status == 200
    # It knows only the key that readers have too, which no longer opens an app with models.
    answers = run_client(modern, old, "b", "chat")
    assert answers["b"] == 200 and "no longer served" in answers["chat"], answers


def test_a_released_agent_refuses_newer_files_and_harms_nothing(modern, old):
    def processes():
        return {app: [each.pid for each in modern.replicas(app, None)] for app in ("a", "chat")}

    node, before = modern.node, processes()
    assert NEWER in refusal(node, old)
    (state := node.state_dir / "agent.json").rename(aside := modern.directory / "agent.json")
    assert "written by a newer Towpath" in refusal(node, old)
    aside.replace(state)
    node.start()
    assert node.get("/a").status == 200
    assert processes() == before


@pytest.mark.parametrize("store", ["sqlite", "etcd"])
def test_a_released_controller_refuses_a_newer_store_and_harms_nothing(cluster, old, store):
    with Etcd(cluster.directory / "etcd") as etcd:
        cluster.start(nodes=0, store=etcd.store() if store == "etcd" else store)
        cluster.put("plain", http_app())
        before = cluster.api("GET", "/v1/backup").text
        cluster.put("later", http_app(priority=1))
        apps, after = cluster.call("GET", "/v1/apps"), cluster.api("GET", "/v1/backup").text

        assert NEWER in refusal(cluster.controller, old)
        cluster.controller.start()
        assert cluster.wait(lambda: cluster.call("GET", "/v1/apps")) == apps

        # The way back is an empty store and the backup from before the upgrade.
        empty = etcd.store("empty") if store == "etcd" else store
        old.take_over(cluster.controller, store=empty, state_dir=cluster.directory / "empty")
        cluster.wait(cluster.status, "a leader")
        reply = cluster.api("POST", "/v1/restore", body=after.encode())
        assert reply.status == 422 and NEWER in reply.text
        cluster.call("POST", "/v1/restore", body=before.encode())
        assert list(cluster.wait(lambda: cluster.call("GET", "/v1/apps"))["apps"]) == ["plain"]

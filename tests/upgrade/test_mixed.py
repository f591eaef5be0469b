"""Released agents, controllers and clients meet those of this release."""

import json
import subprocess
import sys

import pytest

from tests.harness.apps import http_app
from tests.harness.chats import model_app
from tests.harness.cluster import Cluster
from tests.harness.etcd import Etcd
from tests.harness.gpus import GIB, SLEEP, FakeGpus
from tests.upgrade.released import HERE, Release, upgrade
from towpath.controller.state.formats import FORMAT

NEWER = f"has format {FORMAT}"


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def mixed(old):
    """A new controller and a released agent, on which `a` sleeps and `b` has the GPU."""
    with Cluster() as cluster:
        gpus = FakeGpus(cluster.directory / "gpus", {"0": 24 * GIB})
        cluster.start(nodes=[{"env": old.beside(gpus.env)}])
        swapping = gpus.app(20 * GIB, replicas={"min": 0, "max": 1}, sleep=SLEEP, min_uptime=0)
        warmup = {"request": "POST /v1/warm", "json": {"stop": None}}
        cluster.apply({"a": swapping, "chat": model_app("small", prepare="true", warmup=warmup)})
        cluster.apply({"b": swapping})
        cluster.wait(lambda: cluster.replicas("a", "SLEEPING"), "a to sleep")
        yield cluster


def refusal(daemon, old):
    """What the released daemon says as it refuses to start in this one's place."""
    daemon.stop()
    env, logged = dict(daemon.env), len(daemon.log)
    daemon.env |= old.env
    daemon.start(wait=False)
    daemon.env = env
    assert daemon.exit_code() == 1
    return daemon.log[logged:]


def test_the_released_command_works(mixed, old):
    def towpath(*arguments):
        return mixed.cli(*arguments, env=old.env).stdout

    assert "SLEEPING" in towpath("status", "a")
    towpath("apply", mixed.app_file({"plain": http_app()}), "--wait")
    towpath("restart", "chat", "--wait")
    towpath("rollback", "chat", "--wait")
    assert mixed.call("GET", "/v1/apps/chat")["prepare"] == "true"
    towpath("reload", "n1")
    assert "evict replica" in towpath("events")
    assert "listening" in towpath("logs", "plain")
    assert "chat/http" in towpath("watch", "--once")
    assert "small" in towpath("models")
    towpath("delete", "plain", "--wait")


def test_the_released_client_works(mixed, old):
    spec = json.dumps(http_app(max_ongoing_requests=1))
    command = [sys.executable, HERE / "client_program.py", spec, "chat", "a", "b"]
    output = subprocess.check_output(command, env=mixed.client_env | old.env, timeout=120)
    assert json.loads(output) == {
        "changed": ["made"],
        "reached_its_choice": True,
        "answers": {"chat": 200, "a": 200, "b": 200},
        "apps": sorted(mixed.status()["apps"]),
    }


def test_any_aiohttp_caller_gets_the_same_replies_as_others(mixed):
    headers = {"User-Agent": "Python/3.11 aiohttp/3.13.0"}
    mixed.wait(lambda: "SLEEPING" in mixed.api("GET", "/v1/status", headers=headers).text)
    (first, *_) = mixed.call("GET", "/v1/apps/chat/revisions", headers=headers)["revisions"]
    assert first["run"]["prepare"] == "true"


def test_an_agent_from_before_the_last_release_is_refused_with_the_remedy(mixed):
    """Such an agent's report names no protocol."""
    ports = {"public_ports": {"http": 8000}, "agent_port": 7401, "peer_port": 7402}
    address = mixed.new_address()
    facts = {"agent_id": "a", "address": address, "public_ip": address, **ports}
    report = {"cluster": None, "session": "s", "sequence": 1, "facts": facts}
    reply = mixed.api("POST", "/v1/nodes/ancient/report", json=report)
    assert reply.status == 409 and "upgrade that agent" in reply.json["error"]
    assert list(mixed.status()["nodes"]) == ["n1"]


@pytest.mark.parametrize("store", ["sqlite", "etcd"])
def test_a_released_controller_refuses_a_migrated_store_and_harms_nothing(cluster, old, store):
    with Etcd(cluster.directory / "etcd") as etcd:
        cluster.settings["store"] = etcd.store() if store == "etcd" else store
        controller = cluster.add_controller(env=old.env)
        cluster.wait(lambda: cluster.put("plain", http_app()))
        upgrade(controller)
        cluster.wait(lambda: cluster.put("later", http_app()))
        apps, after = cluster.call("GET", "/v1/apps"), cluster.api("GET", "/v1/backup").text

        assert NEWER in refusal(controller, old)
        controller.start()
        assert cluster.wait(lambda: cluster.call("GET", "/v1/apps")) == apps

        # The way back is an empty store and the backup from before the migration.
        empty = etcd.store("empty") if store == "etcd" else store
        old.take_over(controller, store=empty, state_dir=cluster.directory / "empty")
        cluster.wait(cluster.status, "a leader")
        reply = cluster.api("POST", "/v1/restore", body=after.encode())
        assert reply.status == 422 and NEWER in reply.text
        before = (controller.state_dir / "before-upgrade.backup").read_bytes()
        cluster.call("POST", "/v1/restore", body=before)
        assert list(cluster.wait(lambda: cluster.call("GET", "/v1/apps"))["apps"]) == ["plain"]


def test_no_store_is_migrated_before_its_backup_is_written(cluster, old):
    controller = cluster.add_controller(env=old.env)
    cluster.put("plain", http_app())
    controller.stop()
    (obstacle := controller.state_dir / "before-upgrade.backup").mkdir()
    del controller.env["PYTHONPATH"]
    controller.start(wait=False)
    cluster.wait(lambda: "the store is not migrated yet" in controller.log)

    old.take_over(controller)
    assert list(cluster.call("GET", "/v1/apps")["apps"]) == ["plain"]
    obstacle.rmdir()
    upgrade(controller)
    assert "app/plain" in json.loads(obstacle.read_bytes())["records"]

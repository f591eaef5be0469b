"""A cluster of the released Towpath is upgraded under load: controllers first, then agents."""

import re
import shutil
from contextlib import ExitStack

import pytest

from tests.e2e.serving import deploy_asleep, release, send_through, statuses, wait_waiting
from tests.formats.stores import lost
from tests.harness import web
from tests.harness.apps import behind_gate, http_app
from tests.harness.chats import ChatLoad, GatedStream, chat, gateways, model_app
from tests.harness.etcd import Etcd
from tests.harness.gpus import GIB, SLEEP, FakeGpus
from tests.harness.traffic.load import Load
from tests.harness.traffic.streams import EventStream, WebSocket
from tests.upgrade.released import Release, upgrade

STEADY = ("chat", "canary", "limited", "full")


def start_released(cluster, old, controllers):
    cluster.settings["queue_timeout"] = "10m"  # Some requests wait for the whole upgrade.
    for _ in range(controllers):
        cluster.add_controller(env=old.env)
    cluster.wait(cluster.status, "a leader")
    for node in [cluster.add_node(env=old.env, wait=False) for _ in range(2)]:
        node.wait_ready()


def gated_app(gate):
    """An app that scales to zero, and whose replicas start only while the file `gate` exists."""
    spec = http_app(replicas={"min": 0, "max": 1})
    return spec | {"command": behind_gate(spec["command"], gate, "sleep 0.1")}


def pids(cluster):
    return {each.id: each.pid for app in STEADY for each in cluster.replicas(app, None)}


def metrics(cluster):
    """Each series of the controller and the agents, as its name and the names of its labels."""
    token = {"Authorization": f"Bearer {cluster.token}"}
    replies = [cluster.api("GET", "/metrics")]
    for node in cluster.nodes.values():
        replies.append(web.request("GET", f"{node.agent_url}/metrics", headers=token))
    assert {reply.status for reply in replies} == {200}
    return {
        (name, *sorted(re.findall(r'(\w+)="', labels)))
        for reply in replies
        for name, labels in re.findall(r"^(\w+)(\S*) ", reply.text, re.MULTILINE)
    }


@pytest.mark.timeout(480)
@pytest.mark.parametrize("store", ["sqlite", pytest.param("etcd", marks=pytest.mark.extended)])
def test_an_upgrade_fails_no_request_and_restarts_no_replica(cluster, tmp_path, store):
    old, gate = Release(tmp_path / "old"), tmp_path / "gate"
    with ExitStack() as stack:
        if store == "etcd":
            cluster.settings["store"] = stack.enter_context(Etcd(tmp_path / "etcd")).store()
        start_released(cluster, old, controllers=2 if store == "etcd" else 1)
        nodes = list(cluster.nodes.values())

        gate.touch()
        deploy_asleep(cluster, {"cold": gated_app(gate)})
        gate.unlink()
        outsider = [cluster.serve("static")]
        cluster.apply(
            {
                "chat": http_app(replicas=2),
                "canary": http_app(),
                "limited": http_app(max_ongoing_requests=2),
                "full": http_app(max_ongoing_requests=1),
                "static": {"targets": outsider, "route": "/chat/static"},
            }
        )
        cluster.deploy("canary", http_app("2", canary="30%"))
        before, starts = pids(cluster), len(cluster.journal("start"))
        masters = [node.haproxy()[0] for node in nodes]

        # These requests stay in the released HAProxy for the whole upgrade.
        waiting = {"timeout_s": 400}
        queued = send_through(nodes, 5, "/full?hold", **waiting)
        held = send_through(nodes, 4, "/cold", **waiting)
        wait_waiting(cluster, "full", 4)
        wait_waiting(cluster, "cold", 4)

        with ExitStack() as traffic:
            loads = {
                app: traffic.enter_context(Load(cluster.urls, path, app=app, pause_s=0.05))
                for app, path in [
                    ("chat", "/chat"),
                    ("canary", "/canary"),
                    ("limited", "/limited?delay=0.05"),
                    ("static", "/chat/static"),
                ]
            }
            streams = [
                traffic.enter_context(kind(url, "/chat"))
                for kind in (EventStream, WebSocket)
                for url in cluster.urls
            ]
            released_metrics = metrics(cluster)
            for controller in cluster.controllers:
                upgrade(controller)
                cluster.settle(*STEADY)
            for number, node in enumerate(nodes):
                # The released agents that are left follow a change from the new controller.
                cluster.deploy(f"during{number}", {"targets": outsider})
                assert {each.get(f"/during{number}").status for each in nodes} == {200}
                upgrade(node)
                cluster.wait(node.reloads, "the new config")
                cluster.settle(*STEADY)
                loads["limited"].more()
            shutil.rmtree(old.directory)
            assert pids(cluster) == before
            assert len(cluster.journal("start")) == starts
            assert [node.haproxy()[0] for node in nodes] == masters

            queued += send_through(nodes, 2, "/full?hold", **waiting)
            held += send_through(nodes, 2, "/cold", **waiting)
            cluster.wait(lambda: sum(map(cluster.app("full").get, ("running", "waiting"))) == 7)
            wait_waiting(cluster, "cold", 6)
            release(cluster.replicas("full"))
            gate.touch()
            assert statuses(queued + held) == {200}

            assert cluster.app("canary")["state"] == "CANARY"
            assert {outcome.version for outcome in loads["canary"].more(60)} == {"1", "2"}
            cluster.call("POST", "/v1/apps/canary/promote")
            cluster.settle("canary")
            assert {outcome.version for outcome in loads["canary"].more()} == {"2"}

        cluster.deploy("after", http_app())  # One metric exists only once a replica has started.
        assert released_metrics - metrics(cluster) == set()
        for each in [*loads.values(), *streams]:
            each.assert_clean()
        posts = [entry["id"] for entry in cluster.journal("post")]
        assert len(posts) == len(set(posts)), "a POST ran twice"
        # An upgrade reloads HAProxy, whose old and new workers each keep to the limit.
        for app, limit in {"limited": 2, "full": 1}.items():
            assert cluster.replicas(app)[0].stats()["peak"] <= 2 * limit


@pytest.mark.timeout(480)
def test_an_upgrade_keeps_models_keys_usage_and_sleepers(cluster, tmp_path):
    old, gpus = Release(tmp_path / "old"), FakeGpus(tmp_path / "gpus", {"0": 24 * GIB})
    cluster.add_controller(env=old.env)
    nodes = [cluster.add_node(env=old.beside(gpus.env)), cluster.add_node(env=old.env)]
    swapping = gpus.app(20 * GIB, replicas={"min": 0, "max": 1}, sleep=SLEEP, min_uptime=0)
    model = model_app("small", replicas=2, prepare="true", warmup="GET /", max_ongoing_requests=8)
    cluster.apply({"a": swapping, "chat": model})
    cluster.apply({"b": swapping})
    cluster.wait(lambda: cluster.replicas("a", "SLEEPING"), "a to sleep")

    def create(name, **limits):
        return cluster.call("POST", "/v1/keys", {"name": name, **limits})["secret"]

    def answers(key):
        return {chat(node, "small", key=key).status for node in nodes}

    def processes():
        return {each.pid for app in ("a", "b", "chat") for each in cluster.replicas(app, None)}

    def counted(name):
        rows = cluster.call("GET", "/v1/usage")["usage"]
        return [(row["requests"], row["output_tokens"]) for row in rows if row["key"] == name]

    revoked, spent = create("revoked"), create("spent", tokens_per_day=10)
    cluster.cli("key", "revoke", "revoked", env=old.env)
    busy, streaming = create("busy", tokens_per_day=10**9), create("streaming")
    cluster.wait(lambda: answers(streaming) == {200}, "the last key to reach both nodes")
    cluster.wait(lambda: answers(spent) == {429}, "the limit to be spent on both nodes")
    before, released_gateways = processes(), [each for node in nodes for each in gateways(node)]

    streams = [GatedStream(node, "small", key=streaming) for node in nodes]
    with ChatLoad(nodes, "small", key=busy) as load:
        for daemon in (cluster.controller, *nodes):
            upgrade(daemon)
            cluster.settle("chat")
            load.more()
            # The released agents that are left hear of keys from the new controller.
            made = create(f"during-{daemon.name}")
            cluster.wait(lambda made=made: answers(made) == {200}, "a new key to work")
            assert (answers(None), answers(revoked), answers(spent)) == ({401}, {401}, {429})
        for node in nodes:
            cluster.wait(node.reloads, "the new config")
        for stream in streams:
            stream.finish()
        cluster.wait(
            lambda: not {each for node in nodes for each in gateways(node)} & {*released_gateways},
            "the released gateways to end",
        )
        load.more()
    assert not load.failures
    sent = len(load.answered)
    cluster.wait(lambda: counted("busy") == [(sent, 3 * sent)], f"{sent} chats to be counted")

    assert nodes[1].get("/a").status == 200
    assert cluster.replicas("b", "SLEEPING") and not gpus.journal("out of memory")
    assert processes() == before


def test_the_backup_that_a_controller_takes_by_itself_leads_back(cluster, tmp_path):
    old = Release(tmp_path / "old")
    controller = cluster.add_controller(env=old.env)
    node = cluster.add_node(env=old.env)
    cluster.deploy("chat", http_app())
    before = cluster.replicas("chat")
    with Load(node.url, "/chat", pause_s=0.05) as load:
        upgrade(controller)
        cluster.settle()
        backup = controller.state_dir / "before-upgrade.backup"
        taken = backup.read_bytes()
        controller.restart()
        assert (backup.read_bytes(), backup.stat().st_mode & 0o777) == (taken, 0o600)

        old.take_over(controller, state_dir=tmp_path / "empty")
        cluster.cli("restore", backup, env=old.env)
        cluster.settle()
        assert cluster.replicas("chat") == before
        cluster.deploy("chat", http_app("2"))
        assert {outcome.version for outcome in load.more()} == {"2"}
    load.assert_clean()


def test_a_released_backup_is_restored_into_a_new_controller(cluster, tmp_path):
    old = Release(tmp_path / "old")
    cluster.add_controller(env=old.env)
    node = cluster.add_node(env=old.env)
    cluster.deploy("chat", http_app())
    cluster.deploy("chat", http_app("2", canary="50%"))
    reader = cluster.call("POST", "/v1/tokens", {"role": "reader"})["token"]

    def contents():
        paths = ["/v1/apps", "/v1/apps/chat/revisions"]
        return [cluster.call("GET", path, token=reader) for path in paths], cluster.replicas("chat")

    replies, replicas = contents()
    with Load(node.url, "/chat", pause_s=0.05) as load:
        cluster.cli("backup", "before.backup", env=old.env)
        cluster.controller.stop()
        shutil.rmtree(cluster.controller.state_dir)
        del cluster.controller.env["PYTHONPATH"]
        cluster.controller.start()
        cluster.cli("restore", "before.backup")
        cluster.settle("chat")
        assert (lost(replies, contents()[0]), contents()[1]) == ([], replicas)
    load.assert_clean()

"""An agent can die or be replaced, and a whole node can go, while the rest serves."""

import itertools
import json
import re
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import towpath
from tests.e2e.disruptions import QUICK_LOSS, SmallDisk, haproxy_pids, pids, shunned, starts
from tests.harness import web
from tests.harness.apps import REPLICA, http_app
from tests.harness.processes import alive
from tests.harness.traffic.held import Held
from tests.harness.traffic.load import Load
from tests.harness.traffic.streams import EventStream, WebSocket
from tests.harness.waiting import holds


def test_a_new_agent_adopts_proxy_and_replicas_and_applies_what_it_missed(cluster):
    cluster.start(nodes=2)
    cluster.apply({"chat": http_app(replicas=2), "doomed": http_app(replicas=2)})
    node, before = cluster.node, pids(cluster, "chat")
    proxy, doomed = haproxy_pids(node), pids(cluster, "doomed")
    with (
        Load(cluster.urls, "/chat", app="chat") as load,
        EventStream(node.url, "/chat") as events,
        WebSocket(node.url, "/chat") as socket,
    ):
        assert node.stop() == 0
        node.start()
        cluster.deploy("first", http_app(replicas=2))
        node.kill()
        cluster.call("DELETE", "/v1/apps/doomed")
        cluster.put("missed", http_app(replicas=2))
        load.more()
        assert node.get("/doomed").status == 200, "its replicas wait for this proxy to let go"
        node.start()
        cluster.wait(lambda: "doomed" not in cluster.status()["apps"], "the deletion")
        cluster.settle()
    for client in (load, events, socket):
        client.assert_clean()
    assert set(node.get("/-/routes").json.values()) == {"chat", "first", "missed"}
    assert pids(cluster, "chat") == before
    assert haproxy_pids(node) == proxy
    assert not any(map(alive, doomed.values()))


@pytest.mark.extended
def test_an_upgrade_that_removes_the_old_installation_fails_no_request(cluster, tmp_path):
    old = tmp_path / "old"
    shutil.copytree(Path(towpath.__file__).parent, old / "towpath")
    cluster.start(nodes=0)
    node = cluster.add_node(env={"PYTHONPATH": str(old)})
    cluster.deploy("chat", http_app(replicas=2))
    before = pids(cluster, "chat")
    with Load(node.url, "/chat") as load, EventStream(node.url, "/chat") as events:
        node.stop()
        shutil.rmtree(old)
        del node.env["PYTHONPATH"]
        # A release may have written members that this one does not know, and may configure
        # HAProxy differently.
        path = node.state_dir / "agent.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"unknown": 1}))
        worker = haproxy_pids(node)
        node.start(max_connections=300)
        cluster.wait(lambda: len(haproxy_pids(node)) > len(worker), "a new worker")
        cluster.deploy("other", http_app())
    load.assert_clean()
    events.assert_clean()
    assert pids(cluster, "chat") == before


def test_a_saved_pid_that_now_belongs_to_a_stranger_is_neither_adopted_nor_signalled(cluster):
    cluster.start()
    cluster.deploy("chat", http_app())
    node, (replica,) = cluster.node, cluster.replicas("chat")
    master = node.haproxy()[0].pid
    node.power_off()
    stranger = cluster.spawn("stranger", "sleep", "600")
    rewritten = set()
    for path in node.state_dir.rglob("*"):
        if path.is_file() and path.suffix in (".json", ".pid"):
            text = path.read_text()
            for pid in (replica.pid, master):
                if (changed := re.sub(rf"(?<![\w.]){pid}\b", str(stranger.pid), text)) != text:
                    path.write_text(text := changed)
                    rewritten.add(pid)
    assert replica.pid in rewritten

    node.start()
    cluster.wait(lambda: node.get("/chat").status == 200, "a new replica behind a new proxy")
    assert len(cluster.journal("start")) >= 2
    cluster.wait(lambda: [*pids(cluster, "chat").values()] == [node.get("/chat").json["pid"]])
    cluster.delete("chat")
    cluster.cli("shutdown")
    assert stranger.running


def test_a_replica_that_writes_50_mb_without_its_agent_never_blocks_and_is_trimmed(cluster):
    cluster.start(log_file_size=2**20)
    writer = (
        "import pathlib, sys, time\n"
        "for n in '12':\n"
        "    while not pathlib.Path('write' + n).exists(): time.sleep(0.02)\n"
        "    for _ in range(50_000): print(n * 999)\n"
        "    print('end of burst', n, flush=True)\n"
        "    pathlib.Path('written' + n).touch()\n"
    )
    line = f"{shlex.join([sys.executable, '-c', writer])} & exec {shlex.join(REPLICA)}"
    cluster.deploy("chat", http_app(command=line, cwd=str(cluster.directory)))
    node, before = cluster.node, pids(cluster, "chat")

    def log_bytes():
        with suppress(FileNotFoundError):  # A file may be rotated just now.
            return sum(path.stat().st_size for path in (node.state_dir / "logs").rglob("*"))
        return log_bytes()

    with Load(node.url, "/chat") as load:
        for burst, (leave, come_back) in enumerate(
            [(node.pause, node.resume), (node.kill, node.start)], 1
        ):
            leave()
            (cluster.directory / f"write{burst}").touch()
            cluster.wait((cluster.directory / f"written{burst}").exists, "50 MB to be written")
            assert log_bytes() < 3 * 2**20
            come_back()
    load.assert_clean()

    def last_lines():
        page = cluster.call("POST", "/v1/apps/chat/logs", {"tail": 1})
        return [line["text"] for line in page["lines"]]

    cluster.wait(lambda: last_lines() == ["end of burst 2"], "the last line")
    assert pids(cluster, "chat") == before


@pytest.mark.root
def test_a_full_disk_is_reported_and_routes_still_change(cluster):
    cluster.start()
    node = cluster.node
    disk = SmallDisk(node)
    cluster.deploy("chat", http_app())
    target, timeouts = cluster.serve("legacy"), itertools.count(100)

    def fails_to_save():
        """A save that was under way may have freed a page, in which later ones would fit."""
        disk.fill()
        cluster.put("legacy", {"targets": [target], "request_timeout": next(timeouts)})
        return "No space left" in json.dumps(node.status())

    with Load(node.url, "/chat") as load:
        disk.fill()
        cluster.put("legacy", {"targets": [target]})
        cluster.wait(lambda: node.get("/legacy").status == 200, "the route, saved or not")
        cluster.wait(fails_to_save, "status to say why")
        disk.empty()
        cluster.wait(lambda: "No space left" not in json.dumps(node.status()), "a save")
    load.assert_clean()


@pytest.mark.extended
def test_state_that_could_not_be_saved_does_not_undo_what_the_proxy_has(cluster):
    cluster.start()
    node = cluster.node
    cluster.deploy("chat", http_app())
    cluster.wait(lambda: "chat/http" in (node.state_dir / "agent.json").read_text())
    cluster.wait(lambda: (node.state_dir / "agent.json.new").mkdir() or True, "saves to fail")
    cluster.deploy("unsaved", http_app())
    cluster.controller.kill()
    with Load(node.url, "/unsaved") as load:
        node.restart(kill=True)
        holds(lambda: not load.failures, "the route stays", for_s=1)
        cluster.controller.start()
        cluster.deploy("other", http_app())
    load.assert_clean()


@pytest.mark.extended
def test_damaged_state_stops_the_agent_and_nothing_else(cluster):
    cluster.start()
    cluster.deploy("chat", http_app())
    node, before = cluster.node, pids(cluster, "chat")
    path = node.state_dir / "agent.json"
    with Load(node.url, "/chat") as load:
        node.stop()
        cluster.controller.stop()
        path.write_bytes(path.read_bytes()[:-40])
        assert node.start(wait=False).exit_code() != 0
        assert f"{path} is damaged" in node.log
        assert "Traceback" not in node.log

        path.unlink()  # As the message says.
        node.start()
        holds(lambda: not load.failures, "an agent that knows nothing changes nothing", for_s=1)
        cluster.controller.start()
        cluster.deploy("other", http_app())
    load.assert_clean()
    assert pids(cluster, "chat") == before


def test_a_node_that_is_switched_off_is_replaced_and_its_surplus_drains_on_its_return(cluster):
    cluster.start(nodes=2, **QUICK_LOSS)
    cluster.deploy("chat", http_app(replicas=2))
    survivor, lost = cluster.nodes.values()
    with Load(survivor.url, "/chat", app="chat") as load:
        lost.power_off()
        off_since = load.more()[0].started
        cluster.wait(lambda: [r.node for r in cluster.replicas("chat")] == [survivor] * 2)
        lost.start()
        cluster.wait(lambda: {r.node for r in cluster.replicas("chat")} == {survivor, lost})
        cluster.settle("chat")
    assert len(load.failures) <= 2, "each of the two POST workers had one request in flight"
    assert not [failure for failure in load.failures if failure.started >= off_since]
    cluster.wait(lambda: sum("replica.py" in line for line in cluster.leftovers()) == 2)


@pytest.mark.extended
def test_a_frozen_node_is_avoided_without_a_controller_and_its_requests_are_not_cut(cluster):
    cluster.start(nodes=2, peer_timeout=2)
    cluster.deploy("chat", http_app(replicas=2))
    held = Held(cluster.node, "chat")
    frozen = held.replica
    (other,) = set(cluster.nodes.values()) - {frozen.node}
    cluster.controller.kill()
    frozen.node.freeze()
    shunned(cluster, [other], "/chat", frozen)
    frozen.node.thaw()
    assert held.release().status == 200
    cluster.wait(lambda: other.get("/chat").headers["x-replica"] == frozen.id, "its return")
    assert starts(cluster, frozen) == 1


def test_a_busy_agent_lets_a_burst_of_connections_wait(cluster):
    cluster.start()
    cluster.node.pause()
    assert all(web.accepts(cluster.node.address, 7401) for _ in range(500))

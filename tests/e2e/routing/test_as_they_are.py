"""Servers that need a fixed port, a prepared node, or weights that only one node has."""

import shlex
import socket
import subprocess
import sys

from tests.harness.apps import REPLICA, http_app
from tests.harness.traffic.load import Load

NODES = 3
SERVER = shlex.join(REPLICA)


def nodes_of(cluster, app, action):
    return [e["node"] for e in cluster.events() if (e.get("app"), e["action"]) == (app, action)]


def test_a_rollout_on_one_fixed_port_holds_requests_and_drops_none(shared):
    def spec(version, **fields):
        command = f"PORT=8123 {SERVER}"
        return http_app(version, **{"command": command, "port": 8123, "nodes": ["n2"], **fields})

    shared.deploy("fixed", spec(1))
    with Load(shared.urls, "/fixed") as load:
        shared.deploy("fixed", spec(2, env={"START_DELAY": "1"}))
        assert shared.node.get("/fixed").headers["x-version"] == "2"
        shared.put("fixed", spec(3, command="exit 1"))
        shared.wait(lambda: shared.app("fixed").get("failed_revision") == 3)
        shared.settle("fixed")
    assert not load.failures
    assert [(r.node.name, r.port, r.revision) for r in shared.replicas("fixed")] == [
        ("n2", 8123, 2)
    ]


def test_a_fixed_port_that_another_program_has_sends_the_replica_to_another_node(shared):
    with socket.create_server((shared.nodes["n1"].address, 8124)):
        shared.deploy("taken", http_app(port=8124, nodes=["n1", "n2"]))
    assert [replica.node.name for replica in shared.replicas("taken")] == ["n2"]
    assert "cannot use port 8124 (Address already in use)" in shared.app("taken")["notes"][0]


def test_a_held_request_is_served_by_the_one_node_that_has_the_weights(shared, tmp_path):
    command = f"test -e weights-$TOWPATH_NODE && {SERVER}"
    replicas = {"min": 0, "max": 1, "idle_after": "300ms"}
    (tmp_path / "weights-n3").touch()
    shared.put("model", http_app(command=command, cwd=str(tmp_path), replicas=replicas))
    shared.wait(lambda: "/model" in shared.node.get("/-/routes").text)
    assert (reply := shared.node.get("/model")).headers["x-node"] == "n3", reply.text
    shared.wait(lambda: shared.app("model")["state"] == "IDLE")
    assert shared.node.get("/model").headers["x-node"] == "n3"
    assert nodes_of(shared, "model", "start replica")[:4] == ["n1", "n2", "n3", "n3"]


def test_a_node_that_cannot_be_prepared_is_passed_over(shared):
    shared.deploy("model", http_app(prepare="test $TOWPATH_NODE = n3"))
    assert [replica.node.name for replica in shared.replicas("model")] == ["n3"]
    assert "cannot be prepared on n1" in shared.app("model")["notes"][0]


def test_a_command_that_fails_everywhere_is_tried_on_three_nodes_and_rolled_back(shared):
    shared.deploy("chat", http_app())
    path = shared.app_file({"chat": http_app(command="echo fatal: no model; exit 1")})
    result = shared.cli("apply", path, "--wait", check=False)
    assert result.returncode == 1
    assert "rolled back, as it exited with code 1: fatal: no model" in result.stderr
    assert sorted(nodes_of(shared, "chat", "start replica")[1:]) == ["n1", "n2", "n3"]


def test_prepare_clones_the_code_while_the_old_revision_serves_and_the_agent_restarts(
    cluster, tmp_path
):
    repository = tmp_path / "repository"
    repository.mkdir()
    (repository / "index.html").write_text("from git")
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm one"
    subprocess.run(commit, shell=True, cwd=repository, check=True)
    prepare = f"""
        echo cloning
        until [ -e {tmp_path}/go ]; do sleep 0.02; done
        if [ ! -d v2 ]; then rm -rf new; git clone {repository} new; mv new v2; fi
    """
    command = f"cd v2 && {sys.executable} -m http.server $PORT --bind $HOST"

    cluster.start(agent={"gpus": "0"}).deploy("site", http_app())
    (old,) = cluster.replicas("site")
    spec = http_app(command=command, prepare=prepare, health="/", cwd=str(tmp_path / "releases"))
    spec |= {"gpus": 0.5, "max_surge": 0, "max_unavailable": 1}
    cluster.put("site", spec | {"start_timeout": "1ms"})
    cluster.wait(lambda: "cloning" in cluster.cli("logs", "site").stdout)
    assert cluster.app("site")["message"] == "prepare runs on n1"
    cluster.node.kill()
    cluster.node.start()
    cluster.deploy("whole-gpu", http_app(gpus=1))
    cluster.delete("whole-gpu")
    assert cluster.replicas("site", None) == [old]
    assert cluster.node.get("/site/").headers["x-version"] == "1"

    assert cluster.put("site", spec)["action"] == "updated"  # The replica needs more than 1 ms.
    (tmp_path / "go").touch()
    cluster.settle("site")
    cluster.scale("site", 2)
    assert cluster.node.get("/site/").text == "from git"
    assert cluster.cli("logs", "site").stdout.count("cloning") == 1

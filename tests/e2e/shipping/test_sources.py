"""A directory goes from `apply` to every node, and stays there as long as it should."""

import os
import shutil
from pathlib import Path

import pytest

from tests.e2e.disruptions import wait_saved
from tests.e2e.shipping.projects import SERVER, Project, listed, version
from tests.harness import web
from tests.harness.etcd import Etcd
from tests.harness.examples import up
from tests.harness.servers.relay import Relay
from tests.harness.traffic.load import Load
from towpath.wire.sources import BATCH_BYTES


def test_files_arrive_as_they_are_and_only_a_changed_one_makes_a_revision(cluster):
    cluster.start(nodes=2)
    project, odd = Project(cluster), os.fsdecode(b'caf\xe9 "$(x)"\n.txt')
    large = os.urandom(600_000)
    project.write(**{odd: "odd", "empty": "", "run.sh": "#!/bin/sh", ".env": "A=secret"})
    (project.directory / "run.sh").chmod(0o700)
    (project.directory / "sub").mkdir()
    (project.directory / "sub/large").write_bytes(large)
    (project.directory / "sub/link").symlink_to("../version")
    project.define(web=SERVER | {"replicas": 2})
    assert "Sending" in project.apply("--wait").stderr
    for node in cluster.nodes.values():
        (copy,) = project.copies(node)
        assert (copy / odd).read_text() == "odd" and (copy / "sub/large").read_bytes() == large
        assert (copy / "sub/link").readlink() == Path("../version")
        assert [os.access(copy / name, os.X_OK) for name in ("run.sh", "empty")] == [True, False]
        assert not {".env", "apps.json"} & {path.name for path in copy.iterdir()}

    other = shutil.copytree(project.directory, cluster.directory / "other", symlinks=True)
    os.utime(other / "version", (0, 0))
    again = cluster.cli("apply", other / "apps.json")
    assert (again.stdout, again.stderr) == ("web: unchanged\n", "")

    project.write(version="2", new="")
    project.define(web=SERVER | {"replicas": 2, "env": {"A": "b"}})
    shown = project.apply("--dry-run").stdout
    assert 'env.A: null -> "b"' in shown and "  added new\n  changed version\n" in shown
    with Load(cluster.urls, "/web") as load:
        project.apply("--wait")
    load.assert_clean()
    assert version(cluster.node) == "2"


def test_a_node_keeps_what_ran_last_or_has_changed_and_needs_no_controller(cluster):
    cluster.start()
    project, node = Project(cluster), cluster.node
    project.define(web=SERVER | {"prepare": "touch built"})

    def ship(number):
        project.write(version=str(number))
        project.apply("--wait")
        told = node.get("/web/env").json
        return Path(told["cwd"]), Path(told["env"]["TOWPATH_DATA_DIR"])

    (first, data), (second, _) = ship(1), ship(2)
    (data / "kept").touch()
    (first / "uploads.db").touch()
    (second / "__pycache__").mkdir()
    (second / "__pycache__/x.pyc").touch()
    (third, _), (fourth, _) = ship(3), ship(4)
    cluster.wait(lambda: project.copies(node) == sorted([first, third, fourth]), "old copies to go")
    cluster.wait(lambda: f"{first}, in which uploads.db changed" in node.status()["message"])

    cluster.cli("rollback", "web", "--to", "2", "--wait")
    assert version(node) == "2" and (second / "built").exists()
    wait_saved(node)
    cluster.controller.kill()
    node.power_off()
    node.start()
    cluster.wait(lambda: version(node) == "2", "the node to serve by itself")
    cluster.controller.start()
    cluster.delete("web")
    shutil.rmtree(first)
    cluster.wait(lambda: not project.copies(node) and not node.status()["message"], "all to go")
    assert (data / "kept").exists()


@pytest.mark.parametrize("store", ["sqlite", "etcd"])
def test_sources_outlive_a_leader_and_are_in_backups(cluster, tmp_path, store):
    with Etcd(tmp_path / "etcd") as etcd:
        shared = {"store": etcd.store(), "lease_ttl": 3} if store == "etcd" else {}
        cluster.start(nodes=0, **shared)
        if shared:
            cluster.add_controller()
            cluster.controllers.reverse()  # Everything then passes the follower.
        project = Project(cluster)
        (project.directory / "weights").write_bytes(weights := os.urandom(9 * 2**20))
        project.write(**{f"file{number}": str(number) for number in range(300)})
        project.define(web=SERVER)
        project.apply()
        cluster.cli("backup", backup := tmp_path / "backup")
        cluster.controllers[-1].kill()
        if not shared:
            cluster.controller.start()
        node = cluster.add_node()
        cluster.settle("web")
        assert (project.copies(node)[0] / "weights").read_bytes() == weights

        cluster.controller.restart(store="sqlite", state_dir=tmp_path / "empty")
    (cut := tmp_path / "cut").write_bytes(b"".join(backup.read_bytes().splitlines(True)[:-1]))
    assert "not a whole backup" in cluster.cli("restore", cut, check=False).stderr
    assert not cluster.status()["apps"]
    node.power_off()
    cluster.cli("restore", backup)
    fresh = cluster.add_node()
    cluster.settle("web")
    assert (project.copies(fresh)[0] / "weights").read_bytes() == weights


def test_a_source_that_was_not_sent_whole_changes_nothing(cluster):
    cluster.start(nodes=0, max_source_size="1MiB")
    for source, problem in {
        ".": "only `towpath apply`",
        f"sha256:{'0' * 64}": "not been sent",
    }.items():
        reply = cluster.api("PUT", "/v1/apps/web", json=SERVER | {"source": source})
        assert (reply.status, reply.json["field"]) == (422, "source") and problem in reply.text
    project = Project(cluster)
    project.define(web=SERVER)
    project.write(**{"dump.sql": "x" * 2**21})
    said = project.apply(check=False).stderr
    assert "apps.json:1" in said and ".towpathignore" in said and "dump.sql (2MiB)" in said
    assert not cluster.status()["apps"]


def test_an_interrupted_upload_changes_nothing_and_the_next_apply_completes_it(cluster):
    project = Project(cluster.start())
    project.define(web=SERVER)
    project.apply("--wait")
    before, weights = listed(cluster, "deployments"), os.urandom(3 * BATCH_BYTES)
    project.write(version="2")
    (project.directory / "weights").write_bytes(weights)

    with Relay(cluster.controller.url) as relay:
        relay.passes = len(weights) // 2
        command = cluster.spawn_cli("apply", project.file, env={"TOWPATH_CONTROLLER": relay.url})
        cluster.wait(lambda: relay.swallowed, "half of the source to be sent")
        command.kill()

    assert listed(cluster, "deployments") == before
    assert (cluster.app("web")["revision"], version(cluster.node)) == (1, "1")
    project.apply("--wait")
    assert version(cluster.node) == "2"
    assert [path.read_bytes() for path in cluster.node.state_dir.glob("code/*/weights")] == [
        weights
    ]


def test_up_ships_its_own_directory(cluster):
    project = Project(cluster)
    project.define(web=SERVER)
    project.file.rename(project.directory / "apps.yaml")
    with up(cluster, project.directory) as ip:
        assert web.request("GET", f"http://{ip}:8000/web").json["version"] == "1"

"""`towpath up`, as a newcomer runs it: no variables, one file, and Ctrl-C."""

import json
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import web
from tests.harness.apps import http_app
from tests.harness.chats import CHAT, chat, chat_body, model_app
from tests.harness.waiting import wait_for

UNSET = {"TOWPATH_TOKEN": ""}


class Project:
    """A directory with an app file, which is not the directory that commands run in."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.ip = cluster.new_address()
        self.url = f"http://{self.ip}:8000"
        self.directory = cluster.directory / "my project"
        self.directory.mkdir()
        self.file = "my project/apps.yaml"

    def write(self, **apps):
        self.cluster.app_file(apps, self.file)

    def launch(self, *arguments):
        place = ("--listen", f"{self.ip}:7400", "--address", self.ip)
        return self.cluster.spawn_cli("up", *place, *arguments, env=UNSET)

    def up(self, *arguments, until="Ready."):
        daemon = self.launch(*arguments)
        wait_for(lambda: until in daemon.log or not daemon.running, explain=lambda: daemon.log)
        assert daemon.running, daemon.log
        return daemon

    def cli(self, *arguments, **options):
        return self.cluster.cli(*arguments, env=UNSET, **options)

    def get(self, path):
        return web.request("GET", self.url + path)


@pytest.fixture
def project(cluster):
    return Project(cluster)


def test_up_serves_a_file_from_its_directory_and_ctrl_c_leaves_nothing(cluster, project):
    (project.directory / "site").mkdir()
    for directory, text in ((project.directory, "top"), (project.directory / "site", "inner")):
        (directory / "index.html").write_text(text)
    server = {"command": f"{sys.executable} -S -m http.server $PORT --bind $HOST"}
    project.write(top=server, inner=server | {"cwd": "site"})
    up = project.up(project.file)

    assert f"top: {project.url}/top\n" in up.log
    assert [project.get(path).text for path in ("/top/", "/inner/")] == ["top", "inner"]
    assert project.cli("apply", project.file).stdout == "top: unchanged\ninner: unchanged\n"
    token = project.cli("token").stdout.strip()
    headers = {"Authorization": f"Bearer {token}"}
    assert web.request("GET", f"http://{project.ip}:7400/v1/apps", headers=headers).status == 200
    assert token not in up.log

    assert up.stop(signal.SIGINT) == 0
    cluster.assert_no_leftovers()
    assert "No cluster was found" in project.cli("status", check=False).stderr


@pytest.mark.extended
def test_a_rerun_starts_only_the_new_revision_and_keeps_other_apps_until_pruned(cluster, project):
    project.write(a=http_app("1"), b=http_app("b"))
    assert project.up(project.file).stop(signal.SIGTERM) == 0
    cluster.assert_no_leftovers()

    project.write(a=http_app("2"))
    up = project.up(project.file)
    assert project.get("/a").json["version"] == "2"
    assert "Kept from an earlier run, unless you add --prune: b" in up.log
    wait_for(lambda: project.get("/b").status == 200)
    assert [start["version"] for start in cluster.journal("start")].count("1") == 1
    assert up.stop(signal.SIGHUP) == 0
    cluster.assert_no_leftovers()

    project.up(project.file, "--prune")
    assert (project.get("/a").status, project.get("/b").status) == (200, 404)


@pytest.mark.extended
def test_a_rerun_after_a_kill_adopts_what_was_left(cluster, project):
    project.write(a=http_app())
    first = project.up(project.file)
    pid = project.get("/a").json["pid"]
    first.kill()
    second = project.up(project.file)
    assert project.get("/a").json["pid"] == pid
    assert second.stop() == 0
    cluster.assert_no_leftovers()


@pytest.mark.parametrize("impatient", [False, True])
@pytest.mark.extended
def test_ctrl_c_lets_a_request_finish_unless_it_is_repeated(cluster, project, impatient):
    project.write(a=http_app())
    up = project.up(project.file)
    (replica,) = json.loads(project.cli("status", "--json").stdout)["apps"]["a"][
        "replicas"
    ].values()
    direct = f"http://{project.ip}:{replica['port']}"
    web.request("POST", f"{direct}/_set", json={"holding": True})
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(project.get, "/a/x?hold=1")
        wait_for(lambda: web.request("GET", f"{direct}/_stats").json["running"])
        up.process.send_signal(signal.SIGINT)
        wait_for(lambda: "Stopping" in up.log and project.get("/-/healthz").status == 503)
        if impatient:
            up.process.send_signal(signal.SIGINT)
            assert reply.exception() or reply.result().status != 200
        else:
            web.request("POST", f"{direct}/_set", json={"holding": False})
            assert reply.result().status == 200
    assert up.exit_code() == 0
    cluster.assert_no_leftovers()
    project.up(project.file)
    assert project.get("/a").status == 200


@pytest.mark.extended
def test_up_without_a_file_takes_apps_and_exits_after_a_shutdown(cluster, project):
    up = project.up()
    project.write(a=http_app())
    project.cli("apply", project.file, "--wait")
    assert project.get("/a").status == 200
    project.cli("shutdown")
    assert not up.running
    assert up.exit_code() == 0
    cluster.assert_no_leftovers()


@pytest.mark.extended
def test_an_app_that_cannot_start_is_explained_and_can_be_fixed(project):
    project.write(a={"command": "echo no such model; exit 3"})
    up = project.up(project.file, until="Still running")
    assert "code 3" in up.log
    assert "no such model" in up.log
    project.write(a=http_app())
    project.cli("apply", project.file, "--wait")
    assert project.get("/a").status == 200


@pytest.mark.extended
def test_a_backup_carries_its_apps_keys_and_usage_into_a_cluster(cluster, project):
    def requests():
        return sum(row["requests"] for row in cluster.call("GET", "/v1/usage")["usage"])

    project.write(a=model_app("m"))
    up = project.up(project.file, "--node", "laptop")
    key = project.cli("key", "create", "team").stdout.strip()
    wait_for(lambda: project.get("/v1/models").status == 401)
    options = {"json": chat_body("m"), "headers": {"Authorization": f"Bearer {key}"}}
    assert web.request("POST", project.url + CHAT, **options).status == 200
    wait_for(lambda: "team" in project.cli("usage").stdout)
    project.cli("backup", "up.backup")
    assert up.stop(signal.SIGINT) == 0

    cluster.start(nodes=0).cli("restore", "up.backup")
    cluster.wait(lambda: cluster.cli("forget", "laptop"), "its node to have missed two reports")
    node = cluster.add_node()
    cluster.settle("a")
    assert (chat(node, "m").status, chat(node, "m", key=key).status) == (401, 200)
    cluster.wait(lambda: requests() == 2, "the old and the new request to be counted")
    assert cluster.cli("apply", project.file).stdout == "a: unchanged\n"


def refusal(cluster, daemon):
    assert daemon.exit_code() == 1
    cluster.assert_no_leftovers()
    (line,) = daemon.log.splitlines()
    assert line.startswith("Error: ")
    return line


def test_a_missing_haproxy_is_one_sentence(cluster, project):
    project.write(a=http_app())
    line = refusal(cluster, project.launch(project.file, "--haproxy-binary", "/no/haproxy"))
    assert "/no/haproxy" in line
    assert "install" in line.lower()


@pytest.mark.parametrize(("port", "flag"), [(7400, "--listen"), (8000, "--http-port")])
def test_a_busy_port_is_one_sentence(cluster, project, port, flag):
    with socket.create_server((project.ip, port)):
        line = refusal(cluster, project.launch())
    assert str(port) in line
    assert flag in line


@pytest.mark.extended
def test_a_second_up_of_one_file_is_refused_and_harms_nothing(project):
    project.write(a=http_app())
    project.up(project.file)
    second = project.launch(project.file)
    assert second.exit_code() == 1
    assert "already using" in second.log
    assert "RUNNING" in project.cli("status").stdout
    assert project.get("/a").status == 200

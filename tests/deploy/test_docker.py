import json
import subprocess

import pytest
from ruamel.yaml import YAML

from tests.deploy.containers import COMPOSE, TOOLS, Project, compose_config
from tests.deploy.sandbox import ROOT
from tests.harness import web
from tests.harness.load import Load
from tests.harness.waiting import wait_for

ENV = {"TOWPATH_TOKEN": "a-long-random-string-for-tests"}
ONE_CONTROLLER = ["compose.yaml"]
WITH_ETCD = ["compose.yaml", "compose.etcd.yaml"]
NODES = ["node1", "node2", "node3"]
IMAGE = {"build": {"context": ROOT}}


@pytest.fixture
def project(network, tmp_path):
    project = Project(network, tmp_path)
    yield project
    project.close()


def towpath(container, *arguments):
    result = container.exec("towpath", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def serving(project):
    """The nodes' URLs, once the project's own `apply` has succeeded."""
    assert project["apply"].exit_code() == 0, project["apply"].log
    return [f"http://{project[name].host.address}:8000" for name in NODES]


def agent_in(container):
    [script] = (child for child in container.main.children() if child.name() == "towpath-entrypo")
    return wait_for(lambda: [child for child in script.children() if child.name() == "towpath"])[0]


@pytest.mark.parametrize(
    "dockerfile", [ROOT / "Dockerfile", COMPOSE / "etcd.Dockerfile"], ids=["towpath", "etcd"]
)
def test_the_linter_accepts_a_dockerfile(dockerfile):
    result = subprocess.run([TOOLS / "hadolint", dockerfile], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")


def test_the_build_context_has_all_that_is_copied():
    ignored = (ROOT / ".dockerignore").read_text().split()
    included = [ROOT / line[1:] for line in ignored if line.startswith("!")]
    copies = [line.split() for line in (ROOT / "Dockerfile").read_text().splitlines()]
    sources = [
        ROOT / source
        for words in copies
        if words[:1] == ["COPY"] and not words[1].startswith("--from")
        for source in words[1:-1]
    ]
    assert sources
    for source in sources:
        assert source.exists()
        assert any(source.is_relative_to(path) for path in included), source


@pytest.mark.parametrize("files", [ONE_CONTROLLER, WITH_ETCD], ids=["sqlite", "etcd"])
def test_compose_needs_the_token_and_nothing_else(files):
    refused, config = compose_config(*files, env={}), compose_config(*files, env=ENV)
    assert refused.returncode != 0
    assert "TOWPATH_TOKEN" in refused.stderr
    assert (config.returncode, config.stderr) == (0, "")
    services = YAML(typ="safe").load(config.stdout)["services"].values()
    ports = [str(port) for service in services for port in service.get("ports", [])]
    assert ports
    assert all("127.0.0.1" in port for port in ports)


def test_the_image_serves_the_example_and_stops_cleanly(project):
    project.start({"towpath": IMAGE})
    container = project["towpath"]
    container.wait_healthy()
    url = f"http://{container.host.address}:8000/hello"
    wait_for(lambda: web.request("GET", url).text.startswith("Hello from hello-"))
    assert "hello" in towpath(container, "status")
    assert container.terminate() == 0


def test_an_agent_that_cannot_start_ends_its_container(project):
    project.start({"node": IMAGE | {"command": ["agent", "--http-port", "eighty"]}})
    assert project["node"].exit_code() != 0
    assert "--http-port" in project["node"].log


def test_the_cluster_serves_through_the_death_of_an_agent_and_a_new_container(project):
    project.up(*ONE_CONTROLLER, env=ENV)
    urls = serving(project)
    node = project["node1"]
    with Load(urls, "/hello") as load:
        before = {process for process in node.main.children() if process.name() == "haproxy"}
        before |= {process for process in agent_in(node).children() if process.name() == "haproxy"}
        agent_in(node).kill()
        wait_for(lambda: "starting it again" in node.log)
        towpath(project["controller"], "scale", "hello", "3", "--wait")
        assert before
        assert all(process.is_running() for process in before)
    load.assert_clean()

    assert node.terminate() == 0
    node.spawn()
    node.wait_healthy()
    wait_for(lambda: web.request("GET", f"{urls[0]}/hello").text.endswith("on node1\n"))


@pytest.mark.extended
def test_the_cluster_on_etcd_takes_changes_after_its_leader_and_a_member_die(project):
    project.up(*WITH_ETCD, env=ENV)
    urls = serving(project)
    for name in ("etcd1", "controller", "controller2", "controller3"):
        project[name].wait_healthy()
    key = project["etcd1"].exec("etcdctl", "get", "--print-value-only", "/towpath/leader").stdout
    leader = json.loads(key)["url"].removeprefix("http://").removesuffix(":7400")
    with Load(urls, "/hello") as load:
        project[leader].destroy()
        project["etcd1"].destroy()
        scale = ["towpath", "scale", "hello", "3", "--wait"]
        wait_for(lambda: project["node1"].exec(*scale).returncode == 0, "a new leader")
    load.assert_clean()
    status = json.loads(towpath(project["node1"], "status", "--json"))
    assert sorted(each["node"] for each in status["apps"]["hello"]["replicas"].values()) == NODES

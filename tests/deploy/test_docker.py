"""The images, really built, and run as docs/docker.md and the Compose files say."""

import json
import re
import shutil
import subprocess
from contextlib import closing

import pytest

from tests.deploy.containers import COMPOSE, Project, compose_config, services_of
from tests.deploy.files import ROOT, TOOLS, code_blocks, in_memory
from tests.deploy.images import Images
from tests.harness import web
from tests.harness.apps import HERE
from tests.harness.chats import CHAT, chat_body
from tests.harness.load import Balancer, Load
from tests.harness.waiting import wait_for
from towpath.cli.commands.up import GRACE_S
from towpath.config.app import AppInput
from towpath.config.settings import AgentSettings
from towpath.config.units import parse_duration

ENV = {"TOWPATH_TOKEN": "a-long-random-string-for-tests"}
ONE_CONTROLLER = ["compose.yaml"]
WITH_ETCD = ["compose.yaml", "compose.etcd.yaml"]
WITH_GPUS = ["compose.yaml", "compose.gpus.yaml"]
ONE_CONTAINER, CLUSTER, *_ = code_blocks("docker.md", "sh")
NODES = ["node1", "node2", "node3"]
IMAGE = {"build": {"context": ROOT}}
ASGI_APP = """
async def app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b"mine"})
"""


def builds(test):
    """Marks a test that needs the images, which take minutes to build."""
    return pytest.mark.extended(pytest.mark.timeout(1200)(test))


@pytest.fixture(scope="module")
def own_app(tmp_path_factory):
    """The directory that "Add your app" describes."""
    directory = tmp_path_factory.mktemp("app")
    (directory / "Dockerfile").write_text(*code_blocks("docker.md", "dockerfile"))
    (directory / "apps.yaml").write_text(*code_blocks("docker.md", "yaml"))
    (directory / "requirements.txt").write_text("uvicorn\n")
    (directory / "main.py").write_text(ASGI_APP)
    return directory


@pytest.fixture(scope="module")
def images(tmp_path_factory, own_app):
    dockerfiles = {
        "towpath": ROOT / "Dockerfile",
        "etcd": COMPOSE / "etcd.Dockerfile",
        "own": own_app / "Dockerfile",
    }
    with (
        in_memory(tmp_path_factory.mktemp("images")) as directory,
        closing(Images(directory)) as store,
    ):
        yield {file: store.build(tag, file) for tag, file in dockerfiles.items()}


@pytest.fixture
def project(images, network, tmp_path):
    project = Project(network, tmp_path, images)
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


@pytest.mark.parametrize(
    "files", [ONE_CONTROLLER, WITH_ETCD, WITH_GPUS], ids=lambda files: files[-1]
)
def test_compose_needs_the_token_and_nothing_else(files):
    refused = compose_config(*files, env={})
    assert refused.returncode != 0
    assert "TOWPATH_TOKEN" in refused.stderr
    services = services_of(*files, env=ENV).values()
    ports = [str(port) for service in services for port in service.get("ports", [])]
    assert ports
    assert all("127.0.0.1" in port for port in ports)


def test_only_one_node_gets_the_gpus():
    services = services_of(*WITH_GPUS, env=ENV)
    assert [name for name, service in services.items() if "deploy" in service] == ["node1"]
    (device,) = services["node1"]["deploy"]["resources"]["reservations"]["devices"]
    assert (device["driver"], device["capabilities"]) == ("nvidia", ["gpu"])


def test_a_container_has_time_for_the_slowest_stop_that_the_defaults_allow():
    replicas_s = AppInput(command="x").stop_timeout
    assert int(re.search(r"--stop-timeout (\d+)", ONE_CONTAINER)[1]) > GRACE_S + replicas_s
    services = services_of(*ONE_CONTROLLER, env=ENV)
    for name in NODES:
        allowed_s = parse_duration(services[name]["stop_grace_period"])
        assert allowed_s > AgentSettings().node_stop_timeout + replicas_s


@builds
def test_the_image_serves_the_example_and_stops_cleanly(project):
    project.start({"towpath": IMAGE | {"ports": re.findall(r"-p (\S+)", ONE_CONTAINER)}})
    container = project["towpath"]
    container.wait_healthy()
    url = f"http://{container.host.address}:8000/hello"
    wait_for(lambda: web.request("GET", url).text.startswith("Hello from hello-"))
    assert re.match("(?s)Hello from hello-.* RUNNING ", project.follow(ONE_CONTAINER))
    assert container.terminate() == 0


@builds
def test_an_image_with_an_app_of_your_own_serves_it(project, own_app):
    project.start({"own": {"build": {"context": own_app}}})
    url = f"http://{project['own'].host.address}:8000/"
    wait_for(lambda: web.request("GET", url).text == "mine", explain=lambda: project["own"].log)


@builds
@pytest.mark.parametrize("init", [False, True], ids=["alone", "under --init"])
def test_an_agent_that_cannot_start_ends_its_container(project, init):
    project.start({"node": IMAGE | {"command": ["agent"], "init": init}})
    assert project["node"].exit_code() == 1
    assert project["node"].log.count("TOWPATH_TOKEN") == 1


@builds
def test_the_cluster_serves_through_the_death_of_an_agent_and_a_new_container(project):
    project.start(services_of(*ONE_CONTROLLER, env=ENV))
    urls = serving(project)
    assert re.match("(?s)Hello from hello-.*node3 ", project.follow(CLUSTER))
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

    with Balancer(urls) as balancer, Load(balancer, "/hello") as load:
        assert node.terminate() == 0
        node.spawn()
        node.wait_healthy()
        wait_for(lambda: web.request("GET", f"{urls[0]}/hello").text.endswith("on node1\n"))
    load.assert_clean()


@builds
def test_two_models_take_turns_on_a_gpu_behind_a_key_whose_usage_is_kept(project):
    services = services_of(*WITH_GPUS, env=ENV)
    services["node1"]["environment"]["TOWPATH_GPUS"] = "0=24GiB"  # There is no driver to ask.
    project.start({name: services[name] for name in ("controller", "node1")})
    controller, node = project["controller"], project["node1"]
    shutil.copy(HERE / "openai_replica.py", node.volume)
    model = {"command": "python3 /var/lib/towpath/openai_replica.py", "gpu_memory": "20GiB"}
    model |= {"env": {"HARNESS_JOURNAL": "/dev/null"}, "replicas": {"min": 0, "max": 1}}
    model |= {"min_healthy": 0, "min_uptime": 0}
    apps = {name: model | {"models": [name]} for name in "ab"}
    (controller.volume / "apps.yaml").write_text(json.dumps({"apps": apps}))
    node.wait_healthy()
    key = towpath(controller, "key", "create", "team").strip()
    towpath(controller, "apply", "/var/lib/towpath/apps.yaml", "--wait")

    def chat(name, **headers):
        url = f"http://{node.host.address}:8000{CHAT}"
        return web.request("POST", url, json=chat_body(name), headers=headers).status

    def usage():
        rows = json.loads(towpath(controller, "usage", "--json"))
        return {(row["key"], row["model"]): row["requests"] for row in rows}

    assert chat("a") == 401
    assert [chat(name, authorization=f"Bearer {key}") for name in "aba"] == [200] * 3
    assert "to make room for app b" in towpath(controller, "events", "a")
    assert controller.terminate() == 0
    controller.spawn()
    wait_for(lambda: usage() == {("team", "a"): 2, ("team", "b"): 1}, "the usage")


@builds
def test_the_cluster_on_etcd_takes_changes_after_its_leader_and_a_member_die(project):
    project.start(services_of(*WITH_ETCD, env=ENV))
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

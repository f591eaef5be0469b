"""The images, really built, and run as docs/guides/docker.md and the Compose files say."""

import json
import re
import subprocess
from contextlib import closing

import pytest

from tests.deploy.containers import COMPOSE, Engine, compose_config, services_of
from tests.deploy.files import ROOT, TOOLS, in_memory
from tests.deploy.images import Images
from tests.harness import web
from tests.harness.apps import SERVERS
from tests.harness.chats import CHAT, chat_body
from tests.harness.netns import Network
from tests.harness.traffic.load import Balancer, Load
from tests.harness.waiting import wait_for
from tests.manual.pages import opening, page
from towpath.cli.commands.up import GRACE_S
from towpath.config.app import AppInput
from towpath.config.settings import AgentSettings
from towpath.config.units import parse_duration

ENV = {"TOWPATH_TOKEN": "a-long-random-string-for-tests"}
ONE_CONTROLLER = ["compose.yaml"]
WITH_ETCD = ["compose.yaml", "compose.etcd.yaml"]
WITH_GPUS = ["compose.yaml", "compose.gpus.yaml"]
GUIDE, ONE_CONTAINER = page("guides/docker.md"), opening("docker").block("sh")
_, CLUSTER, REPLACE, _, ON_ETCD = GUIDE.blocks("sh")
NODES = ["node1", "node2", "node3"]
URLS = [f"http://127.0.0.1:{port}" for port in (8001, 8002, 8003)]
ASGI_APP = """
async def app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b"mine"})
"""


def builds(test):
    """Marks a test that needs the images, which take minutes to build."""
    return pytest.mark.root(pytest.mark.extended(pytest.mark.timeout(1200)(test)))


@pytest.fixture(scope="module")
def own_app(tmp_path_factory):
    """The directory that "Add your app" describes."""
    directory = tmp_path_factory.mktemp("app")
    (directory / "Dockerfile").write_text(GUIDE.block("dockerfile"))
    (directory / "apps.yaml").write_text(GUIDE.block("yaml"))
    (directory / "requirements.txt").write_text("uvicorn\n")
    (directory / "main.py").write_text(ASGI_APP)
    return directory


@pytest.fixture(scope="module")
def engine(tmp_path_factory, own_app):
    def tags(*services):  # Compose 1 joins a project's name and a service's with `_`.
        return [f"towpath{joint}{service}" for service in services for joint in "-_"]

    with (
        in_memory(tmp_path_factory.mktemp("images")) as directory,
        closing(Images(directory)) as images,
    ):
        controllers = ["controller", "controller2", "controller3"]
        images.build(ROOT / "Dockerfile", "towpath", *tags(*controllers, *NODES, "apply"))
        images.build(COMPOSE / "etcd.Dockerfile", *tags("etcd1", "etcd2", "etcd3"))
        images.build(own_app / "Dockerfile", "own")
        with Network(), closing(Engine(directory, ENV)) as engine:
            yield engine


@pytest.fixture
def docker(engine):
    yield engine
    engine.clear()


def towpath(docker, arguments, service="controller", **options):
    return docker.run(f"docker compose exec -T {service} towpath {arguments}", **options)


def pids(docker, name):
    """Of node1's processes with this name."""
    script = f"grep -lx {name} /proc/[0-9]*/comm | cut -d/ -f3"
    return docker.run(f"docker compose exec -T node1 sh -c '{script}'").split()


def served_by(node):
    return web.request("GET", f"{URLS[0]}/hello").text.endswith(f"on {node}\n")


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
def test_the_image_serves_the_example_and_stops_cleanly(docker):
    assert re.search("(?s)Hello from hello-.* RUNNING ", docker.follow(ONE_CONTAINER))
    docker.run("docker run --detach --name kept towpath")
    wait_for(lambda: "RUNNING" in docker.run("docker exec kept towpath status hello"))
    assert docker.run("docker stop --time 60 kept; docker wait kept").split() == ["kept", "0"]


@builds
def test_an_image_with_an_app_of_your_own_serves_it(docker):
    docker.run("docker run --detach -p 127.0.0.1:8000:8000 own")
    wait_for(lambda: web.request("GET", "http://127.0.0.1:8000/").text == "mine")


@builds
@pytest.mark.parametrize(
    "entry",
    ["towpath", "--entrypoint tini towpath -- tini -s -- towpath-entrypoint"],
    ids=["alone", "under an init"],
)
def test_an_agent_that_cannot_start_ends_its_container(docker, entry):
    assert docker.run(f"docker run --rm {entry} agent", code=1).count("TOWPATH_TOKEN") == 1


@builds
def test_the_cluster_serves_through_the_death_of_an_agent_and_a_new_container(docker):
    assert re.search("(?s)Hello from hello-.*node3 ", docker.follow(CLUSTER))
    assert web.request("GET", "http://127.0.0.1:7400/").status == 200
    towpath(docker, "doctor")
    with Load(URLS, "/hello") as load:
        before = pids(docker, "haproxy")
        docker.run(f"docker compose exec -T node1 sh -c 'kill -9 {pids(docker, 'towpath')[0]}'")
        wait_for(lambda: "starting it again" in docker.run("docker compose logs node1"))
        towpath(docker, "scale hello 3 --wait")
        assert before and pids(docker, "haproxy") == before
    load.assert_clean()

    with Balancer(URLS) as balancer, Load(balancer, "/hello") as load:
        docker.follow(REPLACE.replace(" --no-deps", " --no-deps --force-recreate"))
        wait_for(lambda: served_by("node1"))
    load.assert_clean()


@builds
def test_two_models_take_turns_on_a_gpu_behind_a_key_whose_usage_is_kept(docker, tmp_path):
    # There is no driver to ask.
    gpu = {"services": {"node1": {"environment": {"TOWPATH_GPUS": "0=24GiB"}}}}
    (tmp_path / "gpu.json").write_text(json.dumps(gpu))
    up = f"docker compose -f compose.yaml -f {tmp_path}/gpu.json up --no-build --wait node1 node2"
    docker.run(up)
    server = "/var/lib/towpath/server.py"
    docker.run(f"docker compose exec -T node1 sh -c 'cat >{server}' <{SERVERS}/openai_replica.py")
    model = {"command": f"python3 {server}", "gpu_memory": "20GiB"}
    model |= {"env": {"HARNESS_JOURNAL": "/dev/null"}, "replicas": {"min": 0, "max": 1}}
    model |= {"min_healthy": 0, "min_uptime": 0}
    apps = {name: model | {"models": [name]} for name in "ab"}
    key = towpath(docker, "key create team").split()[0]
    towpath(docker, "apply - --wait", input=json.dumps({"apps": apps}))

    def chat(name, **headers):  # It enters at the other node, and so crosses the peer port.
        return web.request("POST", URLS[1] + CHAT, json=chat_body(name), headers=headers).status

    def usage():
        rows = json.loads(towpath(docker, "usage --json"))
        return {(row["key"], row["model"]): row["requests"] for row in rows}

    assert chat("a") == 401
    assert [chat(name, authorization=f"Bearer {key}") for name in "aba"] == [200] * 3
    assert "to make room for app b" in towpath(docker, "events a")
    docker.run("docker compose restart controller")
    wait_for(lambda: usage() == {("team", "a"): 2, ("team", "b"): 1}, "the usage")


@builds
def test_the_cluster_on_etcd_takes_changes_after_its_leader_and_a_member_die(docker):
    compose = "docker compose -f compose.yaml -f compose.etcd.yaml"
    docker.follow(ON_ETCD)
    assert docker.run("docker wait towpath-apply-1").split() == ["0"]
    key = docker.run(f"{compose} exec -T etcd1 etcdctl get --print-value-only /towpath/leader")
    leader = json.loads(key)["url"].removeprefix("http://").removesuffix(":7400")
    with Load(URLS, "/hello") as load:
        docker.run(f"docker rm --force --time 0 towpath-{leader}-1 towpath-etcd1-1")
        wait_for(lambda: towpath(docker, "scale hello 3 --wait", "node1"), "a new leader")
    load.assert_clean()
    status = json.loads(towpath(docker, "status --json", "node1"))
    assert sorted(each["node"] for each in status["apps"]["hello"]["replicas"].values()) == NODES


@builds
def test_a_replica_that_is_a_container_is_stopped_by_its_stop_command(docker, cluster):
    cluster.env |= {name: docker.env[name] for name in ("PATH", "DOCKER_HOST", "CONTAINERS_CONF")}
    command = "docker run --rm --name $TOWPATH_REPLICA -p $HOST:$PORT:80 -e HOST=0.0.0.0 -e PORT=80"
    command += " -e GREETING -e TOWPATH_REPLICA -e TOWPATH_NODE --user 0"
    command += " --entrypoint tini towpath -- python3 server.py"
    spec = {"command": command, "stop_command": "docker stop $TOWPATH_REPLICA", "health": "/health"}
    cluster.start()
    cluster.deploy("boxed", spec | {"env": {"GREETING": "One"}, "min_healthy": 0})

    def containers():
        return docker.run("docker ps --format '{{.Names}}'").split()

    with Load(cluster.urls, "/boxed") as load:
        cluster.deploy("boxed", spec | {"env": {"GREETING": "Two"}, "min_healthy": 0})
        (replica,) = cluster.replicas("boxed")
        cluster.wait(lambda: containers() == [replica.id], "the old container to stop")
    load.assert_clean()
    assert cluster.node.get("/boxed").text.startswith("Two")
    cluster.delete("boxed")
    assert containers() == []

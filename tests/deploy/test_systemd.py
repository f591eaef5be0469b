"""The units under a real systemd, installed and operated as docs/guides/systemd.md says."""

import re
import shlex
from pathlib import Path

import pytest

from tests.deploy.files import in_memory
from tests.deploy.machine import CHECKOUT, PATH, Machine
from tests.e2e.serving import later
from tests.harness import web
from tests.harness.chats import CHAT, chat_body
from tests.harness.llama import CHAT_MODEL, chat_app, llama_command
from tests.harness.netns import Network
from tests.harness.traffic.load import Load
from tests.harness.waiting import PATIENCE_S, wait_for
from tests.manual.pages import opening, page

pytestmark = [pytest.mark.root, pytest.mark.extended, pytest.mark.timeout(900)]

GUIDE = page("guides/systemd.md")
URL = "http://127.0.0.1"
HELLO = {"command": "python3 server.py", "cwd": f"{CHECKOUT}/examples/hello"}
HELLO |= {"env": {"GREETING": "Hello"}, "min_healthy": 0}
SANDBOXED = {"command": "serve", "min_healthy": 0}
MODELS_MOUNT = "[Mount]\nWhat=/srv/models\nWhere=/models\nOptions=bind\n"
NVIDIA_SERVICES = ["nvidia-persistenced", "nvidia-fabricmanager"]
SLOW_SERVICE = """
[Unit]
After=towpath-controller.service
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=sleep 1
[Install]
WantedBy=multi-user.target
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    with Network(), in_memory(tmp_path_factory.mktemp("machine")) as directory:
        machine = Machine(directory)
        try:
            machine.boot()
            install(machine)
            yield machine
        finally:
            machine.close()


def install(machine):
    every_machine, first_machine = opening("systemd").blocks("sh")
    machine.run(every_machine)
    machine.run(first_machine)
    machine.run("towpath install controller --min-drain-period 0")

    replica = Path(__file__).with_name("sandboxed_replica.py").read_text()
    machine.write_program("/opt/app/bin/serve", f"#!/usr/bin/python3\n{replica}")
    # The unit's commands that run as root must not pick this up from the replicas' PATH.
    machine.write_program("/opt/app/bin/systemctl", "#!/bin/sh\nexit 1\n")
    path = f"/opt/app/bin:/opt/tools/bin:{PATH}"
    with machine.path("/etc/towpath/agent.env").open("a") as settings:
        settings.write(f"PATH={path}\n")
    # The override names /models, which does not exist yet. `script` gives the editor a terminal.
    machine.write("/tmp/override", GUIDE.block("ini"))
    machine.run(
        "SYSTEMD_EDITOR='cp /tmp/override' script -qec 'systemctl edit towpath-agent' /dev/null"
    )
    machine.run("systemctl restart towpath-agent")


@pytest.fixture
def machine(installed):
    api(installed, "POST", "/v1/apply?prune=1", {"apps": {}})
    wait_for(lambda: not api(installed, "GET", "/v1/status")["apps"], "every app to go")
    return installed


def api(machine, method, path, json=None):
    token = machine.path("/var/lib/towpath-controller/admin.token").read_text().strip()
    headers = {"Authorization": f"Bearer {token}"}
    reply = web.request(method, f"{URL}:7400{path}", json=json, headers=headers)
    assert reply.status < 300, reply
    return reply.json


def deploy(machine, name, spec):
    api(machine, "PUT", f"/v1/apps/{name}", spec)
    wait_serving(machine, name)


def wait_serving(machine, app):
    def serving():
        status = api(machine, "GET", "/v1/status")
        assert status["nodes"]["n1"]["state"] == "ALIVE" and status["nodes"]["n1"]["settled"]
        return status["apps"][app]["settled"] and web.request("GET", f"{URL}/{app}").status == 200

    wait_for(serving, f"{app} to serve", explain=lambda: machine.run("journalctl -n 60"))


def pids(machine, program):
    """Of the user `towpath`'s processes with that word in their command line."""
    return machine.run(f"pgrep --euid towpath --full {shlex.quote(program)} || true").split()


def agent_pid(machine):
    return machine.run("systemctl show --value --property MainPID towpath-agent")


def microseconds(machine, unit, change):
    """From the boot to that change in the unit's state."""
    return int(machine.run(f"systemctl show --value -p {change}TimestampMonotonic {unit}"))


def install_nvidia_stand_ins(machine):
    """Services that are slow to start, and a program that can only succeed outside the sandbox."""
    for name in NVIDIA_SERVICES:
        machine.write(f"/etc/systemd/system/{name}.service", SLOW_SERVICE)
        machine.run(f"systemctl enable --no-reload {name}")
    machine.write_program("/usr/bin/nvidia-modprobe", '#!/bin/sh\necho "$@" >/etc/modprobe-ran\n')


def test_a_replica_has_what_model_servers_need_and_no_more(machine):
    deploy(machine, "app", SANDBOXED)
    told = web.request("GET", f"{URL}/app").json
    assert told["filtered"] == ["ptrace"]
    assert told["writable"] == ["/tmp", "/dev/shm", "/var/lib/towpath", "/var/cache/towpath"]
    assert {"video", "render"} <= set(told["groups"])
    assert not told["env"].keys() & {"TOWPATH_TOKEN", "NOTIFY_SOCKET", "WATCHDOG_USEC"}


def test_llama_server_is_found_on_the_path_and_streams_through_the_endpoint(machine):
    command = ["llama-server", *llama_command()[1:]]
    command[command.index(str(CHAT_MODEL))] = f"/opt/tools/models/{CHAT_MODEL.name}"
    api(machine, "PUT", "/v1/apps/chat", chat_app(command=command, models=["small"]))
    wait_for(lambda: api(machine, "GET", "/v1/status")["apps"]["chat"]["settled"], "the model")
    reply = web.request("POST", URL + CHAT, json=chat_body("small", stream=True, max_tokens=2))
    assert reply.text.endswith("data: [DONE]\n\n"), reply
    wait_for(lambda: api(machine, "GET", "/v1/usage")["usage"][0]["output_tokens"], "its usage")


def test_a_non_dumpable_replica_is_adopted_and_stopped(machine):
    deploy(machine, "app", SANDBOXED)
    before = pids(machine, "bin/serve")
    machine.run("systemctl restart towpath-agent; towpath reload n1; towpath scale app 1 --wait")
    assert (
        before == pids(machine, "bin/serve") == [str(web.request("GET", f"{URL}/app").json["pid"])]
    )
    machine.run("towpath delete app --wait")
    assert pids(machine, "bin/serve") == []


def test_each_command_of_the_table_does_what_it_says(machine):
    commands = dict(re.findall(r"(?m)^\| ([^|]+) \| `([^`]*ctl [^`]*)` \|$", GUIDE.text))

    def run(purpose):
        return machine.run(commands.pop(purpose).replace("NODE", "n1"))

    def assert_nothing_runs():
        wait_for(lambda: pids(machine, ".") == [], "the node's processes to end")

    deploy(machine, "hello", HELLO)
    assert "agent started" in run("Read the logs")
    wait_for(lambda: len(pids(machine, "haproxy")) == 2, "workers of earlier reloads to end")
    before = pids(machine, "server.py|haproxy")
    with Load(URL, "/hello") as load:
        run("Restart the agent, dropping no request")
        run("Upgrade, dropping no request")
        # A crash, and the signal that systemd's watchdog sends.
        for signal in ("KILL", "ABRT"):
            killed = agent_pid(machine)
            machine.run(f"kill -{signal} {killed}")
            wait_for(lambda: agent_pid(machine) not in ("0", killed))  # noqa: B023
            machine.run("systemctl start towpath-agent")
        wait_serving(machine, "hello")
    load.assert_clean()
    assert pids(machine, "server.py|haproxy") == before

    run("Stop the last node")
    assert_nothing_runs()
    run("Bring that back")
    wait_serving(machine, "hello")

    run("Kill a node's processes")
    assert_nothing_runs()
    machine.run("systemctl start towpath-agent; towpath delete hello --wait")

    run("Drain and stop a node")
    assert_nothing_runs()
    run("Bring it back")
    deploy(machine, "hello", HELLO)
    assert not commands


def test_a_poweroff_drains_first_and_a_boot_serves_again_after_nvidias_services(machine):
    machine.write("/etc/systemd/system/models.mount", MODELS_MOUNT)
    deploy(machine, "app", SANDBOXED)
    machine.run("install -d -o towpath /srv/models; systemctl daemon-reload")
    machine.run("systemctl start models.mount")
    try:
        machine.run(GUIDE.blocks("sh")[-1].replace("APP", "app"))
        assert "/models" in web.request("GET", f"{URL}/app").json["writable"]
        deploy(machine, "app", SANDBOXED | {"cwd": "/models"})
        machine.path("/srv/models/stopped").unlink()
        install_nvidia_stand_ins(machine)
        request = later(web.request, "POST", f"{URL}/app")
        wait_for(machine.path("/tmp/waiting").exists, "the request to run")
        machine.begin_poweroff()
        wait_for(lambda: web.request("GET", f"{URL}/-/healthz").status == 503, "a drain")
        machine.write("/tmp/go", "")
        assert request.result(PATIENCE_S).status == 200
        machine.wait_off()
        assert machine.path("/srv/models/stopped").exists()

        machine.boot()
        assert "Unmounted models.mount" in machine.run("journalctl --unit models.mount")
        wait_serving(machine, "app")
        began = microseconds(machine, "towpath-agent", "InactiveExit")
        assert all(microseconds(machine, unit, "ActiveEnter") <= began for unit in NVIDIA_SERVICES)
        assert machine.path("/etc/modprobe-ran").read_text().startswith("--unified-memory")
    finally:
        machine.path("/models").rmdir()

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.deploy.sandbox import INSTALLED_AT
from tests.deploy.units import UNITS, Machine, read_unit
from tests.harness import web
from tests.harness.load import Load
from tests.harness.processes import alive
from tests.harness.waiting import wait_for
from towpath.config.settings import AgentSettings, ControllerSettings
from towpath.config.sources import load_settings

CONTROLLER, AGENT = "towpath-controller.service", "towpath-agent.service"
API = "http://127.0.0.1:7400"
APPS = """
apps:
  hello:
    command: >-
      id -Gn > $XDG_CACHE_HOME/groups && env > $HOME/environment && mktemp &&
      /opt/towpath/bin/python server.py
    cwd: /srv/hello
    env: {GREETING: Hello}
"""


def analyze(*arguments):
    return subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("name", [CONTROLLER, AGENT])
def test_systemd_finds_no_fault_in_a_unit(name, tmp_path):
    # It checks that the program exists, so the copy names this installation.
    unit = tmp_path / name
    unit.write_text((UNITS / name).read_text().replace(INSTALLED_AT, sys.prefix))
    result = analyze("verify", "--recursive-errors=no", unit)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


@pytest.mark.parametrize(("name", "most_exposure"), [(CONTROLLER, 20), (AGENT, 30)])
def test_a_unit_stays_hardened(name, most_exposure):
    result = analyze("security", "--offline=true", f"--threshold={most_exposure}", UNITS / name)
    assert result.returncode == 0, result.stdout


def test_the_agents_unit_leaves_replicas_running_and_their_gpus_in_reach():
    unit = read_unit(AGENT)
    assert (unit["KillMode"], unit["OOMPolicy"]) == ("process", "continue")
    cleared_at_a_restart = {"PrivateTmp", "RuntimeDirectory", "RemoveIPC", "DynamicUser"}
    bar_devices = {"PrivateDevices", "ProtectClock", "DevicePolicy", "DeviceAllow"}
    assert not unit.keys() & (cleared_at_a_restart | bar_devices)


@pytest.mark.parametrize(
    ("file", "model"), [("controller.env", ControllerSettings), ("agent.env", AgentSettings)]
)
def test_every_suggested_variable_is_a_valid_setting(file, model):
    lines = [line.removeprefix("#") for line in (UNITS / file).read_text().splitlines()]
    variables = dict(line.split("=") for line in lines if line.startswith("TOWPATH_"))
    variables["TOWPATH_TOKEN"] = "filled in"
    assert len(load_settings(model, {}, variables, None).model_fields_set) == len(variables)


@pytest.fixture
def machine(network, tmp_path):
    machine = Machine(network.hub, tmp_path)
    yield machine
    machine.close()


def towpath(token, *arguments):
    env = os.environ | {"TOWPATH_CONTROLLER": API, "TOWPATH_TOKEN": token}
    command = [Path(sys.prefix, "bin/towpath"), *arguments]
    return subprocess.check_output(command, env=env, text=True, timeout=120).strip()


def running(token):
    """The pids of the proxy and the replica, once the agent reports both."""
    status = web.request(
        "GET", f"{API}/v1/status", headers={"Authorization": f"Bearer {token}"}
    ).json
    replicas = list(status["apps"]["hello"]["replicas"].values())
    assert len(replicas) == 1
    replica = replicas[0]
    proxy = status["nodes"]["n1"]["proxy"]
    assert (proxy["state"], replica["state"]) == ("HEALTHY", "RUNNING")
    assert proxy["pid"] and replica["pid"]
    return proxy["pid"], replica["pid"]


@pytest.mark.extended
def test_the_units_commands_serve_port_80_without_root_and_restart_without_a_gap(machine, tmp_path):
    controller = machine.install(CONTROLLER, TOWPATH_MIN_DRAIN_PERIOD="0s")
    controller.start()
    admin = machine.path("/var/lib/towpath-controller/admin.token").read_text().strip()
    token = towpath(admin, "token", "create", "--role", "agent")
    agent = machine.install(AGENT, TOWPATH_TOKEN=token, TOWPATH_NODE="n1", TOWPATH_HTTP_PORT="80")
    agent.start()
    for service in (controller, agent):
        service.wait_for_message("WATCHDOG=1", service.main.pid)

    (tmp_path / "apps.yaml").write_text(APPS)
    towpath(admin, "apply", tmp_path / "apps.yaml", "--wait")
    assert web.request("GET", "http://127.0.0.1/hello").text.startswith("Hello from hello-")
    pids = wait_for(lambda: running(admin))
    assert {psutil.Process(pid).uids().effective for pid in pids} == {agent.uid}
    assert all("Seccomp:\t2" in Path(f"/proc/{pid}/status").read_text() for pid in pids)
    assert agent.uid not in (0, controller.uid)
    assert {"video", "render"} < set(machine.path("/var/cache/towpath/groups").read_text().split())
    inherited = machine.path("/var/lib/towpath/environment").read_text()
    assert not any(text in inherited for text in (token, "NOTIFY_SOCKET", "WATCHDOG"))

    with Load("http://127.0.0.1", "/hello") as load:
        for service in (agent, controller):
            pid = service.main.pid
            assert service.terminate() == 0
            service.wait_for_message("STOPPING=1", pid)
            load.more()
            service.start()
        assert wait_for(lambda: running(admin)) == pids
        towpath(admin, "restart", "hello", "--wait")
    load.assert_clean()

    pids = wait_for(lambda: running(admin))
    towpath(admin, "shutdown")
    assert agent.terminate() == 0
    wait_for(lambda: not any(map(alive, pids)), "the proxy and the replica to end")

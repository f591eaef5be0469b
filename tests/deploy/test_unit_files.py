"""What can be checked in the systemd units without running them."""

import re
import subprocess
import sys

import pytest

from tests.deploy.files import ROOT
from towpath.config.app import AppInput
from towpath.config.settings import AgentSettings, ControllerSettings
from towpath.config.sources import load_settings

UNITS = ROOT / "towpath/cli/machines/units"
CONTROLLER, AGENT = "towpath-controller.service", "towpath-agent.service"


def analyze(*arguments):
    return subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("name", [CONTROLLER, AGENT])
def test_systemd_finds_no_fault_in_a_unit(name, tmp_path):
    # It checks that the program exists, so the copy names this installation.
    unit = tmp_path / name
    unit.write_text((UNITS / name).read_text().replace("/opt/towpath", sys.prefix))
    result = analyze("verify", "--recursive-errors=no", unit)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


@pytest.mark.parametrize(("name", "most_exposure"), [(CONTROLLER, 20), (AGENT, 30)])
def test_a_unit_stays_hardened(name, most_exposure):
    result = analyze("security", "--offline=true", f"--threshold={most_exposure}", UNITS / name)
    assert result.returncode == 0, result.stdout


def test_the_agents_unit_leaves_replicas_running_and_their_gpus_in_reach():
    lines = (UNITS / AGENT).read_text().splitlines()
    assert {"KillMode=process", "OOMPolicy=continue"} < set(lines)
    cleared_at_a_restart = {"PrivateTmp", "RuntimeDirectory", "RemoveIPC", "DynamicUser"}
    bar_devices = {"PrivateDevices", "ProtectClock", "DevicePolicy", "DeviceAllow"}
    assert not {line.split("=")[0] for line in lines} & (cleared_at_a_restart | bar_devices)


def test_a_poweroff_waits_for_the_slowest_stop_that_the_defaults_allow():
    allowed_s = int(re.search(r"(?m)^TimeoutStopSec=(\d+)$", (UNITS / AGENT).read_text())[1])
    assert allowed_s > AgentSettings().node_stop_timeout + AppInput(command="x").stop_timeout


@pytest.mark.parametrize(
    ("file", "model"), [("controller.env", ControllerSettings), ("agent.env", AgentSettings)]
)
def test_every_suggested_variable_is_a_valid_setting(file, model):
    lines = [line.removeprefix("#") for line in (UNITS / file).read_text().splitlines()]
    variables = dict(line.split("=") for line in lines if line.startswith("TOWPATH_"))
    variables["TOWPATH_TOKEN"] = "filled in"
    assert len(load_settings(model, {}, variables, None).model_fields_set) == len(variables)

"""`install`: a controller or an agent on this machine, under systemd."""

import asyncio
import os
from pathlib import Path
from typing import Any

import click
from pydantic import BaseModel

from towpath.cli.commands.access import read_token
from towpath.cli.machines import systemd
from towpath.cli.options import setting_options, settings_from
from towpath.cli.output import say
from towpath.client.access import DEFAULT_URL
from towpath.client.api import Api
from towpath.config.settings import AgentSettings, ControllerSettings
from towpath.config.sources import variable_of
from towpath.config.text import to_text
from towpath.wire.status import TokenInfo


@click.group()
def install() -> None:
    """Set this machine up under systemd, or upgrade it.

    The settings that you give are saved in /etc/towpath, and the others stay as they are.
    """


@setting_options(ControllerSettings, without=["state_dir"])
@install.command()
def controller(**options: Any) -> None:
    """Install and start the controller."""
    program = systemd.check_machine()
    systemd.install_daemon("controller", program, _variables(ControllerSettings, options))
    say(f"The controller runs. `sudo towpath token --state-dir {systemd.CONTROLLER_STATE}` prints")
    say("its admin token, and `towpath login URL` saves that for your commands.")


@setting_options(AgentSettings, without=["state_dir"])
@install.command()
def agent(**options: Any) -> None:
    """Install HAProxy and the agent, and join a cluster.

    Give --controller, unless that runs here. The command asks for an agent token if it needs one.
    """
    program, variables = systemd.check_machine(), _variables(AgentSettings, options)
    settings = systemd.saved_settings("agent") | variables
    if not settings.get("TOWPATH_TOKEN"):
        is_here = systemd.CONTROLLER_STATE.exists()
        token = asyncio.run(_local_token()) if is_here else read_token("Agent token")
        variables["TOWPATH_TOKEN"] = token
    if settings.get("TOWPATH_PROXY") != "builtin":
        systemd.install_haproxy()
    systemd.install_daemon("agent", program, variables)
    say("The agent runs; `towpath status` shows its node.")


def _variables(model: type[BaseModel], options: dict[str, Any]) -> dict[str, str]:
    """The settings that were given, checked and in the form that a daemon's environment has."""
    settings = settings_from(model, options).model_dump(mode="json", exclude_unset=True)
    settings.pop("state_dir", None)
    variables = {variable_of(name): _text(value) for name, value in settings.items()}
    if broken := [name for name, text in variables.items() if not text.isprintable()]:
        raise click.UsageError(f"{broken[0]} has a line break or a control character; remove it.")
    return variables


def _text(value: object) -> str:
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    return ",".join(map(str, value)) or "none" if isinstance(value, list) else str(value)


async def _local_token() -> str:
    """Replicas can read the agent's environment, so it must not have the admin's token."""
    saved = systemd.saved_settings("controller").get("TOWPATH_TOKEN")
    admin = saved or to_text(Path(systemd.CONTROLLER_STATE, "admin.token").read_bytes())
    async with Api(DEFAULT_URL, admin, os.environ.get("TOWPATH_CA_FILE")) as api:
        return (await api.change(TokenInfo, "POST", "/v1/tokens", {"role": "agent"})).token or ""

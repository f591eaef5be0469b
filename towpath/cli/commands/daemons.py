"""`controller` and `agent`."""

import signal
from pathlib import Path
from typing import Any, TypeVar

import click

from towpath.cli.loading import loading
from towpath.cli.options import setting_options, settings_from
from towpath.cli.service import catch, run_daemon
from towpath.config.settings import AgentSettings, ControllerSettings, DaemonSettings
from towpath.system.files import state_home
from towpath.system.tasks import first_of

S = TypeVar("S", bound=DaemonSettings)


def default_state_dir(name: str) -> Path:
    return (state_home() / name).absolute()


def with_state_dir(settings: S, name: str) -> S:
    return settings.model_copy(update={"state_dir": settings.state_dir or default_state_dir(name)})


@setting_options(ControllerSettings)
@click.command()
def controller(**options: Any) -> None:
    """Run a controller, which keeps the apps and places them."""
    settings = with_state_dir(settings_from(ControllerSettings, options), "controller")
    with loading():
        from towpath.controller.daemon import run_controller

    run_daemon(settings, run_controller(settings), lambda running: running.wait())


@setting_options(AgentSettings)
@click.command()
def agent(**options: Any) -> None:
    """Run this node's agent, which runs its proxy and replicas.

    They keep running when the agent stops, and the next agent adopts them. To stop them, use
    `towpath drain NODE --wait`. On SIGUSR1 the agent drains the node, stops them and exits.
    """
    settings = settings_from(AgentSettings, options)
    settings = with_state_dir(settings, f"agent-{settings.node}")
    with loading():
        from towpath.agent.daemon import Agent, run_agent

    async def stop_on_signal(agent: Agent) -> None:
        await catch([signal.SIGUSR1]).get()
        await agent.drain_and_stop_node()

    run_daemon(
        settings, run_agent(settings), lambda agent: first_of(agent.wait(), stop_on_signal(agent))
    )

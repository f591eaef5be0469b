"""`up`: a controller and an agent in one process, which stops its replicas when it exits."""

import hashlib
import os
import signal
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import click

from towpath.cli.commands.apps import show_changes
from towpath.cli.commands.daemons import with_state_dir
from towpath.cli.commands.files import FILE
from towpath.cli.loading import loading
from towpath.cli.options import setting_options, settings_from
from towpath.cli.output import note, say
from towpath.cli.progress import node_verdict
from towpath.cli.service import Signals, run_service
from towpath.cli.shipping.shipment import Shipment
from towpath.cli.shipping.upload import send
from towpath.cli.waiting import statuses, wait_for_apps
from towpath.client.api import Api
from towpath.client.errors import TowpathError
from towpath.client.local import pointer_path, remove_pointer, write_pointer
from towpath.config.up import UpSettings
from towpath.system import systemd
from towpath.system.tasks import first_of, wait_at_most
from towpath.wire.api import Apps, Done
from towpath.wire.status import Change
from towpath.wire.targets import EVENTS

GRACE_S = 10.0
"""How long requests in flight get after Ctrl-C."""
LINGER_S = 2.0
"""How long the API stays up after a shutdown, so that `towpath shutdown` sees it finish."""


@setting_options(UpSettings, without=["controller"])
@click.command()
@click.argument("file", type=FILE, required=False)
@click.option("--prune", is_flag=True, help="Delete the apps of earlier runs that FILE lacks.")
def up(file: Path | None, prune: bool, **options: Any) -> None:
    """Run the apps in FILE on this machine, until Ctrl-C.

    This is a controller and an agent in one process, and takes the flags of both. Other commands
    of the same user find it by themselves. Replicas run in the directory of FILE.
    """
    if prune and not file:
        raise click.UsageError("--prune needs a FILE that names the apps to keep.")
    settings = with_state_dir(settings_from(UpSettings, options), _state_name(file))
    apps = Shipment.read(file) if file else None
    if file and file.is_file():
        settings = _move_to(file.absolute().parent, settings)
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
        numbers.append(signal.SIGHUP)
    run_service(settings, lambda signals: _run(settings, apps, prune, signals), numbers)


def _state_name(file: Path | None) -> str:
    """Each app file has a state directory of its own, so that projects do not mix."""
    if file is None or not file.is_file():
        return "up"
    return f"up-{hashlib.sha256(bytes(file.resolve())).hexdigest()[:12]}"


def _move_to(directory: Path, settings: UpSettings) -> UpSettings:
    """Change to the app file's directory, against which the agent then resolves each `cwd`.

    Rewriting the specs instead would make a later `apply` of the same file look like a change.
    """
    binary = settings.haproxy_binary
    binary = str(Path(binary).absolute()) if "/" in binary else binary
    os.chdir(directory)
    os.environ["PWD"] = str(directory)
    return settings.model_copy(update={"haproxy_binary": binary})


async def _run(settings: UpSettings, apps: Shipment | None, prune: bool, signals: Signals) -> None:
    with loading():
        from towpath.agent.daemon import run_agent
        from towpath.controller.daemon import run_controller

    # Signals are handled only once everything has started, so there is one shutdown path.
    async with AsyncExitStack() as stack:
        controller = await stack.enter_async_context(run_controller(settings.for_controller()))
        url, token = controller.url, controller.token
        api = await stack.enter_async_context(Api(url, token, settings.ca_file))
        # The file is applied before the agent starts, or it would run the last run's specs.
        await api.client_key()  # A read is retried until there is a leader; a write is not.
        await api.change(Done, "POST", "/v1/resume")
        changes = (await send(api, apps, prune=prune)).apps if apps else {}
        agent = await stack.enter_async_context(run_agent(settings.for_agent(url, token)))
        stack.callback(remove_pointer)
        stack.push_async_callback(agent.stop_node)
        stack.callback(systemd.notify, "STOPPING=1")
        _point_here(url, token, settings.ca_file)
        systemd.notify("READY=1")
        await _introduce(api, changes, agent.http_url, settings.gateway_route)
        await first_of(
            _serve(api, settings.node, changes, signals), controller.wait(), agent.wait()
        )


def _point_here(url: str, token: str, ca_file: Path | None) -> None:
    try:
        write_pointer(url, token, ca_file)
    except OSError as error:
        note(
            f"Warning: cannot write {pointer_path()} ({error.strerror}), so other commands "
            "need TOWPATH_CONTROLLER and TOWPATH_TOKEN."
        )


async def _introduce(
    api: Api, changes: Mapping[str, Change], proxy_url: str, gateway_route: str
) -> None:
    show_changes({name: c for name, c in changes.items() if c.action != "unchanged" or c.warnings})
    apps = (await api.get(Apps, "/v1/apps")).apps
    if changes and (others := sorted(apps.keys() - changes.keys())):
        say(f"Kept from an earlier run, unless you add --prune: {', '.join(others)}")
    say(f"Dashboard: {api.url}/ (`towpath token` prints the token for it)")
    if not apps:
        say(f"Proxy: {proxy_url} (add apps with `towpath apply FILE`)")
    for name, spec in sorted(apps.items()):
        if spec.models:
            say(f"{name}: {proxy_url}{gateway_route} (model: {spec.models[0]})")
        if spec.claims(name):
            host = f" (Host: {spec.hosts[0]})" if spec.hosts else ""
            say(f"{name}: {proxy_url}{spec.route_prefix(name)}{host}")
        if "grpc" in spec.protocols and not spec.internal:
            say(f"{name}: gRPC on the proxy's gRPC port, with metadata application={name}")


async def _serve(api: Api, node: str, changes: Mapping[str, Change], signals: Signals) -> None:
    signalled = await first_of(signals.get(), _until_shut_down(api, node, changes))
    if not signalled:
        await wait_at_most(LINGER_S, signals.get())
        return
    with suppress(OSError):  # After SIGHUP there is no terminal to write to.
        note("Stopping; Ctrl-C again cuts the requests in flight.")
    # An orderly shutdown comes first. It also clears the replicas from the stored state.
    with suppress(TowpathError):
        await wait_at_most(GRACE_S, first_of(signals.get(), _shut_down(api)))


async def _shut_down(api: Api) -> None:
    await api.change(Done, "POST", "/v1/shutdown")
    await _shutdown_ends(api)


async def _shutdown_ends(api: Api) -> bool:
    """Wait until a shutdown is complete. Return False if there is none, or it is called off."""
    async for status in statuses(api):
        if status.state == "RUNNING":
            break
        if status.settled:
            return True
    return False


async def _until_shut_down(api: Api, node: str, changes: Mapping[str, Change]) -> None:
    await _node_joins(api, node)
    await _report_start(api, changes)
    # Events, unlike the status, cost nothing to follow while nothing happens.
    async for _ in api.subscribe(EVENTS):
        if await _shutdown_ends(api):
            note("The cluster was shut down.")
            return


async def _node_joins(api: Api, name: str) -> None:
    """Wait for the node. Until it joins, the apps' status would ask the user to start an agent."""
    async for status in statuses(api, node=name):
        verdict = node_verdict(status, name, "ALIVE")
        joined = name in status.nodes and verdict.kind in ("done", "failed")
        if joined or status.state != "RUNNING":
            return


async def _report_start(api: Api, changes: Mapping[str, Change]) -> None:
    """An app that fails does not end `up`: the others serve, and a fix can be applied."""
    try:
        await wait_for_apps(api, changes, None)
    except click.ClickException as failure:
        if (await api.status()).state == "RUNNING":
            note(f"Error: {failure}")
            note("Still running; `towpath apply FILE` applies a fix, and Ctrl-C stops everything.")
    else:
        say("Ready. Ctrl-C stops everything.")

"""`setup`: from machines that SSH reaches to a cluster."""

import asyncio
import time
from contextlib import suppress

import click

from towpath.cli.commands.access import log_in
from towpath.cli.commands.doctor import show_findings
from towpath.cli.machines.remote import Remote
from towpath.cli.machines.wheel import Wheel, own_wheel
from towpath.cli.output import note, say
from towpath.client.api import Api, path_of
from towpath.client.errors import TowpathError
from towpath.client.login import read_login
from towpath.config.units import join_address
from towpath.system.tls import is_loopback
from towpath.wire.api import Done, Findings
from towpath.wire.status import TokenInfo

API_PORT = 7400
JOIN_TIMEOUT_S = 90


@click.command()
@click.argument("machines", metavar="USER@HOST...", nargs=-1, required=True)
@click.option("--new", is_flag=True, help="Make another cluster than the one you are logged in to.")
@click.option(
    "--controller-address",
    metavar="HOST",
    help="How the machines reach the controller; by default the address that SSH arrives at.",
)
def setup(machines: tuple[str, ...], new: bool, controller_address: str | None) -> None:
    """Make a cluster of these machines over SSH, add them to it, or upgrade them.

    The first becomes the controller, unless one of them is one already or you are logged in to a
    cluster. Each needs Debian 12, Ubuntu 24.04 or later, and root or sudo without a password.
    """
    remotes, wheel = [Remote(each) for each in dict.fromkeys(machines)], own_wheel()
    _check_names(remotes)
    controllers = [remote for remote in remotes if remote.has_controller]
    nodes_url = controller_address and f"http://{join_address(controller_address, API_PORT)}"
    if not (controllers or new) and (login := read_login()):
        note(f"These machines go to your cluster at {login.urls[0]}; --new would make another.")
        api = Api(login.urls)
        url = nodes_url or login.nodes_url or login.urls[0]
        asyncio.run(_join(api, remotes, wheel, url, None, repoint=bool(controller_address)))
        return
    first = (controllers or remotes)[0]
    if is_loopback(first.address) and not nodes_url:
        raise click.ClickException(
            f"SSH arrives at {first.destination} on loopback, where other machines cannot reach "
            "it; give --controller-address."
        )
    for remote in controllers or [first]:
        remote.install_package(wheel)
        if not remote.is_current("controller", wheel):
            with remote.step("start the controller"):
                remote.install_daemon("controller", wheel)
    with first.step("read the admin token"):
        api = Api(f"http://{join_address(first.host_name(), API_PORT)}", first.admin_token())
    nodes_url = nodes_url or f"http://{join_address(first.address, API_PORT)}"
    asyncio.run(_join(api, remotes, wheel, nodes_url, first, repoint=bool(controller_address)))


def _check_names(remotes: list[Remote]) -> None:
    named: dict[str, Remote] = {}
    for remote in remotes:
        if (other := named.setdefault(remote.node, remote)) is not remote:
            raise click.ClickException(
                f"{other.destination} and {remote.destination} are both called {remote.node}; "
                "give each its own name with `hostnamectl set-hostname NAME`."
            )


async def _join(
    api: Api,
    remotes: list[Remote],
    wheel: Wheel,
    nodes_url: str,
    controller: Remote | None,
    *,
    repoint: bool,
) -> None:
    """An agent keeps the controller's address that it has, unless `repoint` is set."""
    async with api:
        if controller:
            with controller.step(f"log in, which needs its port {API_PORT} open to this computer"):
                await log_in(api, nodes_url)
        for remote in remotes:  # One at a time, so that a bad upgrade stops at the first.
            is_ready = await _is_ready(api, remote.node)
            if is_ready and not remote.has_agent:
                raise click.ClickException(
                    f"The cluster already has a node called {remote.node}; give "
                    f"{remote.destination} its own name with `hostnamectl set-hostname NAME`."
                )
            if not (is_ready and remote.is_current("agent", wheel)):
                flags = ["--controller", nodes_url] if repoint or not remote.has_agent else []
                await _set_up_agent(api, remote, wheel, flags)
        show_findings((await api.get(Findings, "/v1/doctor")).findings)
    say("The cluster is ready, and you are logged in. Next: `towpath apply FILE`.")


async def _set_up_agent(api: Api, remote: Remote, wheel: Wheel, flags: list[str]) -> None:
    remote.install_package(wheel)
    with remote.step("start HAProxy and the agent"):
        made = await api.change(TokenInfo, "POST", "/v1/tokens", {"role": "agent"})
        try:
            remote.install_daemon("agent", wheel, *flags, token=made.token or "")
            deadline = time.monotonic() + JOIN_TIMEOUT_S
            while not await _has_joined(api, remote.node):
                if time.monotonic() > deadline:
                    raise click.ClickException(f"Its node is not ready:\n{remote.agent_log()}")
                await asyncio.sleep(0.5)
        finally:  # The node has its own token now.
            with suppress(TowpathError):
                await api.change(Done, "DELETE", path_of("token", made.id))


async def _is_ready(api: Api, name: str) -> bool:
    node = (await api.status(node=name)).nodes.get(name)
    return node is not None and node.settled and node.state not in ("SILENT", "LOST")


async def _has_joined(api: Api, name: str) -> bool:
    """Status alone may still be that of the agent before the restart."""
    if not await _is_ready(api, name):
        return False
    findings = (await api.get(Findings, "/v1/doctor")).findings
    return any(f.node == name and f.check == "credentials" and f.ok for f in findings)

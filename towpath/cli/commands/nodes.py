"""The commands that change nodes, one or all."""

from contextlib import suppress

import click

from towpath.cli.completion import node_argument
from towpath.cli.connection import connected
from towpath.cli.output import say
from towpath.cli.waiting import timeout_option, wait_for_node, wait_for_shutdown, wait_options
from towpath.client.api import Api, path_of
from towpath.client.errors import TowpathError
from towpath.client.local import read_pointer
from towpath.system.tasks import wait_at_most
from towpath.wire.api import Done

UP_EXIT_S = 30.0


@click.command()
@node_argument
@click.option("--force", is_flag=True, help="Stop replicas even if they have nowhere to go.")
@wait_options
@connected
async def drain(api: Api, node: str, force: bool, wait: bool, timeout_s: float | None) -> None:
    """Move the replicas of NODE elsewhere, then stop its proxy."""
    await api.change(Done, "POST", f"{path_of('node', node)}/drain", force=force)
    say(f"{node}: draining")
    if wait or timeout_s is not None:
        await wait_for_node(api, node, "DRAINED", timeout_s)
        say(f"{node} is drained, and can be switched off.")


@click.command()
@node_argument
@wait_options
@connected
async def undrain(api: Api, node: str, wait: bool, timeout_s: float | None) -> None:
    """Put NODE back in service."""
    await api.change(Done, "POST", f"{path_of('node', node)}/undrain")
    if (await api.status()).state != "RUNNING":
        raise click.ClickException(
            f"{node} is not drained, but the cluster is shut down; run `towpath resume`."
        )
    say(f"{node}: returning to service")
    if wait or timeout_s is not None:
        await wait_for_node(api, node, "ALIVE", timeout_s)


@click.command()
@node_argument
@connected
async def reload(api: Api, node: str) -> None:
    """Reload the proxy of NODE. No request is lost."""
    await api.change(Done, "POST", f"{path_of('node', node)}/reload")
    say(f"{node}: reloading its proxy")


@click.command()
@node_argument
@connected
async def forget(api: Api, node: str) -> None:
    """Remove NODE, whose agent has stopped, from the cluster."""
    await api.change(Done, "DELETE", path_of("node", node))
    say(f"{node}: forgotten")


@click.command()
@timeout_option
@connected
async def shutdown(api: Api, timeout_s: float | None) -> None:
    """Stop every proxy and replica in order, and wait for that.

    Apps are kept. Controllers and agents keep running, but `towpath up` exits.
    """
    await api.change(Done, "POST", "/v1/shutdown")
    await wait_for_shutdown(api, timeout_s)
    say("Every proxy and replica has stopped; the apps are kept.")
    # A local `up` keeps its ports until it exits, and a script may start the next one at once.
    with suppress(TowpathError):
        if (local := read_pointer()) and local.url == api.url:
            await wait_at_most(UP_EXIT_S, local.owner.exited())


@click.command()
@connected
async def resume(api: Api) -> None:
    """Start the proxies and replicas again after a shutdown."""
    await api.change(Done, "POST", "/v1/resume")
    say("The cluster is resuming.")

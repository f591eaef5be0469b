"""`login`, `logout`, `ca` and `dashboard`."""

import asyncio
import os
import sys
import webbrowser

import click

from towpath.cli.connection import connected
from towpath.cli.output import note, say
from towpath.client.api import Api
from towpath.client.login import Login, login_path, save_login
from towpath.wire.security import Ca


def read_token(prompt: str) -> str:
    if sys.stdin.isatty():
        return str(click.prompt(prompt, hide_input=True, err=True)).strip()
    if token := sys.stdin.readline().strip():
        return token
    raise click.ClickException(
        "There is no token; set TOWPATH_TOKEN, or give it on standard input."
    )


async def log_in(api: Api, nodes_url: str | None = None) -> None:
    found, access = await api.get(Ca, "/v1/ca"), api.access
    ca_file = access.ca_file and access.ca_file.absolute()
    save_login(
        Login(
            version=1,
            urls=access.urls,
            token=access.token,
            ca=found.ca,
            ca_file=ca_file,
            nodes_url=nodes_url,
        )
    )
    if os.environ.get("TOWPATH_CONTROLLER") or os.environ.get("TOWPATH_TOKEN"):
        note("Unset TOWPATH_CONTROLLER and TOWPATH_TOKEN, which win over a login.")


@click.command()
@click.argument("url", metavar="URL[,URL]")
@click.option("--ca-file", metavar="PATH", help="The CA of its --api-cert. [TOWPATH_CA_FILE]")
def login(url: str, ca_file: str | None) -> None:
    """Save a cluster and a token for your later commands.

    The token comes from TOWPATH_TOKEN, or else from a prompt or standard input.
    """
    token = os.environ.get("TOWPATH_TOKEN", "").strip() or read_token("Token")

    async def check_and_save() -> None:
        async with Api(url, token, ca_file) as api:
            await log_in(api)
            say(f"Logged in to {api.url}.")

    asyncio.run(check_and_save())


@click.command()
def logout() -> None:
    """Forget the saved cluster and token."""
    login_path().unlink(missing_ok=True)
    say("Logged out.")


@click.command()
@connected
async def ca(api: Api) -> None:
    """Print the certificate of the cluster's CA, for curl or Prometheus."""
    click.echo((await api.get(Ca, "/v1/ca")).ca, nl=False)


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default a free one.")
@connected
async def dashboard(api: Api, port: int) -> None:
    """Open the dashboard, signed in, until Ctrl-C."""
    from towpath.cli.dashboard_relay import relaying

    await api.client_key()  # A wrong URL or token is best explained here.
    async with relaying(api, port) as relay:
        say(relay.link)
        note("The dashboard is at this link until you press Ctrl-C.")
        await asyncio.to_thread(webbrowser.open, relay.single_use_link)
        await asyncio.Event().wait()

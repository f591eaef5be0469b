"""What every command that talks to a controller shares."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

import click

from towpath.client.api import Api

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

_ACCESS_OPTIONS = [
    click.option("--ca-file", metavar="PATH", help="The controller's CA. [TOWPATH_CA_FILE]"),
    click.option("--token", metavar="TOKEN", help="Prefer the variable. [TOWPATH_TOKEN]"),
    click.option(
        "--controller",
        metavar="URL[,URL]",
        help="By default a local `towpath up`. [TOWPATH_CONTROLLER]",
    ),
]


def access_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in _ACCESS_OPTIONS:
        command = option(command)
    return command


def connected(command: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Run an async command, with an open `Api` as its first argument."""

    async def call(controller: str | None, token: str | None, ca_file: str, **rest: Any) -> None:
        async with Api(controller, token, ca_file) as api:
            await command(api, **rest)

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        asyncio.run(call(**arguments))

    return access_options(run)

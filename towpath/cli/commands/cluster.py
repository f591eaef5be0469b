"""The commands for the cluster's own state: `logging`, `backup` and `restore`."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path
from typing import get_args

import click

from towpath.cli.commands.files import FILE
from towpath.cli.connection import connected
from towpath.cli.output import counted, note, say
from towpath.client.api import Api
from towpath.config.settings import LogFormat, LogLevel
from towpath.system.files import writing_private
from towpath.wire.api import Restored
from towpath.wire.assignment import Logging


@click.command()
@click.option("--level", type=click.Choice(get_args(LogLevel)), help="Least level that is logged.")
@click.option(
    "--format", "log_format", type=click.Choice(get_args(LogFormat)), help="Format of each line."
)
@click.option("--reset", is_flag=True, help="Return to each daemon's own settings.")
@connected
async def logging(
    api: Api, level: LogLevel | None, log_format: LogFormat | None, reset: bool
) -> None:
    """Show or change how every daemon logs, while they run."""
    current = Logging() if reset else await api.get(Logging, "/v1/logging")
    if reset or level or log_format:
        current = Logging(level=level or current.level, format=log_format or current.format)
        await api.change(Logging, "PUT", "/v1/logging", current)
    for name, value in current:
        say(f"{name}: {value or 'as each daemon was started'}")


@click.command()
@click.argument("file", type=FILE)
@connected
async def backup(api: Api, file: Path) -> None:
    """Save the cluster's state in FILE, which only you can read."""
    try:
        async with api.stream("GET", "/v1/backup") as response:
            # A pipe or a device must be written to, not replaced.
            is_stream = str(file) == "-" or (file.exists() and not file.is_file())
            with (
                click.open_file(file, "wb") if is_stream else writing_private(file.resolve()) as out
            ):
                async for data in response.content.iter_any():
                    out.write(data)
    except OSError as error:
        raise click.ClickException(
            f"Cannot write {file} ({error.strerror}); fix that or choose another path."
        ) from error
    if str(file) != "-":
        note(f"Saved the cluster in {file}; it contains secrets, so keep it private.")


@click.command()
@click.argument("file", type=FILE)
@click.option("--force", is_flag=True, help="Replace the state of a cluster that is in use.")
@connected
async def restore(api: Api, file: Path, force: bool) -> None:
    """Replace the cluster's state with a backup."""
    try:
        opened = click.open_file(file, "rb")
    except OSError as error:
        raise click.ClickException(
            f"Cannot read {file} ({error.strerror}); check the path."
        ) from None

    async def pieces() -> AsyncIterator[bytes]:
        while piece := await asyncio.to_thread(opened.read, 2**20):
            yield piece

    with opened:
        async with api.stream("POST", f"/v1/restore?force={force}", data=pieces()) as response:
            restored = api.parse(Restored, await response.read())
    say(f"Restored cluster {restored.cluster}, with {counted(restored.apps, 'app')}.")

"""`deployments`, `undo` and `secret`."""

import sys
from collections.abc import Container
from pathlib import Path
from urllib.parse import quote

import click

from towpath.cli.commands.apps import conclude
from towpath.cli.commands.files import FILE
from towpath.cli.connection import connected, json_option
from towpath.cli.output import Row, local_time, note, say, say_json, say_table
from towpath.cli.waiting import wait_options
from towpath.client.api import Api
from towpath.config import env_file
from towpath.config.reading.document import read_limited
from towpath.config.text import to_text
from towpath.wire.api import Done
from towpath.wire.deployments import Deployment, Deployments, Secrets, SecretsSet
from towpath.wire.status import Changes

_NAMED_APPS = 5


@click.command()
@json_option
@connected
async def deployments(api: Api, as_json: bool) -> None:
    """List the applies that changed something, newest last."""
    found = (await api.get(Deployments, "/v1/deployments")).deployments
    if as_json:
        say_json([each.model_dump(mode="json") for each in found])
    else:
        say_table(list(map(_row, found)), "Nothing has been deployed yet.")


def _row(deployment: Deployment) -> Row:
    apps = [f"{name}:{number or 'deleted'}" for name, number in deployment.apps.items()]
    commit, dash, dirty = (deployment.commit or "").partition("-")
    return {
        "ID": deployment.id,
        "WHEN": local_time(deployment.at),
        "BY": deployment.by,
        "PROJECT": deployment.project,
        "OUTCOME": deployment.outcome,
        "COMMIT": commit[:8] + dash + dirty,
        "REVISIONS": " ".join(apps[:_NAMED_APPS]) + (" ..." if apps[_NAMED_APPS:] else ""),
        "MESSAGE": deployment.message,
    }


@click.command()
@click.argument("number", metavar="[ID]", type=int, required=False)
@click.option("--project", help="Take this project's last deployment.")
@wait_options
@connected
async def undo(
    api: Api, number: int | None, project: str | None, wait: bool, timeout_s: float | None
) -> None:
    """Return every app that a deployment changed; by default the last one."""
    changes = await api.change(Changes, "POST", "/v1/undo", {"id": number, "project": project})
    await conclude(api, changes.apps, wait, timeout_s)


@click.group()
def secret() -> None:
    """Manage the values of the variables that apps name in `secrets`."""


@secret.command("set")
@click.argument("name")
@wait_options
@connected
async def set_secret(api: Api, name: str, wait: bool, timeout_s: float | None) -> None:
    """Set NAME from standard input or a prompt, and roll out the apps that use it."""
    if sys.stdin.isatty():
        value = click.prompt(f"Value of {name}", hide_input=True, err=True)
    else:
        value = _text(Path("-"))
        value = value.removesuffix("\r\n" if value.endswith("\r\n") else "\n")
    if not value:
        raise click.ClickException(
            f"The value is empty; give it on standard input, or import {name}=."
        )
    await _set(api, {name: value}, wait, timeout_s)


@secret.command("import")
@click.argument("file", type=FILE)
@wait_options
@connected
async def import_secrets(api: Api, file: Path, wait: bool, timeout_s: float | None) -> None:
    """Set a secret for each NAME=VALUE line of FILE."""
    try:
        values = env_file.parse_env_file(_text(file))
    except ValueError as error:
        raise click.ClickException(f"{file}, {error}.") from None
    await _set(api, values, wait, timeout_s)


def _text(file: Path) -> str:
    try:
        return to_text(read_limited(file, env_file.MAX_BYTES))
    except UnicodeDecodeError:
        raise click.ClickException(
            "A secret must be UTF-8 text; encode other data as base64."
        ) from None


async def _confirm_replacing(api: Api, names: Container[str]) -> None:
    """All projects share the secrets' names, so a usual one may be a colleague's."""
    found = (await api.get(Secrets, "/v1/secrets")).secrets
    if in_use := [each for each in found if each.name in names and each.apps]:
        for each in in_use:
            note(f"{each.name} is in use by {', '.join(each.apps)}.")
        click.confirm("Replace the value for those apps too?", abort=True, err=True)


async def _set(api: Api, values: dict[str, str], wait: bool, timeout_s: float | None) -> None:
    if not sys.stdin.closed and sys.stdin.isatty():  # Reading the values from it closes it.
        await _confirm_replacing(api, values)
    result = await api.change(SecretsSet, "POST", "/v1/secrets", {"secrets": values})
    for name in values:
        say(f"{name}: {'set' if name in result.changed else 'unchanged'}")
    await conclude(api, result.apps, wait, timeout_s)


@secret.command("list")
@json_option
@connected
async def list_secrets(api: Api, as_json: bool) -> None:
    """List the secrets and the apps that use them, without their values."""
    found = (await api.get(Secrets, "/v1/secrets")).secrets
    if as_json:
        return say_json([each.model_dump(mode="json") for each in found])
    rows: list[Row] = [
        {"NAME": s.name, "SET": local_time(s.set_at), "BY": s.by, "APPS": ",".join(s.apps)}
        for s in found
    ]
    return say_table(rows, "No secrets yet; add one with `towpath secret set NAME`.")


@secret.command("delete")
@click.argument("name")
@connected
async def delete_secret(api: Api, name: str) -> None:
    """Delete a secret that no app uses."""
    if not name[:1].isidentifier():
        raise click.UsageError(f"{name!r} is not the name of a variable.")
    await api.change(Done, "DELETE", f"/v1/secrets/{quote(name, safe='')}")
    say(f"{name}: deleted")

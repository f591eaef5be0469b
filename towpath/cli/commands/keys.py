"""`key` and its subcommands, `usage` and `models`."""

from collections import Counter

import click

from towpath.cli.completion import key_names
from towpath.cli.connection import connected, json_option
from towpath.cli.output import local_time, note, say, say_json, say_table
from towpath.client.api import Api, path_of
from towpath.wire.keys import CreatedKey, KeyInfo, Keys, Models, RevokedKey, Usage


@click.group()
def key() -> None:
    """Manage the keys that open the endpoint for models."""


@key.command()
@click.argument("name")
@click.option(
    "--models", metavar="A,B", multiple=True, help="The models that it opens; by default all."
)
@click.option("--requests-per-minute", type=click.IntRange(1), metavar="N", help="Over all nodes.")
@click.option("--tokens-per-day", type=click.IntRange(1), metavar="N", help="Input plus output.")
@click.option("--expires", metavar="DURATION", help="Like 30d; by default never.")
@connected
async def create(api: Api, models: tuple[str, ...], **fields: object) -> None:
    """Make a key, and print its secret this once. From the first key on, requests need one."""
    names = [name.strip() for given in models for name in given.split(",")] or None
    made = await api.change(CreatedKey, "POST", "/v1/keys", {**fields, "models": names})
    say(made.secret)
    note(f"Made key {made.name}; its secret cannot be shown again.")
    if made.url:
        note(f"Use it with the base URL {made.url}, or the same path on another node.")
    _warn(made.warnings)


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        note(f"Warning: {warning}")


@key.command("list")
@json_option
@connected
async def list_keys(api: Api, as_json: bool) -> None:
    """List the keys, without their secrets."""
    found = await api.get(Keys, "/v1/keys")
    if as_json:
        say_json([each.model_dump(mode="json") for each in found.keys])
    else:
        say_table(list(map(_key_row, found.keys)), "No keys, so the endpoint is open to all.")
    _warn(found.warnings)


def _key_row(info: KeyInfo) -> dict[str, object]:
    return {
        "KEY": info.name,
        "STATE": info.state,
        "MODELS": ",".join(info.models or ["(all)"]),
        "REQUESTS/MIN": info.requests_per_minute,
        "TOKENS/DAY": info.tokens_per_day,
        "CREATED": local_time(info.created_at),
        "EXPIRES": info.expires_at and local_time(info.expires_at),
    }


@key.command()
@click.argument("name", shell_complete=key_names)
@connected
async def revoke(api: Api, name: str) -> None:
    """Refuse the key with this NAME from now on."""
    warnings = (await api.change(RevokedKey, "DELETE", path_of("key", name))).warnings
    say(f"{name}: revoked, but not yet on every node" if warnings else f"{name}: revoked")
    _warn(warnings)


@click.command()
@click.option("--since", metavar="DURATION", help="Like 24h; by default all time.")
@json_option
@connected
async def usage(api: Api, since: str | None, as_json: bool) -> None:
    """Show requests and tokens by key and model."""
    found = await api.get(Usage, "/v1/usage", since=since)
    if as_json:
        say_json([row.document() for row in found.usage])
        return
    rows = [
        {
            "KEY": row.key or "(none)",
            "MODEL": row.model,
            "REQUESTS": row.requests,
            "INPUT": row.input_tokens,
            "OUTPUT": row.output_tokens,
            "CACHED": row.cached_tokens,
            "ESTIMATED": row.estimated or None,
            "UNMETERED": row.unmetered or None,
        }
        for row in found.usage
    ]
    say_table(rows, "No requests for models.")
    if rows and found.since:
        note(f"Counted from {local_time(found.since)}.")


@click.command()
@json_option
@connected
async def models(api: Api, as_json: bool) -> None:
    """Show each model, its app, and where it is loaded, asleep or waiting."""
    found = (await api.get(Models, "/v1/models")).models
    if as_json:
        say_json([each.document() for each in found])
        return
    rows = [
        {
            "MODEL": each.model,
            "APP": each.app,
            "STATE": each.state,
            "LOADED": _places(each.loaded),
            "ASLEEP": _places(each.asleep),
            "WAITING": each.waiting or None,
        }
        for each in found
    ]
    say_table(rows, "No app has models; list some under `models` in the app file.")
    for app, message in {each.app: each.message for each in found if each.message}.items():
        say(f"  {app}: {message}")


def _places(nodes: list[str]) -> str:
    """Like `n1,n2(3)`, for one replica on n1 and three on n2."""
    return ",".join(node if n == 1 else f"{node}({n})" for node, n in Counter(nodes).items())

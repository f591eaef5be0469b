"""`key` and its subcommands, `usage` and `models`."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import click

from towpath.cli.completion import key_names
from towpath.cli.connection import connected, json_option
from towpath.cli.output import amount, local_time, note, say, say_json, say_table
from towpath.client.api import Api, path_of
from towpath.wire.keys import ChangedKey, CreatedKey, KeyInfo, Keys, Models, RevokedKey, Usage

NONE = "none"


@click.group()
def key() -> None:
    """Manage the keys that open the endpoint for models."""


class _OrNone(click.ParamType[Any]):
    """A value of another type, or `none` to remove a limit."""

    def __init__(self, other: click.ParamType[Any]) -> None:
        self._other, self.name = other, other.name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return NONE if value == NONE else self._other.convert(value, param, ctx)


def _limit_options(command: Callable[..., Any]) -> Callable[..., Any]:
    count, money = click.IntRange(1), click.FloatRange(0, min_open=True)
    options: list[tuple[str, click.ParamType[Any], str, str]] = [
        ("requests-per-minute", count, "N", "Over all nodes."),
        ("tokens-per-day", count, "N", "Input plus output."),
        ("budget-per-month", money, "X", "At the models' prices, in the UTC month."),
        ("max-concurrent", count, "N", "Requests at once; further ones wait."),
        (
            "priority",
            click.IntRange(-1000, 1000),
            "N",
            "Higher goes first in a queue; by default 0.",
        ),
        ("expires", click.STRING, "DURATION", "From now, like 30d; by default never."),
    ]
    for name, kind, metavar, text in reversed(options):
        command = click.option(f"--{name}", type=_OrNone(kind), metavar=metavar, help=text)(command)
    text = "The models that it opens; by default all."
    return click.option("--models", metavar="A,B", multiple=True, help=text)(command)


def _limits(models: tuple[str, ...], fields: Mapping[str, object]) -> dict[str, object]:
    given = {name: value for name, value in fields.items() if value is not None}
    if models:
        given["models"] = [name.strip() for listed in models for name in listed.split(",")]
    return {n: None if value == NONE and n != "name" else value for n, value in given.items()}


@key.command()
@click.argument("name", shell_complete=key_names)
@_limit_options
@click.option("--all-models", is_flag=True, help="Open every model again.")
@connected
async def update(
    api: Api, name: str, models: tuple[str, ...], all_models: bool, **fields: object
) -> None:
    """Change a key's limits, and keep its secret. The value `none` removes a limit."""
    if not (change := _limits(models, fields | {"models": NONE if all_models else None})):
        raise click.UsageError("Name what to change, such as --tokens-per-day 1000000.")
    changed = await api.change(ChangedKey, "PATCH", path_of("key", name), change)
    say_table([_key_row(changed)])
    _warn(changed.warnings)


@key.command()
@click.argument("name")
@_limit_options
@connected
async def create(api: Api, models: tuple[str, ...], **fields: object) -> None:
    """Make a key, and print its secret this once. From the first key on, requests need one."""
    made = await api.change(CreatedKey, "POST", "/v1/keys", _limits(models, fields))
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
        "STATE": f"STOPPED ({info.stopped_by})" if info.stopped_by else info.state,
        "MODELS": ",".join(info.models or ["(all)"]),
        "REQUESTS/MIN": info.requests_per_minute,
        "TOKENS/DAY": info.tokens_per_day,
        "AT ONCE": info.max_concurrent,
        "PRIORITY": info.priority or None,
        "SPENT": amount(info.spent),
        "BUDGET": amount(info.budget_per_month),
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
@click.option(
    "--since", metavar="DURATION", help="Like 24h, or today or month in UTC; by default all time."
)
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
            "COST": amount(row.cost),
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

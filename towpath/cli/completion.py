"""Completes the names of apps, nodes and keys in a shell."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

import click

from towpath.client.api import Api
from towpath.client.errors import TowpathError
from towpath.wire.keys import Keys

_TIMEOUT_S = 2
Completer = Callable[[click.Context, click.Parameter, str], list[str]]


def _completer(names: Callable[[Api], Awaitable[Iterable[str]]]) -> Completer:
    async def ask(context: click.Context) -> Iterable[str]:
        given = (context.params.get(name) for name in ("controller", "token", "ca_file"))
        async with asyncio.timeout(_TIMEOUT_S), Api(*given) as api:
            return await names(api)

    def complete(context: click.Context, _: click.Parameter, begun: str) -> list[str]:
        try:
            return sorted(name for name in asyncio.run(ask(context)) if name.startswith(begun))
        except (TowpathError, TimeoutError):
            return []

    return complete


@_completer
async def app_names(api: Api) -> Iterable[str]:
    return (await api.status()).apps


@_completer
async def node_names(api: Api) -> Iterable[str]:
    return (await api.status()).nodes


@_completer
async def key_names(api: Api) -> Iterable[str]:
    return {key.name for key in (await api.get(Keys, "/v1/keys")).keys if key.state != "REVOKED"}


app_argument = click.argument("app", shell_complete=app_names)
node_argument = click.argument("node", shell_complete=node_names)

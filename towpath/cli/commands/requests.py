"""`requests`: the log of requests for models."""

import asyncio
import json
import time

import click

from towpath.cli.commands.feeds import follow_option
from towpath.cli.completion import key_names
from towpath.cli.connection import connected, json_option
from towpath.cli.output import amount, local_time, note, say, say_json, say_table
from towpath.cli.waiting import duration, through_outage
from towpath.client.api import Api
from towpath.wire.request_log import MAX_LISTED, LoggedRequest, RequestPage, RequestQuery

PAUSE_S = 1.0


@click.command()
@click.option("--key", metavar="NAME", shell_complete=key_names, help="Only those of this key.")
@click.option("--model", metavar="NAME", help="Only those that asked for it, or got it.")
@click.option("--since", metavar="DURATION", callback=duration, help="Leave out older ones.")
@click.option(
    "-n",
    "--tail",
    type=click.IntRange(0, MAX_LISTED),
    help="How many to begin with; by default 100, or all since --since.",
)
@follow_option
@json_option
@connected
async def requests(
    api: Api, since: float | None, tail: int | None, follow: bool, as_json: bool, **only: str | None
) -> None:
    """Show the requests for models that all nodes have had, refused ones too."""
    limit = tail if tail is not None else MAX_LISTED if since else 100
    query = RequestQuery.model_validate(
        only | {"since": since and time.time() - since, "limit": limit}
    )
    silent: list[str] = []

    async def read() -> list[LoggedRequest]:
        nonlocal query, silent
        page = api.parse(RequestPage, await api.read("POST", "/v1/requests", query))
        for node in sorted(set(page.unreachable) - set(silent)):
            note(f"Warning: {node} did not answer, so its requests are missing.")
        if len(page.requests) == MAX_LISTED:
            note(f"Warning: only the last {MAX_LISTED:,} are shown; ask for fewer.")
        query = query.model_copy(update={"limit": MAX_LISTED, "cursor": page.cursor})
        silent = page.unreachable
        return page.requests

    found = await read()
    if not follow:
        if as_json:
            return say_json([each.model_dump() for each in found])
        return say_table(list(map(_row, found)), "No requests for models.")
    while True:
        for each in found:
            say(json.dumps(each.model_dump()) if as_json else _line(each))
        await asyncio.sleep(PAUSE_S)
        found = await through_outage(read)


def _row(each: LoggedRequest) -> dict[str, object]:
    fell_back = each.served_by not in (None, each.model)
    return {
        "TIME": local_time(each.at),
        "KEY": each.key or None,
        "MODEL": f"{each.model} -> {each.served_by}" if fell_back else each.model,
        "REPLICA": each.replica,
        "STATUS": each.status,
        "INPUT": each.input_tokens or None,
        "OUTPUT": each.output_tokens or None,
        "COST": amount(each.cost),
        "WAIT": f"{each.wait_s:.2f}s",
        "FIRST TOKEN": each.first_token_s and f"{each.first_token_s:.2f}s",
        "TOTAL": f"{each.total_s:.2f}s",
        "REASON": each.reason,
    }


def _line(each: LoggedRequest) -> str:
    cells = _row(each)
    named = (f"{name.lower()}: {value}" for name, value in list(cells.items())[1:] if value)
    return f"{cells['TIME']}  {', '.join(named)}"

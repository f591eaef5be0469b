"""The commands that can follow something: `logs`, `events` and `watch`."""

import asyncio
import time

import click

from towpath.cli.completion import app_argument
from towpath.cli.connection import connected, json_option
from towpath.cli.log_reader import ALL_LINES, LogReader
from towpath.cli.output import local_time, note, say, say_json
from towpath.cli.waiting import duration, through_outage
from towpath.client.api import Api
from towpath.longpoll.client import Subscription
from towpath.wire.report import LogQuery
from towpath.wire.status import Event
from towpath.wire.targets import EVENTS, TARGET_GROUPS

LOG_PAUSE_S = 0.3

follow_option = click.option("-f", "--follow", is_flag=True, help="Go on until Ctrl-C.")


async def _updates(api: Api, key: str) -> Subscription:
    await api.client_key()  # An unreachable controller or a wrong token fails here, at once.

    def report(trouble: str, status: int | None) -> None:
        if status and 400 <= status < 500:
            raise click.ClickException(trouble)
        if subscription.trouble is None:
            note(f"{trouble} Trying again.")

    subscription = api.subscribe(key, on_failure=report)
    return subscription


@click.command()
@click.argument("key", default=TARGET_GROUPS)
@click.option("--once", is_flag=True, help="Print the current version, and exit.")
@connected
async def watch(api: Api, key: str, once: bool) -> None:
    """Print each version of a long-poll key, as one line of JSON.

    KEY is TARGET_GROUPS (the default), TARGET_GROUPS/APP, PROXIES or STATUS.
    """
    async for update in await _updates(api, key):
        say_json(update.value, indent=None)
        if once:
            return


@click.command()
@click.argument("name", metavar="[APP|NODE]", required=False)
@follow_option
@json_option
@connected
async def events(api: Api, name: str | None, follow: bool, as_json: bool) -> None:
    """Show the controller's recent decisions, each with its reason."""
    # An event is known by its number and its time, since a new leader may reuse numbers.
    shown: set[tuple[int, float]] = set()
    async for update in await _updates(api, EVENTS):
        history = {
            (e.sequence, e.time): e for e in map(Event.model_validate, update.value.values())
        }
        for _, event in sorted((k, e) for k, e in history.items() if k not in shown):
            if name not in (None, event.app, event.node):
                continue
            if as_json:
                say_json(event.document(), indent=None)
            else:
                say(_event_line(event))
        if not follow:
            return
        shown = set(history)


def _event_line(event: Event) -> str:
    subject = " on ".join(filter(None, [event.replica or event.app, event.node])) or "cluster"
    return f"{local_time(event.time)}  {subject}: {event.action}: {event.reason}"


@click.command()
@app_argument
@follow_option
@click.option(
    "-n",
    "--tail",
    type=click.IntRange(0, ALL_LINES),
    help="Lines per replica to begin with; by default 100, or all since --since.",
)
@click.option("--since", metavar="DURATION", callback=duration, help="Leave out older lines.")
@click.option("--replica", metavar="ID", help="Show only this replica or run.")
@click.option("-t", "--timestamps", is_flag=True, help="Show when each line was written.")
@connected
async def logs(
    api: Api,
    app: str,
    follow: bool,
    tail: int | None,
    since: float | None,
    replica: str | None,
    timestamps: bool,
) -> None:
    """Show the output of APP's replicas in order of time, stopped ones too."""
    query = LogQuery(replica=replica, since=since and time.time() - since)
    fits_a_page = not since if tail is None else tail <= query.tail
    if fits_a_page and tail is not None:
        query = query.model_copy(update={"tail": tail})
    reader = LogReader(api, app, query)
    lines = await (reader.read() if fits_a_page else reader.read_all(tail))
    while True:
        for line in lines:
            when = f"{local_time(line.time)}.{int(line.time % 1 * 1000):03} " * timestamps
            say(f"{when}{line.replica} {line.node}{' (stopped)' * line.stopped} | {line.text}")
        if not follow:
            return
        await asyncio.sleep(LOG_PAUSE_S)
        lines = await through_outage(reader.read)

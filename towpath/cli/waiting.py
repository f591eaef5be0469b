"""`--wait`: follow the status until a change is complete, has failed, or is stuck."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import click

from towpath.cli.log_reader import ALL_LINES, LogReader
from towpath.cli.output import note
from towpath.cli.progress import Tracker, Verdict, app_verdicts, node_verdict, shutdown_verdict
from towpath.client.api import Api
from towpath.client.errors import ApiError, TowpathError, Unreachable
from towpath.config.units import parse_duration
from towpath.spec.units import format_duration
from towpath.wire.report import LogQuery
from towpath.wire.status import Change, Status

T = TypeVar("T")

FIRST_PAUSE_S = 0.02
LONGEST_PAUSE_S = 0.2
NAMED_AT_TIMEOUT = 5
MOST_FOLLOWED = 20
OUTAGE_S = 30.0
"""How long the wait tolerates an unreachable controller, whose restart does not end a change."""


def duration(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    try:
        return None if text is None else parse_duration(text)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None


timeout_option = click.option(
    "--timeout",
    "timeout_s",
    metavar="DURATION",
    callback=duration,
    help="Wait, but fail after this long. The change itself goes on.",
)


def wait_options(command: Callable[..., Any]) -> Callable[..., Any]:
    flag = click.option("--wait", is_flag=True, help="Show progress until the change is complete.")
    return flag(timeout_option(command))


async def through_outage(ask: Callable[[], Awaitable[T]], limit_s: float = math.inf) -> T:
    """Repeat a read until a controller answers it, or for this long. Say once that none does."""
    give_up_at, told = time.monotonic() + limit_s, False
    while True:
        try:
            return await ask()
        except (ApiError, Unreachable) as error:
            refused = isinstance(error, ApiError) and error.status < 500
            if refused or time.monotonic() > give_up_at:
                raise
            if not told:
                note(f"{error} Trying again.")
            told = True
        await asyncio.sleep(LONGEST_PAUSE_S)


async def statuses(
    api: Api, apps: Sequence[str] = (), node: str | None = None
) -> AsyncIterator[Status]:
    pause_s = FIRST_PAUSE_S
    while True:
        asked = time.monotonic()
        yield await through_outage(lambda: api.status(apps, node), OUTAGE_S)
        # A status that is slow to fetch is fetched less often, to spare the controller.
        await asyncio.sleep(max(pause_s, min(2 * (time.monotonic() - asked), 1)))
        pause_s = min(1.2 * pause_s, LONGEST_PAUSE_S)


async def _follow(
    source: AsyncIterator[Status],
    verdicts: Callable[[Status], Mapping[str, Verdict]],
    timeout_s: float | None,
) -> None:
    tracker = Tracker()
    try:
        async with asyncio.timeout(timeout_s):
            async for status in source:
                summary = tracker.see(verdicts(status), time.monotonic())
                for line in summary.new_lines:
                    note(line)
                if summary.failure:
                    raise click.ClickException(summary.failure)
                if summary.done:
                    return
    except TimeoutError:
        raise click.ClickException(
            f"The change is not complete after {format_duration(timeout_s or 0)}; "
            "it goes on, and `towpath status` shows how far it is."
            + "".join(f"\n{line}" for line in tracker.unfinished[:NAMED_AT_TIMEOUT])
        ) from None


async def wait_for_apps(api: Api, changes: Mapping[str, Change], timeout_s: float | None) -> None:
    source = _with_output(api, statuses(api, list(changes)), changes)
    await _follow(source, lambda status: app_verdicts(status, changes), timeout_s)


async def _with_output(
    api: Api, source: AsyncIterator[Status], changes: Mapping[str, Change]
) -> AsyncIterator[Status]:
    """Before each status, show what `prepare` and `pre_deploy` have written since the last."""
    readers = {
        # The ids of both begin so.
        name: LogReader(api, name, LogQuery(tail=ALL_LINES, replica=f"{name[:44]}-pre", since=at))
        for name, change in list(changes.items())[:MOST_FOLLOWED]
        if (at := change.prepares_from)
    }
    async for status in source:
        for name, reader in readers.items():
            with suppress(TowpathError):  # The status says what has become of the app.
                for line in await reader.read():
                    step = "prepare" if line.replica[:-6].endswith("-prepare-") else "pre_deploy"
                    note(f"{name} {step} on {line.node} | {line.text}")
        yield status


async def wait_for_node(api: Api, node: str, goal: str, timeout_s: float | None) -> None:
    await _follow(
        statuses(api, node=node), lambda s: {node: node_verdict(s, node, goal)}, timeout_s
    )


async def wait_for_shutdown(api: Api, timeout_s: float | None) -> None:
    await _follow(statuses(api), lambda status: {"cluster": shutdown_verdict(status)}, timeout_s)

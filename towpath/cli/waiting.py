"""`--wait`: follow the status until a change is complete, has failed, or is stuck."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any

import click

from towpath.cli.output import note
from towpath.cli.progress import Tracker, Verdict, app_verdicts, node_verdict, shutdown_verdict
from towpath.client.api import Api
from towpath.client.errors import ApiError, Unreachable
from towpath.config.units import parse_duration
from towpath.spec.units import format_duration
from towpath.wire.status import Change, Status

FIRST_PAUSE_S = 0.02
LONGEST_PAUSE_S = 0.2
NAMED_AT_TIMEOUT = 5
OUTAGE_S = 30.0
"""How long the wait tolerates an unreachable controller, whose restart does not end a change."""


def _duration(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    try:
        return None if text is None else parse_duration(text)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None


timeout_option = click.option(
    "--timeout",
    "timeout_s",
    metavar="DURATION",
    callback=_duration,
    help="Wait, but fail after this long. The change itself goes on.",
)


def wait_options(command: Callable[..., Any]) -> Callable[..., Any]:
    flag = click.option("--wait", is_flag=True, help="Show progress until the change is complete.")
    return flag(timeout_option(command))


async def statuses(
    api: Api, apps: Sequence[str] = (), node: str | None = None
) -> AsyncGenerator[Status]:
    pause_s, away_since = FIRST_PAUSE_S, None
    while True:
        asked = time.monotonic()
        try:
            status = await api.status(apps, node)
        except (ApiError, Unreachable) as error:
            if isinstance(error, ApiError) and error.status < 500:
                raise
            away_since = away_since or asked
            if time.monotonic() - away_since > OUTAGE_S:
                raise
        else:
            away_since = None
            yield status
        # A status that is slow to fetch is fetched less often, to spare the controller.
        await asyncio.sleep(max(pause_s, min(2 * (time.monotonic() - asked), 1)))
        pause_s = min(1.2 * pause_s, LONGEST_PAUSE_S)


@asynccontextmanager
async def _within(timeout_s: float | None, tracker: Tracker) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(timeout_s):
            yield
    except TimeoutError:
        raise click.ClickException(
            f"The change is not complete after {format_duration(timeout_s or 0)}; "
            "it goes on, and `towpath status` shows how far it is."
            + "".join(f"\n{line}" for line in tracker.unfinished[:NAMED_AT_TIMEOUT])
        ) from None


async def _follow(
    source: AsyncGenerator[Status],
    verdicts: Callable[[Status], Mapping[str, Verdict]],
    timeout_s: float | None,
) -> None:
    tracker = Tracker()
    async with _within(timeout_s, tracker), aclosing(source):
        async for status in source:
            summary = tracker.see(verdicts(status), time.monotonic())
            for line in summary.new_lines:
                note(line)
            if summary.failure:
                raise click.ClickException(summary.failure)
            if summary.done:
                return


async def wait_for_apps(api: Api, changes: Mapping[str, Change], timeout_s: float | None) -> None:
    await _follow(statuses(api, list(changes)), lambda s: app_verdicts(s, changes), timeout_s)


async def wait_for_node(api: Api, node: str, goal: str, timeout_s: float | None) -> None:
    await _follow(
        statuses(api, node=node), lambda s: {node: node_verdict(s, node, goal)}, timeout_s
    )


async def wait_for_shutdown(api: Api, timeout_s: float | None) -> None:
    await _follow(statuses(api), lambda status: {"cluster": shutdown_verdict(status)}, timeout_s)

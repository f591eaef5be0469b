"""The commands that change apps."""

import functools
import json
import shlex
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import click
from pydantic import JsonValue

from towpath.cli.commands.files import FILE
from towpath.cli.completion import app_argument
from towpath.cli.connection import connected, json_option
from towpath.cli.output import Row, counted, local_time, note, say, say_json, say_table
from towpath.cli.shipping.shipment import Shipment
from towpath.cli.shipping.upload import send
from towpath.cli.waiting import wait_for_apps, wait_options
from towpath.client.api import Api, path_of
from towpath.spec.run import RunSpec
from towpath.wire.status import Change, Revisions

MOST_FILES = 50


def describe(change: Change, *, dry_run: bool = False) -> str:
    if dry_run:
        verb = {"rollout": "would roll out", "unchanged": "unchanged"}.get(
            change.action, f"would be {change.action}"
        )
    else:
        verb = "rolling out" if change.action == "rollout" else change.action
    if change.action == "rollout" and change.revision:
        verb += f" revision {change.revision}"
    if change.action not in ("rollout", "updated"):
        return verb
    fields = f" ({', '.join(change.fields)})" if change.fields else ""
    effect = f"replacing {counted(change.restarts, 'replica')}"
    if change.canary:
        verb, effect = f"{verb} as a canary", f"{effect} once promoted"
    return f"{verb}{fields}, {effect if change.restarts else 'restarting nothing'}"


def _differences(field: str, old: JsonValue, new: JsonValue) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted(old.keys() | new.keys()):
            yield from _differences(f"{field}.{key}", old.get(key), new.get(key))
    elif old != new:
        yield f"{field}: " + " -> ".join(json.dumps(v, ensure_ascii=False) for v in (old, new))


def show_changes(changes: Mapping[str, Change], *, dry_run: bool = False) -> None:
    for name, change in changes.items():
        say(f"{name}: {describe(change, dry_run=dry_run)}")
        for field, (old, new) in change.values.items():
            for line in _differences(field, old, new):
                say(f"  {line}")
        for path, how in list(change.files.items())[:MOST_FILES]:
            say(f"  {how} {path}")
        if len(change.files) > MOST_FILES:
            say(f"  and {counted(len(change.files) - MOST_FILES, 'more file')}")
        for warning in change.warnings:
            note(f"Warning: {name}: {warning}")


async def conclude(
    api: Api, changes: Mapping[str, Change], wait: bool, timeout_s: float | None
) -> None:
    show_changes(changes)
    if changes and (wait or timeout_s is not None):
        await wait_for_apps(api, changes, timeout_s)


@click.command()
@click.argument("file", type=FILE)
@wait_options
@click.option("-m", "--message", help="What `towpath deployments` says of this one.")
@click.option("--dry-run", is_flag=True, help="Say what would change and restart, and do nothing.")
@click.option("--prune", is_flag=True, help="Delete the apps of its project that FILE lacks.")
@click.option(
    "--take-over", is_flag=True, help="Move other projects' apps that FILE names to its own."
)
@connected
async def apply(
    api: Api, file: Path, dry_run: bool, wait: bool, timeout_s: float | None, **query: Any
) -> None:
    """Send FILE and its sources, and create or change its apps, all or none."""
    changes = (await send(api, Shipment.read(file), dry_run=dry_run, **query)).apps
    if not changes:
        say("The file has no apps.")
    if dry_run:
        show_changes(changes, dry_run=True)
    else:
        await conclude(api, changes, wait, timeout_s)


def _changes_an_app(ask: Callable[..., Awaitable[Change]]) -> click.Command:
    """Make a command of a function that is given the path of APP, and sends a change to it."""

    @click.command()
    @app_argument
    @wait_options
    @connected
    @functools.wraps(ask)
    async def command(api: Api, app: str, wait: bool, timeout_s: float | None, **rest: Any) -> None:
        change = await ask(api, path_of("app", app), **rest)
        await conclude(api, {app: change, **change.together}, wait, timeout_s)

    return command


@_changes_an_app
@click.argument("count", metavar="N", type=int)
async def scale(api: Api, path: str, count: int) -> Change:
    """Run N replicas of APP."""
    return await api.change(Change, "POST", f"{path}/scale", {"replicas": count})


@_changes_an_app
async def restart(api: Api, path: str) -> Change:
    """Replace every replica of APP, as a rollout does."""
    return await api.change(Change, "POST", f"{path}/restart")


@_changes_an_app
@click.option("--to", "revision", type=int, metavar="REVISION", help="One that `revisions` lists.")
async def rollback(api: Api, path: str, revision: int | None) -> Change:
    """Return APP to its previous revision, or end its canary."""
    return await api.change(Change, "POST", f"{path}/rollback", {"revision": revision})


@_changes_an_app
@click.option("--revision", type=int, metavar="N", help="Refuse unless revision N is the canary.")
async def promote(api: Api, path: str, revision: int | None) -> Change:
    """Give the canary of APP all requests."""
    return await api.change(Change, "POST", f"{path}/promote", {"revision": revision})


@_changes_an_app
async def delete(api: Api, path: str) -> Change:
    """Remove APP. Its replicas finish their requests first."""
    return await api.change(Change, "DELETE", path)


@click.command()
@app_argument
@json_option
@connected
async def revisions(api: Api, app: str, as_json: bool) -> None:
    """List the revisions of APP that are kept."""
    kept = await api.get(Revisions, f"{path_of('app', app)}/revisions")
    if as_json:
        return say_json(kept.model_dump(mode="json"))
    rows: list[Row] = []
    before = None
    for revision in sorted(kept.revisions, key=lambda revision: revision.number):
        roles = {"current": kept.current, "stable": kept.stable}
        marks = [role for role, number in roles.items() if number == revision.number]
        changed = [f for f, value in revision.run if before and getattr(before, f) != value]
        rows.append(
            {
                "REVISION": revision.number,
                "CREATED": local_time(revision.created_at),
                "STATE": ", ".join(marks) or ("served" if revision.proven else "never stable"),
                "CHANGED": ",".join(changed),
                "RUNS": _runs(revision.run),
            }
        )
        before = revision.run
    return say_table(rows)


def _runs(run: RunSpec) -> str:
    if run.targets is not None:
        return run.provider.url if run.provider else " ".join(run.targets)
    return shlex.join(run.command) if isinstance(run.command, list) else run.command or ""

"""`run`, `runs` and `cancel`."""

import asyncio
import shlex
from contextlib import suppress

import click

from towpath.cli.attached import Attached, on_terminal
from towpath.cli.completion import app_argument, app_names, node_names
from towpath.cli.connection import connected, json_option
from towpath.cli.log_reader import LogReader
from towpath.cli.output import Row, local_time, note, say, say_json, say_table
from towpath.cli.waiting import OUTAGE_S, through_outage
from towpath.client.api import Api, path_of
from towpath.client.errors import TowpathError
from towpath.wire.api import Done
from towpath.wire.report import FROM_START, LogQuery
from towpath.wire.runs import Run, Runs

_PAUSE_S = 0.1
_QUIET_FOR_S = 1.0


@click.command()
@app_argument
@click.argument("command", metavar="[-- COMMAND...]", nargs=-1)
@click.option("--node", shell_complete=node_names, help="Run it on this node.")
@connected
async def run(api: Api, app: str, command: tuple[str, ...], node: str | None) -> None:
    """Run the job APP, or COMMAND with any app's code and variables, and exit as it does."""
    asked = {"command": command or None, "node": node, "terminal": on_terminal()}
    started = await api.change(Run, "POST", f"{path_of('app', app)}/runs", asked)
    try:
        ended = await _follow(api, started)
    except BaseException:
        # A job outlasts a client that loses the controller, but not one that is interrupted.
        task = asyncio.current_task()
        if command or (task and task.cancelling()):
            with suppress(TowpathError):
                await api.change(Done, "DELETE", path_of("run", started.id))
        raise
    if ended.exit_code is None:
        raise click.ClickException(
            f"Run {ended.id} is {ended.state}: {ended.message}; see `towpath logs {app}`."
        )
    raise click.exceptions.Exit(ended.exit_code)


async def _follow(api: Api, run: Run) -> Run:
    path, loop = path_of("run", run.id), asyncio.get_running_loop()

    async def later() -> Run:
        await asyncio.sleep(_PAUSE_S)
        return await through_outage(lambda: api.get(Run, path), OUTAGE_S)

    told, began = "", loop.time()
    while (run := await later()).state == "RUNNING" and run.node is None:
        if run.message != told and loop.time() > began + _QUIET_FOR_S:
            note(f"{run.id}: {(told := run.message)}")
    if run.command:
        await Attached(api, run.id).run()
        while (run := await later()).state == "RUNNING":
            pass
        return run
    reader = LogReader(api, run.app, LogQuery(replica=run.id, cursor={run.id: FROM_START}))
    while (lines := await through_outage(reader.read, OUTAGE_S)) or run.state == "RUNNING":
        for line in lines:
            (note if line.text.startswith("[towpath]") else say)(line.text)
        run = await later()
    return run


@click.command()
@click.argument("app", required=False, shell_complete=app_names)
@json_option
@connected
async def runs(api: Api, app: str | None, as_json: bool) -> None:
    """List the last runs of jobs, pre_deploy and `towpath run`, newest last."""
    found = (await api.get(Runs, "/v1/runs", app=app)).runs
    if as_json:
        say_json([each.model_dump(mode="json") for each in found])
    else:
        say_table(list(map(_row, found)), "Nothing has run yet.")


def _row(run: Run) -> Row:
    return {
        "RUN": run.id,
        "STATE": run.state,
        "EXIT": run.exit_code,
        "NODE": run.node,
        "STARTED": local_time(run.started_at or run.created_at),
        "ENDED": run.ended_at and local_time(run.ended_at),
        "BY": run.by or run.purpose,
        "COMMAND": run.command and shlex.join(run.command),
        "MESSAGE": run.message if run.state != "SUCCEEDED" else None,
    }


@click.command()
@click.argument("run_id", metavar="RUN")
@connected
async def cancel(api: Api, run_id: str) -> None:
    """End a run that `towpath runs` lists."""
    await api.change(Done, "DELETE", path_of("run", run_id))
    say(f"{run_id}: ended")

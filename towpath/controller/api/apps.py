"""Operations about apps."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from aiohttp import web

from towpath.config.targets import names_in
from towpath.controller.api.agents import ask_agents
from towpath.controller.api.bodies import Promote, Rollback, Scale
from towpath.controller.api.operations import Call, Operations
from towpath.controller.loop.resolver import look_up
from towpath.controller.nodes import load
from towpath.controller.serving.keys import needs_key
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Outcome, collect
from towpath.controller.state.refusals import Forbidden
from towpath.controller.workloads import commands
from towpath.spec.app import AppSpec, Autoscaling
from towpath.spec.run import RunSpec
from towpath.wire.api import Apps, Done
from towpath.wire.report import LogPage, LogQuery
from towpath.wire.status import Change, Revisions

T = TypeVar("T")
R = TypeVar("R", bound=RunSpec)
operation = Operations()


def _visible(call: Call, run: R) -> R:
    return run if call.role == "admin" else run.without_secrets()


async def change(call: Call, command: Callable[[ClusterState], Outcome[T]]) -> T:
    if call.flag("dry_run"):
        return await call.leader.read_all(lambda state: collect(command(state))[1])
    return await call.leader.command(command)


async def look_up_targets(runs: Iterable[RunSpec]) -> commands.Lookups:
    return await look_up(set().union(*(names_in(run.targets) for run in runs)))


@operation("GET /v1/apps", "reader", Apps)
async def list_apps(call: Call) -> web.Response:
    """Every app's spec."""

    def specs(state: ClusterState) -> Apps:
        return Apps(
            apps={name: _visible(call, state.apps[name].spec) for name in sorted(state.apps)}
        )

    return await call.long_reply(specs)


@operation("GET /v1/apps/{name}", "reader", AppSpec)
async def get_app(call: Call) -> AppSpec:
    """An app's spec."""
    app = await call.leader.read(lambda state: commands.find(state, call.name))
    return _visible(call, app.spec)


@operation("DELETE /v1/apps/{name}", "admin", Change, dry_run="boolean")
async def delete_app(call: Call) -> Change:
    """Remove an app's routes, then drain and stop its replicas."""
    return await change(call, lambda state: commands.delete(state, call.name))


@operation("POST /v1/apps/{name}/scale", "admin", Change, Scale, dry_run="boolean")
async def scale(call: Call) -> Change:
    """Set a fixed count of replicas, or the range to autoscale in."""
    wanted = (await call.body(Scale)).replicas
    count = wanted if isinstance(wanted, int) else Autoscaling.model_validate(wanted.model_dump())
    return await change(call, lambda state: commands.scale(state, call.name, count))


@operation("POST /v1/apps/{name}/restart", "admin", Change, dry_run="boolean")
async def restart(call: Call) -> Change:
    """Replace every replica in a rollout."""
    return await change(call, lambda state: commands.restart(state, call.name))


@operation("POST /v1/apps/{name}/rollback", "admin", Change, Rollback, dry_run="boolean")
async def rollback(call: Call) -> Change:
    """Return to an earlier revision."""
    number = (await call.body(Rollback)).revision
    app = await call.leader.read(lambda state: commands.find(state, call.name))
    lookups = await look_up_targets(revision.run for revision in app.revisions)
    return await change(call, lambda state: commands.rollback(state, app.name, number, lookups))


@operation("POST /v1/apps/{name}/promote", "admin", Change, Promote, dry_run="boolean")
async def promote(call: Call) -> Change:
    """Give a canary all requests."""
    number = (await call.body(Promote)).revision
    return await change(call, lambda state: commands.promote(state, call.name, number))


@operation("GET /v1/apps/{name}/revisions", "reader", Revisions)
async def revisions(call: Call) -> Revisions:
    """The revisions that are kept."""
    app = await call.leader.read(lambda state: commands.find(state, call.name))
    kept = [each.model_copy(update={"run": _visible(call, each.run)}) for each in app.revisions]
    return Revisions(current=app.current, stable=app.stable, revisions=kept)


@operation("POST /v1/apps/{name}/wake", "reader", Done)
async def wake(call: Call) -> Done:
    """Count one request, which wakes an app that is at zero."""
    app = call.leader.state.apps.get(call.name)
    app = app or await call.leader.read(lambda state: commands.find(state, call.name))
    if call.role == "reader" and needs_key(call.leader.state, app):
        raise Forbidden(
            f"A reader's token cannot wake {app.name}, whose models need a key; "
            "ask for one of them with a key, or use an admin token."
        )
    if call.role == "reader" and app.spec.internal:
        raise Forbidden(
            f"A reader's token cannot wake {app.name}, which is internal; use an admin token."
        )
    call.leader.observe(lambda state: load.wake(state, app.name))
    return Done()


@operation("POST /v1/apps/{name}/logs", "admin", LogPage, LogQuery)
async def logs(call: Call) -> LogPage:
    """The output of an app's replicas, from every node, in order of time."""
    app = await call.leader.read(lambda state: commands.find(state, call.name))
    query = await call.body(LogQuery)
    answers = await ask_agents(call, f"/v1/logs/{app.name}", LogPage, query)
    pages = [page for page in answers.values() if page]
    unreachable = [node for node, page in answers.items() if page is None]
    # A node that did not answer keeps its cursor, so that no line is shown twice.
    cursor = dict(query.cursor) if unreachable else {}
    for page in pages:
        cursor |= page.cursor
    lines = sorted((line for page in pages for line in page.lines), key=lambda line: line.time)
    return LogPage(lines=lines, cursor=cursor, unreachable=unreachable)

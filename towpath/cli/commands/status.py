"""`status`: apps, replicas and nodes as tables, each followed by what needs explaining."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import click

from towpath.cli.commands.gpus import gpu_rows
from towpath.cli.completion import app_names
from towpath.cli.connection import connected, json_option
from towpath.cli.output import Row, counted, local_time, say, say_json, say_table
from towpath.cli.progress import ready, with_output
from towpath.client.api import Api
from towpath.wire.status import AppStatus, Status


@click.command()
@click.argument("apps", metavar="[APP]...", nargs=-1, shell_complete=app_names)
@json_option
@click.option("--check", is_flag=True, help="Exit with 1 unless all is well.")
@connected
async def status(api: Api, apps: tuple[str, ...], as_json: bool, check: bool) -> None:
    """Show apps, replicas and nodes, and why anything waits."""
    state = await api.status(apps)
    if missing := [name for name in apps if name not in state.apps]:
        raise click.ClickException(f"There is no app {missing[0]!r}; `towpath status` lists them.")
    if as_json:
        say_json(state.model_dump(mode="json"))
    else:
        show_status(state, whole=not apps)
    if check and (_headline(state) != "RUNNING" or not (apps or state.nodes)):
        raise click.exceptions.Exit(1)


def show_status(state: Status, *, whole: bool = True) -> None:
    apps = sorted(state.apps.items())
    say(f"Cluster {state.cluster}: {_headline(state)}")
    for remark in filter(None, [state.message, *state.notes]):
        say(remark)
    _section(
        [_app_row(name, app) for name, app in apps],
        [
            (name, text)
            for name, app in apps
            for text in (with_output(app), *app.warnings, *app.notes)
        ],
        "No apps yet; add some with `towpath apply FILE`.",
    )
    _section(
        [row for name, app in apps for row in _revision_rows(name, app)],
        [
            (name, f"these counts are those since {local_time(app.compared_since)}")
            for name, app in apps
            if app.compared_since
        ],
    )
    _section(
        [row for _, app in apps for row in _replica_rows(app)],
        [
            (name, replica.message)
            for _, app in apps
            for name, replica in sorted(app.replicas.items())
            if f"{name} {replica.message}" not in app.message
        ],
    )
    if whole:
        _section(
            list(_node_rows(state)),
            [(name, node.message) for name, node in sorted(state.nodes.items())],
            "No nodes yet; start one with `towpath agent`.",
        )
        _section(list(gpu_rows(state)))


def _headline(state: Status) -> str:
    """`state.state` tells only of a shutdown, so the apps and nodes in trouble are added to it."""
    troubled: defaultdict[str, list[str]] = defaultdict(list)
    for name, app in sorted(state.apps.items()):
        if app.state in ("FAILED", "DEGRADED"):
            troubled[f"{app.state.lower()} app"].append(name)
        elif app.blocked:
            troubled["blocked app"].append(name)
    for name, node in sorted(state.nodes.items()):
        if node.state in ("LOST", "SILENT"):
            troubled[f"{node.state.lower()} node"].append(name)
        elif node.blocked or node.proxy.state == "UNHEALTHY":
            troubled["unhealthy node"].append(name)
    if not troubled:
        return state.state
    parts = [
        f"{counted(len(names), kind)}: {', '.join(names[:5])}{', ...' if names[5:] else ''}"
        for kind, names in troubled.items()
    ]
    return f"{'DEGRADED' if state.state == 'RUNNING' else state.state}, with {'; '.join(parts)}"


def _section(rows: list[Row], remarks: Iterable[tuple[str, str]] = (), if_empty: str = "") -> None:
    if rows or if_empty:
        say()
        say_table(rows, if_empty)
    for name, remark in remarks:
        if remark:
            say(f"  {name}: {remark}")


def _app_row(name: str, app: AppStatus) -> Row:
    return {
        "APP": name,
        "KIND": "internal" if app.internal else app.kind if app.kind != "server" else None,
        "STATE": app.state,
        "READY": ready(app) if app.desired or app.replicas else None,
        "REVISION": app.revision,
        "ROUTE": app.route and ",".join(host + app.route for host in app.hosts or [""]),
        "HOME": app.home,
        "NEXT RUN": app.next_run_at and local_time(app.next_run_at),
        "RUNNING": app.running,
        "WAITING": app.waiting,
        "REQUESTS": app.requests,
        "ERRORS": app.errors,
    }


def _revision_rows(name: str, app: AppStatus) -> Iterator[Row]:
    """One row for each revision, or none if the app has only one."""
    total = sum(revision.requests for revision in app.revisions.values())
    for number, revision in sorted(app.revisions.items()) if len(app.revisions) > 1 else ():
        yield {
            "APP": name,
            "REVISION": number,
            "ROLE": revision.role,
            "REPLICAS": revision.replicas,
            "REQUESTS": revision.requests,
            "SHARE": f"{revision.requests / total:.1%}" if total else None,
            "ERRORS": revision.errors,
        }


def _replica_rows(app: AppStatus) -> Iterator[Row]:
    for name, replica in sorted(app.replicas.items()):
        yield {
            "REPLICA": name,
            "STATE": replica.state,
            "NODE": replica.node,
            "REVISION": replica.revision,
            "PID": replica.pid,
            "PORT": replica.port or None,
            "GRPC": replica.grpc_port,
            "ON GPU": ",".join(replica.gpus),
            "RESTARTS": replica.restarts,
            "RUNNING": replica.running,
        }


def _node_rows(state: Status) -> Iterator[Row]:
    for name, node in sorted(state.nodes.items()):
        yield {
            "NODE": name,
            "STATE": node.state,
            "ADDRESS": node.address,
            "ZONE": node.zone,
            "REPLICAS": node.replicas,
            "GPUS": len(node.gpus) or None,
            "PROXY": node.proxy.state,
            "KIND": node.proxy.kind,
            "RELOADS": node.proxy.reloads,
            "HTTP": node.proxy.listeners.get("http"),
            "LABELS": ",".join(f"{key}={value}" for key, value in sorted(node.labels.items())),
        }

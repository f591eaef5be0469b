"""What keeps an app from being changed or deleted: its project, and the links to it."""

from collections.abc import Collection, Iterable

from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import AppRecord
from towpath.controller.state.refusals import Conflict


def check_project(state: ClusterState, names: Iterable[str], project: str | None) -> None:
    for name in names:
        if (app := state.apps.get(name)) and app.project not in (None, project):
            raise Conflict(
                f"App {name} belongs to project {app.project}; give yours another name, or move it "
                "to this file with `towpath apply --take-over`.",
                f"apps.{name}",
            )


def check_links(
    after: ClusterState, changed: Iterable[AppRecord], deleted: Collection[str]
) -> None:
    """`after` has the apps as they will be."""
    for app in changed:
        for variable, name in app.spec.links.items():
            linked = after.apps.get(name)
            if linked is None or linked.spec.kind != "server":
                what = f"a {linked.spec.kind} with no port" if linked else "no app"
                raise Conflict(
                    f"The link {variable} of {app.name} names {name}, which is {what}; "
                    "name a server, or add that app.",
                    f"apps.{app.name}.links",
                )
    closed = {*deleted, *(app.name for app in changed if app.spec.kind != "server")}
    for app in after.apps.values() if closed else ():
        if linked_to := closed.intersection(app.spec.links.values()):
            raise Conflict(f"App {app.name} links to {min(linked_to)}; remove that link first.")

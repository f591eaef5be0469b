"""Replies in the form that the first release's `towpath` command and Python client can read.

They reject a whole reply for one unknown state or field of a spec. They do not say which release
they are, so they are known by aiohttp's default User-Agent, which later releases replace.
"""

from aiohttp import web

from towpath.config.app import RunSpec
from towpath.config.releases import added_fields_in_use
from towpath.wire.status import ReplicaStatus, Status


def sent(request: web.Request) -> bool:
    agent = request.headers.get("User-Agent", "")
    return agent.startswith("Python/") and " aiohttp/" in agent


def status(found: Status) -> Status:
    """A sleeping replica is shown as draining, the state of a process that gets no requests."""
    changed = {
        name: app.model_copy(
            update={"replicas": {key: _replica(each) for key, each in app.replicas.items()}}
        )
        for name, app in found.apps.items()
        if any(each.state == "SLEEPING" for each in app.replicas.values())
    }
    return found.model_copy(update={"apps": found.apps | changed})


def _replica(replica: ReplicaStatus) -> ReplicaStatus:
    if replica.state != "SLEEPING":
        return replica
    message = replica.message or "is asleep"
    return replica.model_copy(update={"state": "DRAINING", "message": message})


def revision(run: RunSpec) -> RunSpec:
    """A revision is shown without its later fields.

    An app's spec never is, because a program that applied it again would then remove them.
    """
    defaults = {name: RunSpec.model_fields[name].default for name in added_fields_in_use(run)}
    return run.model_copy(update=defaults)

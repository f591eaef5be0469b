"""Operations that ship apps: applying, undoing, sources and secrets."""

import asyncio
from collections.abc import Mapping
from contextlib import aclosing

from aiohttp import web

from towpath.config.app import AppFile, AppInput
from towpath.config.names import check_name
from towpath.controller.api.apps import change, look_up_targets
from towpath.controller.api.bodies import NewSecrets, Undo
from towpath.controller.api.operations import Call, Operations, read
from towpath.controller.deployments import history, preview, secret_values
from towpath.controller.deployments.history import Origin
from towpath.controller.loop.backlog import APPS_PER_STEP
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Outcome, collect
from towpath.controller.state.refusals import Forbidden, Invalid, Refusal
from towpath.controller.workloads import commands
from towpath.controller.workloads.drafts import Drafts
from towpath.spec.app import AppSpec
from towpath.wire import sources
from towpath.wire.api import Done
from towpath.wire.deployments import Deployments, Secrets, SecretsSet, SecretValues
from towpath.wire.sources import BadSource, Digests, SourceLimits
from towpath.wire.status import Change, Changes

operation = Operations()

_MAX_MESSAGE = 500


@operation(
    "POST /v1/apply",
    "admin",
    Changes,
    AppFile,
    dry_run="boolean",
    prune="boolean",
    take_over="boolean",
    message="string",
    commit="string",
)
async def apply(call: Call) -> Changes:
    """Apply an app file, all or nothing."""
    file = await call.body(AppFile)
    specs = await asyncio.to_thread(file.to_specs)
    return await _deploy(call, specs, file.project, prune=call.flag("prune"))


@operation("PUT /v1/apps/{name}", "admin", Change, AppInput, dry_run="boolean", message="string")
async def put_app(call: Call) -> Change:
    """Create or change one app. It stays in its project."""
    try:
        name = check_name(call.name)
    except ValueError as error:
        raise Invalid(f"The app's name {error}.", "name") from None
    spec, old = (await call.body(AppInput)).to_spec(), call.leader.state.apps.get(name)
    try:
        return (await _deploy(call, {name: spec}, old.project if old else None)).apps[name]
    except Refusal as refusal:
        refusal.field = refusal.field and refusal.field.removeprefix(f"apps.{name}.")
        raise


async def _deploy(
    call: Call, specs: Mapping[str, AppSpec], project: str | None, *, prune: bool = False
) -> Changes:
    query, take_over = call.request.query, call.flag("take_over")
    for name in ("message", "commit"):
        if len(query.get(name, "")) > _MAX_MESSAGE:
            raise Invalid(f"The {name} has over {_MAX_MESSAGE} characters; shorten it.", name)
    origin = Origin(call.by, query.get("message"), query.get("commit"), project)
    await _check_sources(call, specs)
    lookups, drafts = await look_up_targets(specs.values()), Drafts()

    def command(state: ClusterState) -> Outcome[Changes]:
        applied = commands.apply(
            state, specs, lookups, prune=prune, project=project, take_over=take_over, drafts=drafts
        )
        return history.recording(state, applied, origin)

    if len(specs) > APPS_PER_STEP and not call.flag("dry_run"):
        copy = await call.leader.read(ClusterState.copy)
        await asyncio.to_thread(lambda: collect(command(copy)))  # This fills the drafts.
    changes = await change(call, command)
    if not call.flag("dry_run"):
        return changes
    apps = dict(changes.apps)
    for name, spec in specs.items():
        if (old := call.leader.state.apps.get(name)) and apps[name].fields:
            apps[name] = preview.with_values(apps[name], old, spec, project)
            if old.spec.source and spec.source and old.spec.source != spec.source:
                both = [
                    await call.leadership.sources.survey(s) for s in (old.spec.source, spec.source)
                ]
                files = await asyncio.to_thread(preview.changed_files, *(s.entries for s in both))
                apps[name] = apps[name].model_copy(update={"files": files})
    return Changes(apps=apps)


async def _check_sources(call: Call, specs: Mapping[str, AppSpec]) -> None:
    """A dry run needs none of the files themselves."""
    for source, name in {spec.source: name for name, spec in specs.items() if spec.source}.items():
        try:
            if not sources.is_source(source):
                raise BadSource("is a directory, which only `towpath apply` can send")
            if not call.flag("dry_run"):
                await call.leadership.sources.check(
                    source, call.leader.state.settings.max_source_size
                )
        except BadSource as error:
            raise Invalid(f"The source of {name} {error}.", f"apps.{name}.source") from None


@operation("GET /v1/deployments", "reader", Deployments)
async def list_deployments(call: Call) -> web.Response:
    """The last deployments, newest last."""
    return await call.long_reply(lambda state: Deployments(deployments=[*history.listed(state)]))


@operation("POST /v1/undo", "admin", Changes, Undo, dry_run="boolean")
async def undo(call: Call) -> Changes:
    """Return every app that a deployment changed."""
    asked = await call.body(Undo)
    before = await call.leader.read(
        lambda state: history.find_undo(state, asked.id, asked.project, call.by)
    )
    lookups = await look_up_targets(before.specs.values())
    return await change(call, lambda state: history.undo(state, before.id, lookups, call.by))


@operation("GET /v1/sources", "admin", SourceLimits)
async def source_limits(call: Call) -> SourceLimits:
    """How large a source may be."""
    return SourceLimits(max_size=call.leader.state.settings.max_source_size)


@operation("GET /v1/sources/{name}", "admin", Digests)
async def missing_blobs(call: Call) -> Digests:
    """The blobs of a source that the cluster lacks, as far as it knows the source."""
    missing = (await call.leadership.sources.survey(call.name)).missing
    return Digests(digests=missing[: sources.MAX_FILES])


@operation("POST /v1/blobs", "admin", Done)
async def add_blobs(call: Call) -> Done:
    """Store blobs, each of which follows its length."""
    try:
        blobs = await asyncio.to_thread(sources.unpack, await read(call.request))
    except BadSource as error:
        raise Invalid(f"The body {error}.") from None
    await call.leadership.sources.add(blobs)
    return Done()


@operation("POST /v1/nodes/{name}/blobs", "agent", str, Digests)
async def get_blobs(call: Call) -> web.Response:
    """The first 4 MiB of these blobs, for a node."""
    call.require_node(call.name)
    async with aclosing(call.leadership.sources.get((await call.body(Digests)).digests)) as batches:
        return web.Response(body=sources.pack(await anext(batches, [])))


@operation("GET /v1/secrets", "admin", Secrets)
async def list_secrets(call: Call) -> web.Response:
    """The names of the secrets, and the apps that use them."""
    return await call.long_reply(lambda state: Secrets(secrets=secret_values.listed(state)))


@operation("POST /v1/secrets", "admin", SecretsSet, NewSecrets)
async def set_secrets(call: Call) -> SecretsSet:
    """Set secrets, and roll out the apps that use them."""
    values = (await call.body(NewSecrets)).secrets
    return await call.leader.command(lambda state: secret_values.set_values(state, values, call.by))


@operation("DELETE /v1/secrets/{name}", "admin", Done)
async def delete_secret(call: Call) -> Done:
    """Delete a secret that nothing uses."""
    await call.leader.command(lambda state: secret_values.delete(state, call.name, call.by))
    return Done()


@operation("POST /v1/nodes/{name}/secrets", "agent", SecretValues)
async def get_secrets(call: Call) -> SecretValues:
    """The values that a node's assignment names. Only its own token gets them."""
    if call.node != call.name:
        raise Forbidden("Only a node's own token may read its secrets; no command shows a value.")
    return await call.leader.read(lambda state: secret_values.for_node(state, call.name))

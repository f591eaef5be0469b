"""Operations about nodes."""

from pydantic import ValidationError

from towpath.config.names import check_name
from towpath.controller.api.gate import bearer
from towpath.controller.api.operations import Call, M, Operations, parsed, read
from towpath.controller.nodes import heartbeats, membership
from towpath.controller.security import credentials
from towpath.controller.state.refusals import Invalid
from towpath.wire.api import Done
from towpath.wire.report import Receipt, Report
from towpath.wire.security import Credentials, Join

operation = Operations()


@operation("POST /v1/nodes/{name}/join", "agent", Credentials, Join)
async def join(call: Call) -> Credentials:
    """Get a node's own token and certificate. With that token, it renews the certificate."""
    name, token = _name(call), bearer(call.request)
    asked = await _parse(Join, await read(call.request))
    if call.node is None:
        admin = call.role == "admin"
        return await call.leader.command(lambda s: credentials.join(s, name, asked, by_admin=admin))
    call.require_node(name)
    return await call.leader.command(lambda state: credentials.renew(state, name, token))


@operation("POST /v1/nodes/{name}/report", "agent", Receipt, Report)
async def report(call: Call) -> Receipt:
    """An agent's report. The first one registers its node."""
    call.require_node(name := _name(call))
    leader, body = call.leader, await read(call.request)
    if (sent := heartbeats.recognize(leader.state, name, body)) is None:
        sent = await _parse(Report, body)
        leader.observe(lambda state: heartbeats.remember(state, name, body, sent))
    return await leader.receive(name, sent)


def _name(call: Call) -> str:
    try:
        return check_name(call.name)
    except ValueError as error:
        raise Invalid(f"The node's name {error}.", "name") from None


async def _parse(model: type[M], body: bytes) -> M:
    """Unlike what users send, an agent's body may have members that this release does not know."""
    try:
        return await parsed(model.model_validate_json, body)
    except ValidationError as error:
        first, kind = error.errors()[0], model.__name__.lower()
        field = ".".join(map(str, first["loc"]))
        raise Invalid(f"The {kind} is not valid at {field}: {first['msg']}.", field) from None


@operation("POST /v1/nodes/{name}/drain", "admin", Done, force="boolean")
async def drain(call: Call) -> Done:
    """Move a node's replicas elsewhere, and drain its proxy.

    With `force`, replicas leave even if they have nowhere to go.
    """
    force = call.flag("force")
    await call.leader.command(
        lambda state: membership.set_draining(state, call.name, True, force=force)
    )
    return Done()


@operation("POST /v1/nodes/{name}/undrain", "admin", Done)
async def undrain(call: Call) -> Done:
    """Take a node back into service."""
    await call.leader.command(lambda state: membership.set_draining(state, call.name, False))
    return Done()


@operation("POST /v1/nodes/{name}/reload", "admin", Done)
async def reload(call: Call) -> Done:
    """Replace the worker of a node's proxy."""
    await call.leader.command(lambda state: membership.reload_proxy(state, call.name))
    return Done()


@operation("DELETE /v1/nodes/{name}", "admin", Done)
async def forget(call: Call) -> Done:
    """Remove a node that has gone."""
    await call.leader.command(lambda state: membership.forget(state, call.name))
    return Done()

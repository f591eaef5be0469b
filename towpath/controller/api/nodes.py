"""Operations about nodes."""

from pydantic import ValidationError

from towpath.config.app import check_name
from towpath.controller.api.operations import MAX_BODY_BYTES, Call, Operations, parsed, read
from towpath.controller.nodes import membership
from towpath.controller.state.refusals import Invalid
from towpath.wire.api import Done
from towpath.wire.report import Receipt, Report

operation = Operations()


@operation("POST /v1/nodes/{name}/report", "agent", Receipt, Report)
async def report(call: Call) -> Receipt:
    """An agent's report. The first one registers its node."""
    try:
        name = check_name(call.name)
        body = await parsed(Report.model_validate_json, await read(call.request, MAX_BODY_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise Invalid(f"The report is not valid at {field}: {first['msg']}.", field) from None
    except ValueError as error:
        raise Invalid(f"The node's name {error}.", "name") from None
    return await call.leader.receive(name, body)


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

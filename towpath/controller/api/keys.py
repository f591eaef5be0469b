"""Operations about the one endpoint: its keys, its usage and its models."""

import secrets
import time

from aiohttp import web

from towpath.config.units import parse_long_duration
from towpath.controller.api.agents import ask_agents
from towpath.controller.api.operations import Call, Operations
from towpath.controller.publish.models import models
from towpath.controller.serving import keys, usage
from towpath.controller.serving.usage_history import MEASURES, usage_history
from towpath.controller.state.refusals import Invalid, TryAgain
from towpath.wire.api import UsageHistory
from towpath.wire.gateway import DAY_S, month_of
from towpath.wire.keys import (
    ChangedKey,
    CreatedKey,
    KeyChange,
    Keys,
    Models,
    NewKey,
    RevokedKey,
    Usage,
)
from towpath.wire.request_log import RequestPage, RequestQuery

operation = Operations()


@operation("GET /v1/keys", "admin", Keys)
async def list_keys(call: Call) -> web.Response:
    """Every key to the endpoint for models, without its secret."""
    warnings = await call.leadership.keys.warnings()
    return await call.long_reply(lambda state: Keys(keys=keys.listed(state), warnings=warnings))


@operation("POST /v1/keys", "admin", CreatedKey, NewKey)
async def create_key(call: Call) -> CreatedKey:
    """Make a key. Only this reply has its secret. From the first key on, the endpoint needs one."""
    wanted, secret = await call.body(NewKey), f"sk-tp-{secrets.token_hex(24)}"
    made = await call.leader.command(lambda state: keys.create(state, wanted, secret))
    return made.model_copy(update={"warnings": await _delivered(call) + made.warnings})


@operation("PATCH /v1/keys/{name}", "admin", ChangedKey, KeyChange)
async def update_key(call: Call) -> ChangedKey:
    """Change what a key allows. Its secret stays."""
    change = await call.body(KeyChange)
    key = await call.leader.command(lambda state: keys.update(state, call.name, change))
    return key.model_copy(update={"warnings": await _delivered(call) + key.warnings})


@operation("DELETE /v1/keys/{name}", "admin", RevokedKey)
async def revoke_key(call: Call) -> RevokedKey:
    """Revoke a key by its name."""
    await call.leader.command(lambda state: keys.revoke(state, call.name))
    return RevokedKey(warnings=await _delivered(call))


async def _delivered(call: Call) -> list[str]:
    """The change is stored, so the call must succeed even if this controller stops leading."""
    try:
        return await call.leadership.keys.deliver()
    except TryAgain:
        return ["the leader changed; `towpath key list` warns of nodes that lack this change"]


@operation("GET /v1/usage", "reader", Usage, since="string")
async def get_usage(call: Call) -> web.Response:
    """Requests and tokens by key and model: in all, or in a recent time such as 24h."""
    since_s = _since_s(call)
    return await call.long_reply(lambda state: usage.totals(state, since_s))


@operation(
    "GET /v1/usage/history", "reader", UsageHistory, since="string", by="string", measure="string"
)
async def get_usage_history(call: Call) -> web.Response:
    """Requests and tokens for each hour or day, by `model` or by `key`."""
    since_s, by = _since_s(call) or DAY_S, call.request.query.get("by", "model")
    if by not in ("key", "model"):
        raise Invalid("The parameter by takes key or model; correct it.", "by")
    if (measure := call.request.query.get("measure", "requests")) not in MEASURES:
        raise Invalid(
            "The parameter measure takes requests, tokens or cost; correct it.", "measure"
        )
    return await call.long_reply(lambda state: usage_history(state, since_s, by, measure))


@operation("POST /v1/requests", "reader", RequestPage, RequestQuery)
async def list_requests(call: Call) -> RequestPage:
    """The last requests for models, from every node, newest last."""
    query = await call.body(RequestQuery)
    answers = await ask_agents(call, "/v1/requests", RequestPage, query)
    # A node that did not answer keeps its cursor, so that no request is shown twice.
    found, cursor = [], {node: at for node, at in query.cursor.items() if node in answers}
    for page in filter(None, answers.values()):
        found += page.requests
        cursor |= page.cursor
    found.sort(key=lambda request: request.at)
    return RequestPage(
        requests=found[max(len(found) - query.limit, 0) :],
        cursor=cursor,
        unreachable=[node for node, page in answers.items() if page is None],
    )


def _since_s(call: Call) -> float | None:
    since, now = call.request.query.get("since"), time.time()
    if since in ("today", "month"):
        today = int(now // DAY_S)
        # A second is taken off, so that the period before is not reached by rounding.
        return max(now - (today if since == "today" else month_of(today)) * DAY_S - 1, 0.001)
    try:
        return None if since is None else parse_long_duration(since[:100])
    except ValueError as error:
        raise Invalid(f"The parameter since is wrong: {error}.", "since") from None


@operation("GET /v1/models", "reader", Models)
async def list_models(call: Call) -> web.Response:
    """Each model, its app, and where it is loaded."""
    admin = call.role == "admin"
    return await call.long_reply(lambda state: Models(models=models(state, with_output=admin)))

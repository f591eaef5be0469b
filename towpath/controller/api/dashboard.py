"""Operations that exist for the dashboard: what it needs to know, and the chat box's relay."""

from typing import Any, Literal

import aiohttp
from aiohttp import web
from pydantic import Field

from towpath.config.app import AppInput
from towpath.config.strict import Strict
from towpath.controller.api.operations import Call, Operations, Stream, json_response
from towpath.controller.nodes.reports import (
    node_report,
    silent,
)
from towpath.controller.serving import certificates
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import NodeRecord
from towpath.controller.state.refusals import Invalid, NotFound, TryAgain
from towpath.system.http import NOT_SENT, STREAM_TIMEOUT, send_once
from towpath.system.serving import stream_reply
from towpath.wire.api import Traffic
from towpath.wire.base import Wire
from towpath.wire.status import Certificates, ProxyState, Role

operation = Operations()

MAX_PLOTTED_APPS = 100
_NODES_TO_TRY = 3


class Identity(Wire):
    role: Role


class ModelEndpoint(Wire):
    route: str
    needs_key: bool


class ChatMessage(Strict):
    role: Literal["system", "user", "assistant"]
    content: str


class Chat(Strict):
    model: str
    messages: list[ChatMessage] = Field(min_length=1)


@operation("GET /v1/whoami", "reader", Identity)
async def whoami(call: Call) -> Identity:
    """The role of the caller's token."""
    return Identity(role=call.role)


@operation("GET /v1/endpoint", "reader", ModelEndpoint)
async def endpoint(call: Call) -> ModelEndpoint:
    """The route of the endpoint for models, and whether a request there needs a key."""
    return await call.leader.read(
        lambda state: ModelEndpoint(
            route=state.settings.gateway_route, needs_key=state.cluster.keys_required
        )
    )


@operation("GET /v1/certificates", "reader", Certificates)
async def list_certificates(call: Call) -> web.Response:
    """The certificates of users' hosts, and when they end."""
    return await call.long_reply(
        lambda state: Certificates(certificates=certificates.listed(state))
    )


@operation("GET /v1/defaults", "reader", dict[str, Any])
async def defaults(call: Call) -> web.Response:
    """The default of each field of a spec, written as the API writes specs."""
    return json_response(AppInput.model_construct())


@operation("GET /v1/traffic", "reader", Traffic, app="string")
async def traffic(call: Call) -> Traffic:
    """Requests and errors of the last five minutes, in all and for each app that is named."""
    apps = call.request.query.getall("app", [])
    if len(apps) > MAX_PLOTTED_APPS:
        raise Invalid(f"This takes at most {MAX_PLOTTED_APPS} apps; name fewer at once.", "app")
    return await call.leader.read(lambda state: call.leader.intake.traffic.recent(state, apps))


@operation("POST /v1/chat", "admin", Stream, Chat)
async def chat(call: Call) -> web.StreamResponse:
    """Stream a chat completion from any model, without a key. The reply is the endpoint's."""
    wanted, state = await call.body(Chat), call.leader.state
    if wanted.model not in state.models:
        raise NotFound(f"No app has the model {wanted.model[:256]!r}; `towpath models` lists them.")
    # The way leads through an agent, because a node's public port may be closed to the controller.
    for node in (await call.leader.read(_with_gateway))[:_NODES_TO_TRY]:
        try:
            async with call.controller.session.post(
                f"http://{node.agent_address}/v1/chat",
                json=wanted.model_dump() | {"stream": True},
                headers={"Authorization": f"Bearer {state.cluster.keys.peer}"},
                timeout=STREAM_TIMEOUT,
                allow_redirects=False,
                middlewares=[send_once],
            ) as reply:
                return await stream_reply(reply, call.request)
        except NOT_SENT:
            continue
        except aiohttp.ClientError:
            raise TryAgain(f"Node {node.name} broke off before it answered; try again.") from None
    raise TryAgain("No node with a gateway can be reached; try again, or see `towpath status`.")


def _with_gateway(state: ClusterState) -> list[NodeRecord]:
    return [
        node
        for name, node in sorted(state.nodes.items())
        if node.proxy is ProxyState.HEALTHY and not silent(state, name)
        if (report := node_report(state, name)) and report.gateway and report.gateway.pids
    ]

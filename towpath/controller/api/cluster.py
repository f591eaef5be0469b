"""Operations about the cluster as a whole: shutdown, tokens and logging."""

from towpath.controller import tokens
from towpath.controller.api.bodies import NewLogging, NewToken
from towpath.controller.api.operations import Call, Operations
from towpath.controller.nodes import shutdown
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Effects
from towpath.wire.api import Done, Tokens
from towpath.wire.assignment import Logging
from towpath.wire.security import Ca
from towpath.wire.status import ClientKey, TokenInfo

operation = Operations()


@operation("POST /v1/shutdown", "admin", Done)
async def shut_down(call: Call) -> Done:
    """Drain every proxy, then stop every replica. Specs are kept."""
    await call.leader.command(shutdown.shut_down)
    return Done()


@operation("POST /v1/resume", "admin", Done)
async def resume(call: Call) -> Done:
    """Start again after a shutdown."""
    await call.leader.command(shutdown.resume)
    return Done()


@operation("GET /v1/tokens", "admin", Tokens)
async def list_tokens(call: Call) -> Tokens:
    """The id and role of every token."""
    return Tokens(tokens=await call.leader.read(tokens.listed))


@operation("POST /v1/tokens", "admin", TokenInfo, NewToken)
async def create_token(call: Call) -> TokenInfo:
    """Make a token. Only this reply has it."""
    new = await call.body(NewToken)
    return await call.leader.command(lambda s: tokens.create(s, new.role, new.name, new.expires))


@operation("DELETE /v1/tokens/{name}", "admin", Done)
async def revoke_token(call: Call) -> Done:
    """Revoke a token by its id."""
    await call.leader.command(lambda state: tokens.revoke(state, call.name, call.controller.token))
    return Done()


@operation("GET /v1/client-key", "reader", ClientKey)
async def client_key(call: Call) -> ClientKey:
    """The key with which the Python client reserves slots and pins requests."""
    keys = call.leader.state.cluster.keys
    models_key = None if call.role == "reader" else keys.models
    return ClientKey(key=keys.client, models_key=models_key, ca=_ca(call))


@operation("GET /v1/ca", "reader", Ca)
async def get_ca(call: Call) -> Ca:
    """The certificate of the cluster's own CA."""
    return Ca(ca=_ca(call))


def _ca(call: Call) -> str:
    authority = call.leader.state.cluster.authority
    assert authority is not None  # A leader makes it before it serves.
    return authority.certificate


@operation("GET /v1/logging", "reader", Logging)
async def get_logging(call: Call) -> Logging:
    """The log level and format that override the daemons' own."""
    return await call.leader.read(lambda state: state.cluster.logging)


@operation("PUT /v1/logging", "admin", Logging, NewLogging)
async def put_logging(call: Call) -> Logging:
    """Set the log level and format of every daemon. An absent field resets it."""
    logging = Logging(**dict(await call.body(NewLogging)))

    def store(state: ClusterState) -> Effects:
        yield state.cluster.but(logging=logging)

    await call.leader.command(store)
    return logging

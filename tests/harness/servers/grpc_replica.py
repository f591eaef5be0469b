"""A gRPC replica for tests, which also serves replica.py's HTTP when it has a port for that.

Messages are raw bytes, so `channel.unary_unary("/test.Echo/Unary")` needs no stub:

    Unary         echoes
    ServerStream  `count` numbers (0: without end), `interval` seconds apart
    ClientStream  the number of bytes that it got
    Bidi          echoes each message
    Stats, Set    JSON, as /_stats and /_set

Metadata takes the place of the query: `delay`, `hold`, `count`, `interval`. The initial metadata
tells app, replica, node, version and peer, and returns what came in as `got-NAME`. It also has the
standard health service. The environment and the journal are those of replica.py.
"""

import asyncio
import json
import os
from contextlib import asynccontextmanager

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from replica import IDENTITY, live, record, serve_http


class Echo:
    def __init__(self, state):
        self.state = state

    @asynccontextmanager
    async def call(self, context):
        options = dict(context.invocation_metadata())
        with self.state.counted():
            record("post", id=options.get("x-request-id"))
            told = {name: str(value) for name, value in IDENTITY.items()} | {"peer": context.peer()}
            told |= {f"got-{name}": value for name, value in options.items()}
            await context.send_initial_metadata(tuple(told.items()))
            await self.state.linger(options)
            yield options

    async def unary(self, message, context):
        async with self.call(context):
            return message

    async def server_stream(self, _, context):
        async with self.call(context) as options:
            count, number = int(options.get("count", 0)), 0
            while not count or number < count:
                await context.write(b"%d" % number)
                number += 1
                await asyncio.sleep(float(options.get("interval", 0.05)))

    async def client_stream(self, messages, context):
        async with self.call(context):
            return b"%d" % sum([len(message) async for message in messages])

    async def bidi(self, messages, context):
        async with self.call(context):
            async for message in messages:
                await context.write(message)

    async def stats(self, *_):
        return json.dumps(self.state.stats()).encode()

    async def set(self, message, _):
        self.state.set(json.loads(message))
        return b"{}"


class Health(health_pb2_grpc.HealthServicer):
    def __init__(self, state):
        self.state = state

    async def Check(self, request, context):
        if request.service not in ("", "test.Echo"):
            await context.abort(grpc.StatusCode.NOT_FOUND, "no such service")
        status = "SERVING" if self.state.healthy else "NOT_SERVING"
        return health_pb2.HealthCheckResponse(status=status)


async def serve_grpc(state):
    echo = Echo(state)
    methods = {
        "Unary": grpc.unary_unary_rpc_method_handler(echo.unary),
        "ServerStream": grpc.unary_stream_rpc_method_handler(echo.server_stream),
        "ClientStream": grpc.stream_unary_rpc_method_handler(echo.client_stream),
        "Bidi": grpc.stream_stream_rpc_method_handler(echo.bidi),
        "Stats": grpc.unary_unary_rpc_method_handler(echo.stats),
        "Set": grpc.unary_unary_rpc_method_handler(echo.set),
    }
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("test.Echo", methods)],
        options=[("grpc.max_receive_message_length", -1), ("grpc.so_reuseport", 0)],
    )
    health_pb2_grpc.add_HealthServicer_to_server(Health(state), server)
    server.add_insecure_port(f"{os.environ['HOST']}:{os.environ['GRPC_PORT']}")
    await server.start()
    return server


if __name__ == "__main__":
    both = os.environ.get("PORT") not in (None, os.environ["GRPC_PORT"])
    asyncio.run(live(serve_grpc, *([serve_http] if both else [])))

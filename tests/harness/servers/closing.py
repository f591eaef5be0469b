"""A server that closes each connection just after its reply without announcing it, as
llama-server does after a stream."""

import asyncio
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

from towpath.wire.targets import Target


@asynccontextmanager
async def closing_replica(ip="127.0.0.1"):
    """It closes when the next request arrives, so a proxy that reuses the connection always loses
    the race. Requests must have no body."""
    replica = SimpleNamespace(id="closing", name="closing", answered=[], gate=asyncio.Event())
    replica.gate.set()

    async def converse(reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError):
            head = await reader.readuntil(b"\r\n\r\n")
            replica.answered.append(head.split()[0].decode())
            await replica.gate.wait()
            writer.write(
                b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n"
            )
            await reader.read(1)
        writer.close()

    async with await asyncio.start_server(converse, ip, 0) as server:
        replica.target = Target(ip=ip, port=server.sockets[0].getsockname()[1])
        yield replica

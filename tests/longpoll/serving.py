"""A publisher behind a real HTTP server, and a relay that can swallow what passes through it."""

import asyncio
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from towpath.longpoll.publisher import Publisher, PublisherClosed


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


class Server:
    def __init__(self):
        self.publisher = Publisher("cluster", 1)
        self.url = self.port = None
        self.polls = 0
        self.answer = None
        """If set, the status and body that every poll gets instead."""

    async def watch(self, request):
        self.polls += 1
        if self.answer:
            return web.Response(status=self.answer[0], text=self.answer[1])
        key, query = request.match_info["key"], request.query
        try:
            reply = await self.publisher.poll(
                key, query.get("cursor"), float(query.get("wait", 30)), "delta" in query
            )
        except PublisherClosed:
            return web.json_response({"error": "Not leading."}, status=503)
        return web.Response(body=reply, content_type="application/json")


@asynccontextmanager
async def serving(port=0):
    server, app = Server(), web.Application()
    app.router.add_get("/v1/watch/{key:.+}", server.watch)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    server.port = runner.addresses[0][1]
    server.url = f"http://127.0.0.1:{server.port}"
    try:
        yield server
    finally:
        server.publisher.close()
        await runner.cleanup()


class Relay:
    """A connection that has lost bytes stays open and silent, even after the relay is restored."""

    def __init__(self, port):
        self.swallowing = False
        self.swallowed = 0
        self._port = port
        self._writers = []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *error):
        self._server.close()
        for writer in self._writers:
            writer.close()

    async def _connect(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers += [writer, far_writer]
        await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))

    async def _pump(self, reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(65536):
                if self.swallowing:
                    self.swallowed += 1
                    return
                writer.write(data)
        writer.close()

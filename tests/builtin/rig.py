"""A built-in proxy and real servers behind it, on addresses of their own."""

import asyncio
import hashlib
import shlex
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

import aiohttp
from aiohttp import web

from towpath.builtin import BuiltinProxy
from towpath.config.settings import AgentSettings, ClusterSettings
from towpath.wire.assignment import ClusterKeys
from towpath.wire.proxy import ProxyOptions, ProxySetup, ServedGroup
from towpath.wire.targets import Target, TargetGroup

KEYS = ClusterKeys(peer="ab" * 16, client="cd" * 16)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


class Replica:
    """Describes each request in its reply. The last segment of the path can ask for more."""

    def __init__(self, name, ip, port, revision):
        self.name = name
        self.target = Target(ip=ip, port=port, revision=revision)
        self.seen = []
        self.received = 0
        self.release = asyncio.Event()
        self.hangs_up = False
        self.answer = None
        """If set, the handler of every request."""

    async def handle(self, request):
        self.seen.append(request)
        if self.hangs_up:
            request.transport.abort()
        if self.answer:
            return await self.answer(request)
        if request.path.endswith("/ws"):
            return await self._echo(request)
        if request.path.endswith("/events"):
            return await self._events(request)
        if request.path.endswith("/wait"):
            await self.release.wait()
        digest = hashlib.sha256()
        async for chunk in request.content.iter_any():
            self.received += len(chunk)
            digest.update(chunk)
        return web.json_response(
            {"name": self.name, "path": request.raw_path, "sha256": digest.hexdigest()}
        )

    async def _events(self, request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"first\n")
        await self.release.wait()
        await response.write(b"last\n")
        return response

    async def _echo(self, request):
        socket = web.WebSocketResponse(protocols=["chat"], max_msg_size=0)
        await socket.prepare(request)
        async for message in socket:
            if message.data == "bye":
                await socket.close(code=4001, message=b"as asked")
            elif message.type is aiohttp.WSMsgType.TEXT:
                await socket.send_str(message.data)
            else:
                await socket.send_bytes(message.data)
        return socket


class Rig:
    def __init__(self, loopback, directory, stack):
        self.ip = loopback.ip(1)
        self.url = f"http://{self.ip}:8000"
        self.peer_url = f"http://{self.ip}:7402"
        self.notified = 0
        self.directory = directory
        self.setup = ProxySetup(
            AgentSettings(node="n1", proxy="builtin"), directory, self.ip, 7402, self._notify
        )
        self.proxy = BuiltinProxy(self.setup)
        self.options = ProxyOptions(ClusterSettings(), KEYS, synced=True)
        self.routes = {}
        self.client = aiohttp.ClientSession(
            self.url, connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar()
        )
        self.client._retry_connection = False
        self._loopback = loopback
        self._stack = stack
        self._replicas = 0

    def _notify(self):
        self.notified += 1

    async def replica(self, name="r", *, revision=1, listening=True):
        self._replicas += 1
        replica = Replica(name, self._loopback.ip(1 + self._replicas), 30000, revision)
        if listening:
            server = web.Server(replica.handle, handler_cancellation=True, auto_decompress=False)
            runner = web.ServerRunner(server, shutdown_timeout=0.1)
            await runner.setup()
            self._stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, replica.target.ip, replica.target.port).start()
        return replica

    async def serve(self, *replicas, app="app", route="/app", avoid=(), home=None, **fields):
        targets = {replica.name: replica.target for replica in replicas}
        group = TargetGroup(
            app_name=app, protocol="http", route_prefix=route, targets=targets, **fields
        )
        self.routes[f"{app}/http"] = ServedGroup(group, frozenset(avoid), home)
        await self.proxy.sync(self.options, self.routes, {f"{app}/http"})

    async def remove(self, app="app"):
        del self.routes[f"{app}/http"]
        await self.proxy.sync(self.options, self.routes, {f"{app}/http"})

    async def configure(self, *, synced=True, draining=False, **settings):
        self.options = replace(
            self.options, settings=ClusterSettings(**settings), synced=synced, draining=draining
        )
        await self.proxy.sync(self.options, self.routes, set())

    async def ask(self, path="/app", method="GET", **options):
        """The response, with its body read."""
        response = await self.client.request(method, path, allow_redirects=False, **options)
        await response.read()
        return response

    def begin(self, *arguments, **options):
        return asyncio.create_task(self.ask(*arguments, **options))

    async def echo(self, *arguments, **options):
        response = await self.ask(*arguments, **options)
        assert response.status == 200
        return await response.json()

    @asynccontextmanager
    async def raw(self, request):
        reader, writer = await asyncio.open_connection(self.ip, 8000)
        try:
            writer.write(request)
            yield reader, writer
        finally:
            writer.close()

    async def sample_when(self, condition):
        async with asyncio.timeout(30):
            while not condition(sample := await self.proxy.sample()):
                await asyncio.sleep(0.005)
        return sample

    def log(self):
        lines = (self.directory / "access.log").read_text().splitlines()
        return [dict(field.split("=", 1) for field in shlex.split(line)) for line in lines]


@asynccontextmanager
async def rigged(loopback, directory):
    async with AsyncExitStack() as stack:
        rig = Rig(loopback, directory, stack)
        try:
            yield rig
        finally:
            await rig.client.close()
            await rig.proxy.stop(kill=True)

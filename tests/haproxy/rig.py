"""Real HAProxy processes and small in-process replicas, all on loopback."""

import asyncio
import os
import random
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

import aiohttp
from aiohttp import web

from towpath.config.settings import AgentSettings, ClusterSettings
from towpath.haproxy import HAProxy
from towpath.haproxy.admin import Admin
from towpath.haproxy.processes.program import find_program
from towpath.wire.assignment import ClusterKeys
from towpath.wire.proxy import ProxyOptions, ProxySetup, ServedGroup
from towpath.wire.targets import Target, TargetGroup

KEYS = ClusterKeys(peer="ab" * 16, client="cd" * 16)
BINARY = os.environ.get("TOWPATH_HAPROXY_BINARY", "haproxy")


def is_haproxy_2_6():
    return find_program(BINARY).version.startswith("2.6.")


def private_ip():
    pick = random.SystemRandom().randrange
    return f"127.{pick(64, 128)}.{pick(256)}.{pick(1, 255)}"


async def until(check, timeout_s=20):
    """Wait for `check`, plain or async, to give something true."""
    async with asyncio.timeout(timeout_s):
        while True:
            result = check()
            if result := (await result if asyncio.iscoroutine(result) else result):
                return result
            await asyncio.sleep(0.02)


async def more(outcomes, count):
    goal = len(outcomes) + count
    await until(lambda: len(outcomes) >= goal)


def route(app, replicas=(), *, protocol="http", avoid=(), home=None, reservations=None, **fields):
    fields.setdefault("route_prefix", f"/{app}")
    targets = {replica.id: replica.target for replica in replicas}
    group = TargetGroup(app_name=app, protocol=protocol, targets=targets, **fields)
    return ServedGroup(group, frozenset(avoid), home, reservations or {})


class Replica:
    """Echoes requests. `/wait` answers once the gate opens, and `/drop` closes unanswered."""

    def __init__(self, id_, **fields):
        self.id, self.fields = id_, fields
        self.gate = asyncio.Event()
        self.seen = []
        self.peers = set()
        self.running = self.peak = 0

    async def start(self, ip=None):
        # On a shared address, another test's server could take the port of a killed replica.
        ip = ip or private_ip()
        self.runner = web.ServerRunner(
            web.Server(self.handle, access_log=None), shutdown_timeout=0.1
        )
        await self.runner.setup()
        await web.TCPSite(self.runner, ip, 0, backlog=1024).start()
        self.target = Target(ip=ip, port=self.runner.addresses[0][1], **self.fields)
        self.address = self.target.address
        return self

    async def stop(self):
        self.gate.set()
        await self.runner.cleanup()

    async def kill(self):
        """Refuse connections and break those that are open, as a killed process does."""
        for site in self.runner.sites:
            await site.stop()
        for connection in self.runner.server.connections:
            if connection.transport:
                connection.transport.abort()

    async def revive(self):
        await web.TCPSite(self.runner, self.target.ip, self.target.port).start()

    @property
    def connections(self):
        return len(self.runner.server.connections)

    async def handle(self, request):
        self.seen.append(request.raw_path)
        self.peers.add(request.protocol.peername)
        self.running += 1
        self.peak = max(self.peak, self.running)
        try:
            return await self.answer(request)
        finally:
            self.running -= 1

    async def answer(self, request):
        if request.path == "/ws":
            websocket = web.WebSocketResponse()
            await websocket.prepare(request)
            async for message in websocket:
                await websocket.send_str(message.data)
            return websocket
        if request.path == "/events":
            stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await stream.prepare(request)
            await stream.write(b"first\n")
            if "cut" in request.query:
                request.transport.close()
                return stream
            await self.gate.wait()
            await stream.write(b"last\n")
            return stream
        size = sum([len(chunk) async for chunk in request.content.iter_any()])
        if request.path == "/wait":
            await self.gate.wait()
        if request.path == "/brief":
            await asyncio.sleep(0.01)
        if request.path == "/large":
            return web.Response(body=bytes(100_000))
        if request.path == "/drop":
            request.transport.close()
        headers = {
            name.lower(): ", ".join(request.headers.getall(name)) for name in request.headers
        }
        echo = {"replica": self.id, "path": request.raw_path, "headers": headers, "size": size}
        return web.json_response(echo, status=500 if request.path == "/fail" else 200)


class Node:
    """One proxy, driven as an agent would drive it."""

    def __init__(self, directory, session, settings=None, **agent):
        self.ip, self.session, self.directory = private_ip(), session, directory
        self.options = ProxyOptions(ClusterSettings(**settings or {}), KEYS, synced=True)
        self.routes = {}
        self.notified = asyncio.Event()
        self.url, self.peer, self.grpc = (
            f"http://{self.ip}:18000",
            f"{self.ip}:17402",
            f"{self.ip}:19000",
        )
        self.agent = {
            "node": "n1",
            "spare_backends": 8,
            "threads": 2,
            "haproxy_binary": BINARY,
            "http_port": 18000,
            "grpc_port": 19000,
            "https_port": 18443,
            "grpc_tls_port": 19443,
        } | agent
        self.proxy = self.new_proxy()
        self.admin = Admin(directory)

    def new_proxy(self, **agent):
        settings = AgentSettings(**self.agent | agent)
        return HAProxy(ProxySetup(settings, self.directory, self.ip, 17402, self.notified.set))

    async def restart_agent(self, **agent):
        await self.proxy.detach()
        self.proxy = self.new_proxy(**agent)
        return await self.proxy.adopt()

    async def serve(self, *routes, without=(), **options):
        changed = {f"{r.group.app_name}/{r.group.protocol}": r for r in routes}
        self.routes = {key: r for key, r in (self.routes | changed).items() if key not in without}
        self.options = replace(self.options, **options)
        await self.proxy.sync(self.options, self.routes, {*changed, *without})

    async def fetch(self, path, method="GET", *, base=None, **arguments):
        async with self.session.request(method, (base or self.url) + path, **arguments) as response:
            await response.read()
            return response

    async def echo(self, path, method="GET", **arguments):
        response = await self.fetch(path, method, **arguments)
        assert response.status == 200, await response.text()
        return await response.json()

    async def status(self, path, method="GET", **arguments):
        return (await self.fetch(path, method, **arguments)).status

    def begin(self, path, method="POST", **arguments):
        return asyncio.create_task(self.fetch(path, method, **arguments))

    async def sampled(self, check):
        async def look():
            sample = await self.proxy.sample()
            return sample if check(sample) else None

        return await until(look)

    async def waiting(self, key, count):
        await self.sampled(lambda s: (s.groups[key].waiting if key in s.groups else 0) == count)

    async def is_down(self, replica):
        (rows,) = await self.admin.ask(["show stat -1 4 -1"])
        return any(f",{replica.id}," in row and ",DOWN" in row for row in rows.splitlines())

    def raw(self, text):
        """A connection that has sent these bytes."""
        connection = socket.create_connection((self.ip, 18000), timeout=10)
        connection.sendall(text.encode())
        return connection


@asynccontextmanager
async def load(node, path, clients=4) -> AsyncIterator[list]:
    """POSTs, which no one retries, until the block ends. Yields what each came to."""
    outcomes, done = [], False

    async def client(keep_alive):
        connector = aiohttp.TCPConnector(force_close=not keep_alive)
        async with aiohttp.ClientSession(connector=connector) as session:
            for _ in range(100_000):
                if done:
                    return
                try:
                    async with session.post(node.url + path, data=b"x") as response:
                        await response.read()
                        outcomes.append(response.status)
                except aiohttp.ClientError as error:
                    outcomes.append(repr(error))

    tasks = [asyncio.create_task(client(number % 4)) for number in range(clients)]
    try:
        await until(lambda: outcomes)
        yield outcomes
    finally:
        done = True
        await asyncio.gather(*tasks)

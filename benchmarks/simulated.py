"""Simulated agents and subscribers. They speak the real API, and run no proxy and no replica.

Thousands share one process and the controller's cores, so they do the least HTTP that works, and
read only the cursor from the feeds that they merely acknowledge.
"""

import asyncio
import json
import random
import re
import time
import zlib
from collections.abc import Callable
from contextlib import suppress

from tests.harness.cluster import Cluster

PEER_PORT = 17402
_CURSOR = re.compile(rb'"cursor": ?"([^"]+)"')
_LENGTH = re.compile(rb"(?i)content-length: (\d+)")
_BROKEN = (OSError, asyncio.IncompleteReadError, RuntimeError)  # uvloop's, for a closed socket.
_HEAD_BYTES = 1000


class Link:
    """One kept connection, which is made again until a request gets a 200."""

    def __init__(self, address: str, token: str) -> None:
        self._host, _, self._port = address.partition(":")
        self._headers = f"HTTP/1.1\r\nhost: {address}\r\nauthorization: Bearer {token}\r\n"
        self._headers += "accept-encoding: gzip\r\n"
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self.received = 0
        """Bytes of the last reply, with its headers."""

    async def ask(self, line: str, body: bytes = b"", keep: int | None = None) -> bytes:
        """The reply's body, or its first `keep` bytes."""
        request = f"{line} {self._headers}content-length: {len(body)}\r\n\r\n".encode() + body
        while True:
            with suppress(*_BROKEN):
                self._streams = self._streams or await asyncio.open_connection(
                    self._host, self._port
                )
                reader, writer = self._streams
                writer.write(request)
                head = await reader.readuntil(b"\r\n\r\n")
                length = int(_LENGTH.findall(head)[0])
                kept = await reader.readexactly(min(length, keep or length))
                left = length - len(kept)
                while left:
                    left -= len(await reader.read(left) or await reader.readexactly(left))
                if head.startswith(b"HTTP/1.1 200"):
                    self.received = len(head) + length
                    packed = b"Content-Encoding: gzip" in head
                    return zlib.decompressobj(31).decompress(kept, keep or 0) if packed else kept
            self.close()
            await asyncio.sleep(random.uniform(0.25, 1))

    async def poll(self, key: str, cursor: str) -> str:
        line = f"GET /v1/watch/{key}?delta=1&wait=30&cursor={cursor}"
        return cursor_of(await self.ask(line, keep=_HEAD_BYTES))

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
        self._streams = None


def cursor_of(reply: bytes) -> str:
    return _CURSOR.findall(reply[:_HEAD_BYTES])[0].decode()


def link_to(cluster: Cluster) -> Link:
    return Link(cluster.controller.settings["listen"], cluster.token)


class _Healthy(asyncio.Protocol):
    def connection_made(self, transport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._transport.write(b"HTTP/1.1 200 OK\r\ncontent-length: 7\r\n\r\nsuccess")


class Agent:
    """It has a real agent's three polls, reports as often, and answers checks of its proxy."""

    def __init__(self, cluster: Cluster, number: int) -> None:
        self.name, self._cluster = f"s{number}", cluster
        self._ip = f"127.255.{number // 250}.{number % 250 + 1}"
        self.applied, self.applied_at = "", 0.0
        self.replicas: dict[str, dict] = {}
        self.news = asyncio.Event()

    async def run(self) -> None:
        loop, links = asyncio.get_running_loop(), [link_to(self._cluster) for _ in range(4)]
        proxy = await loop.create_server(_Healthy, self._ip, PEER_PORT)
        try:
            await asyncio.gather(
                self._report(links[0]),
                self._obey(links[1]),
                self._follow(links[2], "TARGET_GROUPS", self._apply),
                self._follow(links[3], "NODES", lambda cursor: None),
            )
        finally:
            for each in (proxy, *links):
                each.close()

    def _apply(self, cursor: str) -> None:
        if cursor != self.applied:
            self.applied, self.applied_at = cursor, time.perf_counter()
            self.news.set()

    @staticmethod
    async def _follow(link: Link, key: str, take: Callable[[str], None]) -> None:
        cursor = ""
        while True:
            take(cursor := await link.poll(key, cursor))

    async def _obey(self, link: Link) -> None:
        cursor = ""
        while True:
            reply = await link.ask(f"GET /v1/watch/ASSIGNMENT/{self.name}?cursor={cursor}")
            cursor = cursor_of(reply)
            if assignment := json.loads(reply).get("value"):
                for name, order in assignment["run"].items():
                    facts = {key: order[key] for key in ("app", "revision", "ports")}
                    self.replicas.setdefault(name, {**facts, "phase": "healthy", "pid": 1})
                self.news.set()

    async def _report(self, link: Link) -> None:
        ports = {"public_ports": {"http": 8000}, "agent_port": 7401, "peer_port": PEER_PORT}
        facts = {"agent_id": self.name, "address": self._ip, "public_ip": self._ip, **ports}
        report = {
            "cluster": None,
            "session": "1",
            "sequence": 0,
            "facts": facts,
            "proxy": {"pid": 1},
        }
        while True:
            self.news.clear()
            report |= {"applied": self.applied, "saved": self.applied, "replicas": self.replicas}
            report["sequence"] += 1
            await link.ask(f"POST /v1/nodes/{self.name}/report", json.dumps(report).encode())
            with suppress(TimeoutError):
                async with asyncio.timeout(2 * random.uniform(0.9, 1)):
                    await self.news.wait()


class Fleet:
    """Agents that run for the length of an `async with` block."""

    def __init__(self, cluster: Cluster, count: int) -> None:
        self.agents = [Agent(cluster, number) for number in range(count)]
        self._cluster = cluster

    async def __aenter__(self) -> "Fleet":
        self._tasks = [asyncio.create_task(agent.run()) for agent in self.agents]
        link = link_to(self._cluster)
        while (await link.ask("GET /v1/watch/PROXIES")).count(b'"node"') < len(self.agents):
            await asyncio.sleep(0.25)
        link.close()
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

"""Simulated agents and subscribers. They speak the real API, and run no replica.

Thousands share one process and the controller's cores, so they do the least HTTP that works, and
read only the cursor from the feeds that they merely acknowledge. Their reports are a real agent's.
"""

import asyncio
import json
import random
import re
import ssl
import time
import zlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from ipaddress import IPv4Network
from itertools import islice

from tests.harness.cluster import Cluster
from towpath.wire.gateway import GatewayReport
from towpath.wire.report import PROTOCOL, NodeFacts, ProxyReport, ReplicaReport, Report

PEER_PORT, REPORT_INTERVAL_S, WAIT_S = 17402, 2, 30
LOOPBACK, BEYOND_LOOPBACK = IPv4Network("127.255.0.0/16"), IPv4Network("10.78.0.0/16")
_CURSOR = re.compile(rb'"cursor": ?"([^"]+)"')
_LENGTH = re.compile(rb"(?i)content-length: (\d+)")
_BROKEN = (OSError, asyncio.IncompleteReadError, RuntimeError)  # uvloop's, for a closed socket.
_HEAD_BYTES = 1000
_JOINS_PER_S, _QUIET_S = 100, 3

# One process makes all agents' handshakes. P-384, which some systems prefer, costs four times more.
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
_TLS.check_hostname, _TLS.verify_mode = False, ssl.CERT_NONE
_TLS.set_ecdh_curve("prime256v1")


class Link:
    """One kept connection, which is made again until a request gets a 200."""

    def __init__(self, address: str, token: str, tls: ssl.SSLContext | None = None) -> None:
        self._address, self._tls, self.token = address, tls, token
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self.received = 0
        """Bytes of the last reply, with its headers."""

    async def ask(self, line: str, body: bytes = b"", keep: int | None = None) -> bytes:
        """The reply's body, or its first `keep` bytes."""
        request = (
            f"{line} HTTP/1.1\r\nhost: {self._address}\r\nauthorization: Bearer {self.token}\r\n"
            f"accept-encoding: gzip\r\ncontent-length: {len(body)}\r\n\r\n"
        ).encode() + body
        while True:
            with suppress(*_BROKEN):
                self._streams = self._streams or await asyncio.open_connection(
                    *self._address.split(":"), ssl=self._tls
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
                assert not head.startswith(b"HTTP/1.1 4"), f"{line}: {kept!r}"
            self.close()
            await asyncio.sleep(random.uniform(0.25, 1))

    async def poll(self, key: str, cursor: str) -> str:
        line = f"GET /v1/watch/{key}?delta=1&wait={WAIT_S}&cursor={cursor}"
        return cursor_of(await self.ask(line, keep=_HEAD_BYTES))

    async def changes(self, key: str, cursor: str, wait_s: float) -> tuple[str, list[dict]]:
        """The next cursor, with the patches that lead there or the whole document."""
        line = f"GET /v1/watch/{key}?delta=1&wait={wait_s:g}&cursor={cursor}"
        reply = json.loads(await self.ask(line))
        return reply["cursor"], [reply["value"]] if "value" in reply else reply.get("patches", [])

    def close(self) -> None:
        if self._streams:
            self._streams[1].transport.abort()
        self._streams = None


def cursor_of(reply: bytes) -> str:
    return _CURSOR.findall(reply[:_HEAD_BYTES])[0].decode()


def link_to(cluster: Cluster) -> Link:
    tls = _TLS if cluster.network else None
    return Link(cluster.controller.settings["listen"], cluster.token, tls)


class Agent:
    """It joins, has a real agent's three polls, and reports as often."""

    def __init__(self, fleet: "Fleet", number: int) -> None:
        self.name, self._fleet, ip = f"s{number}", fleet, str(fleet.addresses[number + 1])
        self._facts = NodeFacts(
            agent_id=self.name,
            address=ip,
            public_ip=ip,
            public_ports={"http": 8000},
            agent_port=7401,
            peer_port=PEER_PORT,
            cpus=16,
            memory=2**36,
            protocol=PROTOCOL,
        )
        self.applied, self.applied_at = "", 0.0
        self.replicas: dict[str, ReplicaReport] = {}
        self.news, self.reports = asyncio.Event(), 1
        self.news.set()
        self._links = [link_to(fleet.cluster) for _ in range(4)]

    async def join(self) -> str:
        """Returns its certificate."""
        asked = json.dumps({"agent_id": self.name, "cluster": None}).encode()
        given = json.loads(await self._links[0].ask(f"POST /v1/nodes/{self.name}/join", asked))
        for link in self._links:
            link.token = given["token"]
        await self._links[0].ask(f"POST /v1/nodes/{self.name}/report", self.report(1))
        return given["certificate"]

    async def run(self) -> None:
        reports, assignment, groups, nodes = self._links
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._report(reports))
                if self._fleet.one_poll:
                    await self._obey(assignment, WAIT_S / 3)
                tasks.create_task(self._follow(groups, "TARGET_GROUPS", self.apply))
                tasks.create_task(self._follow(nodes, "NODES", lambda cursor: None))
                await self._obey(assignment, WAIT_S)
        finally:
            for link in self._links:
                link.close()

    def apply(self, cursor: str) -> None:
        if cursor != self.applied:
            self.applied, self.applied_at = cursor, time.perf_counter()
            self.news.set()

    def report(self, sequence: int) -> bytes:
        report = Report.model_construct(
            cluster=None,
            session="1",
            sequence=sequence,
            acknowledged=sequence - 1,
            facts=self._facts,
            applied=self.applied,
            saved=self.applied,
            proxy=ProxyReport(pid=1),
            gateway=GatewayReport(),
            replicas=self.replicas,
            static_targets=self._fleet.static_targets,
        )
        return report.model_dump_json().encode()

    @staticmethod
    async def _follow(link: Link, key: str, take: Callable[[str], None]) -> None:
        cursor = ""
        while True:
            take(cursor := await link.poll(key, cursor))

    async def _obey(self, link: Link, wait_s: float) -> None:
        """A replica is healthy as soon as it is assigned, and stops as soon as it is told to."""
        cursor = ""
        while True:
            cursor, patches = await link.changes(f"ASSIGNMENT/{self.name}", cursor, wait_s)
            for patch in patches:
                for name, order in patch.get("run", {}).items():
                    if order and name not in self.replicas:
                        facts = {key: order[key] for key in ("app", "revision", "ports")}
                        self.replicas[name] = ReplicaReport(**facts, phase="healthy", pid=1)
                if "stop" in patch:
                    self.replicas = {n: r for n, r in self.replicas.items() if r.phase != "stopped"}
                    for name in patch["stop"]:
                        self.replicas[name] = _STOPPED
                self.news.set()

    async def _report(self, link: Link) -> None:
        body = self.report(1)
        while True:
            self.reports = sequence = self.reports + 1
            if self.news.is_set():
                self.news.clear()
                body = self.report(sequence)
            else:  # This is much quicker than to encode it again.
                body = body.replace(_numbers(sequence - 1), _numbers(sequence), 1)
            await link.ask(f"POST /v1/nodes/{self.name}/report", body)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._fleet.interval_s * random.uniform(0.95, 1.05)):
                    await self.news.wait()


_STOPPED = ReplicaReport(app="unknown", revision=0, phase="stopped", ports={})


def _numbers(sequence: int) -> bytes:
    return b'"sequence":%d,"acknowledged":%d,' % (sequence, sequence - 1)


class Fleet:
    """Agents that run for the length of an `async with` block.

    In a cluster with a network they are beyond loopback, so all their connections have TLS.

    With `one_poll`, an agent needs two connections in place of four. It polls only its assignment,
    three times as often, and takes the cursor of its routes from a poll that all share, once they
    have stopped changing.
    """

    def __init__(self, cluster: Cluster, count: int, *, one_poll: bool = False) -> None:
        self.cluster, self.one_poll = cluster, one_poll
        self.addresses = BEYOND_LOOPBACK if cluster.network else LOOPBACK
        self.interval_s: float = REPORT_INTERVAL_S
        self.static_targets: dict[str, str] = {}
        self.agents = [Agent(self, number) for number in range(count)]
        self._tasks = asyncio.TaskGroup()
        self._running: list[asyncio.Task] = []

    async def __aenter__(self) -> "Fleet":
        await self._tasks.__aenter__()
        if network := self.cluster.network:
            network.hub.ip(f"route replace local {self.addresses} dev lo")
            self.cluster.controller.host.ip(
                f"route replace {self.addresses} via {network.hub.address}"
            )
        first, *others = self.agents
        certificate = await first.join()
        self._start(first.run())
        self._start_proxy(certificate)
        waiting = iter(others)

        async def join(agent: Agent) -> None:
            await agent.join()
            self._start(agent.run())

        while some := list(islice(waiting, _JOINS_PER_S // 4)):
            await asyncio.gather(*map(join, some), asyncio.sleep(0.25))
        link = link_to(self.cluster)
        while (await link.ask("GET /v1/watch/PROXIES")).count(b'"node"') < len(self.agents):
            await asyncio.sleep(0.25)
        self._start(self._follow_groups(link))
        return self

    async def __aexit__(self, *failure: object) -> None:
        for task in self._running:
            task.cancel()
        await self._tasks.__aexit__(*failure)

    def _start_proxy(self, certificate: str) -> None:
        """One HAProxy answers the checks of all nodes, however busy this process is."""
        pem, config = (self.cluster.directory / f"simulated.{kind}" for kind in ("pem", "cfg"))
        pem.write_text(certificate)
        if self.cluster.network:  # No address is checked, so one certificate does for all.
            binds = [f"0.0.0.0:{PEER_PORT} ssl crt {pem}"]
        else:
            binds = [f"{self.addresses[n + 1]}:{PEER_PORT}" for n in range(len(self.agents))]
        lines = ["global", "nbthread 1", f"maxconn {len(self.agents) + 1000}", "frontend checks"]
        lines += ["mode http", "timeout client 10m", *(f"bind {bind}" for bind in binds)]
        lines += ["http-request return content-type text/plain string success"]
        config.write_text("\n".join(lines) + "\n")
        self.cluster.spawn("simulated", "haproxy", "-f", config)

    def _start(self, work: Awaitable[None]) -> None:
        self._running.append(self._tasks.create_task(work))

    async def _follow_groups(self, link: Link) -> None:
        """Every static target counts as tried and reachable."""
        cursor = ""
        while True:
            cursor, patches = await link.changes("TARGET_GROUPS", cursor, _QUIET_S)
            tried = {
                key.partition("/")[0]: address
                for patch in patches
                for key, group in patch.items()
                for address in (group or {}).get("targets", ())
                if ":" in address
            }
            self.static_targets |= tried
            for agent in self.agents:
                if self.one_poll and not patches:
                    agent.apply(cursor)
                if tried:
                    agent.news.set()

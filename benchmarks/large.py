"""How quickly the controller answers while it applies thousands of apps, and afterwards."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

import uvloop

from benchmarks.figure import Figure
from benchmarks.simulated import Fleet, Link, link_to
from tests.harness.cluster import Cluster
from tests.harness.etcd import Etcd

AGENTS, ROUNDS, PAUSE_S = 20, 3, 0.02
_REPORT = {
    "cluster": None,
    "session": "1",
    "sequence": 1,
    "facts": {
        "agent_id": "s0",
        "address": "127.255.0.1",
        "public_ip": "127.255.0.1",
        "public_ports": {"http": 8000},
        "agent_port": 7401,
        "peer_port": 17402,
    },
    "proxy": {"pid": 1},
}
"""The first report of the first simulated agent. Sent again, it is answered and changes nothing."""
PROBES = [
    ("GET /healthz", b""),
    ("GET /v1/status?app=probe", b""),
    ("GET /v1/watch/TARGET_GROUPS/probe", b""),
    ("POST /v1/nodes/s0/report", json.dumps(_REPORT).encode()),
]


@dataclass
class Times:
    answers_ms: list[float] = field(default_factory=list)
    status_ms: list[float] = field(default_factory=list)
    puts_s: list[float] = field(default_factory=list)
    apply_s: float = 0
    new_terms: int = 0


async def _seconds(link: Link, line: str, body: bytes = b"") -> float:
    began = time.perf_counter()
    await link.ask(line, body, keep=1000)
    return time.perf_counter() - began


async def _probe(link: Link, line: str, body: bytes, times: Times) -> None:
    while True:
        times.answers_ms.append(await _seconds(link, line, body) * 1000)
        await asyncio.sleep(PAUSE_S)


async def _change(link: Link, times: Times) -> None:
    while True:
        times.puts_s.append(await _seconds(link, "PUT /v1/apps/probe", _probe_app(times.puts_s)))
        await asyncio.sleep(0.25)


def _probe_app(earlier: list[float]) -> bytes:
    return json.dumps({"targets": ["127.0.0.1:9"], "stop_timeout": len(earlier)}).encode()


async def _watch_status(link: Link) -> None:
    cursor = ""
    while True:
        cursor = await link.poll("STATUS", cursor)


async def _term(link: Link) -> int:
    return json.loads(await link.ask("GET /v1/watch/TARGET_GROUPS/probe"))["term"]


def _app_file(count: int) -> bytes:
    """With the app `probe` there are `count` apps. Every other one has a replica to place."""
    kinds = [{"command": "serve --port $PORT"}, {"targets": ["127.0.0.1:9"]}]
    return json.dumps({"apps": {f"app{n}": kinds[n % 2] for n in range(count - 1)}}).encode()


async def _measure(cluster: Cluster, count: int) -> Times:
    times, body = Times(), _app_file(count)
    link, watcher, writer, *probers = links = [link_to(cluster) for _ in range(3 + len(PROBES))]
    async with Fleet(cluster, AGENTS) as fleet, asyncio.TaskGroup() as group:
        await link.ask("PUT /v1/apps/probe", _probe_app([]))
        term = await _term(link)
        others = [_watch_status(watcher), _change(writer, times)]
        others += [_probe(each, *probe, times) for each, probe in zip(probers, PROBES, strict=True)]
        tasks = [group.create_task(each) for each in others]
        times.apply_s = await _seconds(link, "POST /v1/apply", body)
        while b'"settled":false' in await link.ask("GET /v1/status"):
            await asyncio.sleep(0.5)
        started = sum(len(agent.replicas) for agent in fleet.agents)
        assert started == count // 2, f"{started} replicas were started"
        for path in ("/metrics", "/v1/backup", "/v1/apps"):
            await _seconds(link, f"GET {path}")
        for _ in range(ROUNDS):
            times.status_ms.append(await _seconds(link, "GET /v1/status") * 1000)
        times.new_terms = int(await _term(link) != term)
        for task in tasks:
            task.cancel()
    for each in links:
        each.close()
    return times


def _times(store: str, count: int) -> Times:
    with ExitStack() as stack:
        cluster, settings = stack.enter_context(Cluster(quick=False)), {}
        if store == "etcd":
            settings["store"] = stack.enter_context(Etcd(cluster.directory / "etcd")).store()
        return uvloop.run(_measure(cluster.start(nodes=0, **settings), count))


def run() -> Iterator[Figure]:
    for store in ("SQLite", "etcd"):
        for count in (5_000, 10_000):
            times, case = _times(store, count), f"{count:,} apps on {store}"
            yield Figure(f"{case}: the slowest answer", "ms", [max(times.answers_ms)], at_most=250)
            yield Figure("The status of all apps", "ms", times.status_ms, at_most=250)
            yield Figure("The apply", "s", [times.apply_s])
            yield Figure("The slowest PUT, which waits its turn", "s", [max(times.puts_s)])
            yield Figure("Changes of leader", "", [times.new_terms], at_most=0)

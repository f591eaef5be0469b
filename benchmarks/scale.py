"""The controller with a hundred and with a thousand simulated agents."""

import asyncio
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import psutil
import uvloop

from benchmarks.figure import Figure
from benchmarks.measure import cpu_percent, memory_mib
from benchmarks.simulated import Fleet, Link, link_to
from tests.harness.cluster import Cluster

ROUNDS, REPLICAS_PER_APP, REPLICAS_PER_AGENT = 3, 100, 10


@dataclass
class Costs:
    deploy_s: list[float] = field(default_factory=list)
    cpu: list[float] = field(default_factory=list)
    memory: list[float] = field(default_factory=list)
    change_s: list[float] = field(default_factory=list)
    restart_s: list[float] = field(default_factory=list)


async def _settled(link: Link, apps: list[str]) -> None:
    """An app is settled only when every agent has reported its last change as applied."""
    async with asyncio.timeout(120):
        for app in apps:
            while not json.loads(await link.ask(f"GET /v1/status?app={app}"))["apps"][app][
                "settled"
            ]:
                await asyncio.sleep(0.1)


async def _measure(cluster: Cluster, agents: int) -> Costs:
    costs, link = Costs(), link_to(cluster)
    apps = [f"app{n}" for n in range(agents * REPLICAS_PER_AGENT // REPLICAS_PER_APP)]
    specs = {name: {"command": "serve", "replicas": REPLICAS_PER_APP} for name in apps}
    async with Fleet(cluster, agents) as fleet:
        began = time.perf_counter()
        await link.ask("POST /v1/apply", json.dumps({"apps": specs}).encode())
        await _settled(link, apps)
        costs.deploy_s.append(time.perf_counter() - began)
        await asyncio.sleep(3)
        controller = [psutil.Process(cluster.controller.pid)]
        for _ in range(ROUNDS):
            costs.cpu.append(await asyncio.to_thread(cpu_percent, controller, 6))
            costs.memory.append(memory_mib(controller))
        for turn in range(ROUNDS):
            began = time.perf_counter()
            await link.ask(f"PUT /v1/apps/new{turn}", b'{"targets": ["127.0.0.1:9"]}')
            await _settled(link, [f"new{turn}"])
            costs.change_s.append(max(agent.applied_at for agent in fleet.agents) - began)
            await asyncio.sleep(2)
        for _ in range(ROUNDS):
            began = time.perf_counter()
            cluster.controller.restart(kill=True, wait=False)
            await _settled(link, apps[:1])
            costs.restart_s.append(time.perf_counter() - began)
            await asyncio.sleep(3)
        started = sum(len(agent.replicas) for agent in fleet.agents)
        assert started == agents * REPLICAS_PER_AGENT, f"{started} replicas were started"
    link.close()
    return costs


def _costs(agents: int) -> Costs:
    with Cluster(quick=False) as cluster:
        return uvloop.run(_measure(cluster.start(nodes=0), agents))


def run() -> Iterator[Figure]:
    small, large = _costs(100), _costs(1000)
    for work, unit, name, most in [
        ("At rest", "% of a core", "cpu", 50),
        ("At rest", "MiB", "memory", 500),
        ("A PUT reaches every agent", "s", "change_s", 1),
        ("Killed, until every agent has confirmed the new start", "s", "restart_s", 10),
        ("Starting every replica", "s", "deploy_s", None),
    ]:
        ours, base = getattr(large, name), getattr(small, name)
        if most:
            yield Figure(work, unit, ours, at_most=most)
        yield Figure("Its growth" if most else work, unit, ours, "A tenth", base, at_most=10)

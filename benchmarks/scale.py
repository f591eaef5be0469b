"""The controller with a hundred, a thousand and five thousand simulated agents, over TLS.

It needs root, for the network namespaces that put the agents beyond loopback.
"""

import asyncio
import json
import resource
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field

import psutil
import uvloop

from benchmarks.figure import Figure
from benchmarks.support.measure import cpu_percent, memory_mib
from benchmarks.support.simulated import REPORT_INTERVAL_S, Fleet, Link, link_to
from tests.harness.cluster import Cluster
from tests.harness.netns import Network
from towpath.controller.daemon import API_SHARE_OF_FILES
from towpath.controller.nodes.membership import MAX_NODES

ROUNDS, REPLICAS_PER_APP, REPLICAS_PER_AGENT = 3, 100, 10
AT_REST_S = 10
"""The rounds together span a long poll's wait."""
_PATIENT = {
    "report_interval": 10,
    "node_timeout": 60,
    "proxy_check_interval": 10,
    "proxy_start_timeout": 60,
}
"""The largest cluster is built with rare reports and long deadlines, so that it takes minutes less.
At rest its agents report every 2 s, and its proxies are checked as often as by default."""


@dataclass
class Costs:
    deploy_s: list[float] = field(default_factory=list)
    cpu: list[float] = field(default_factory=list)
    memory: list[float] = field(default_factory=list)
    reports_per_s: list[float] = field(default_factory=list)
    change_s: list[float] = field(default_factory=list)
    restart_s: list[float] = field(default_factory=list)


async def _settled(link: Link, apps: list[str]) -> None:
    """An app is settled only when every agent has reported its last change as applied."""
    async with asyncio.timeout(300):
        for app in apps:
            while not json.loads(await link.ask(f"GET /v1/status?app={app}"))["apps"][app][
                "settled"
            ]:
                await asyncio.sleep(0.1)


async def _start_replicas(link: Link, agents: int) -> list[str]:
    apps = [f"app{n}" for n in range(agents * REPLICAS_PER_AGENT // REPLICAS_PER_APP)]
    specs = {name: {"command": "serve", "replicas": REPLICAS_PER_APP} for name in apps}
    await link.ask("POST /v1/apply", json.dumps({"apps": specs}).encode())
    await _settled(link, apps)
    return apps


async def _rest(fleet: Fleet, link: Link, costs: Costs, seconds: float) -> None:
    """A figure counts only if the controller kept up, so that nothing at all happened."""
    await asyncio.sleep(3)
    controller, events = (
        [psutil.Process(fleet.cluster.controller.pid)],
        await link.poll("EVENTS", ""),
    )
    reports = sum(agent.reports for agent in fleet.agents)
    for _ in range(ROUNDS):
        costs.cpu.append(await asyncio.to_thread(cpu_percent, controller, seconds))
        costs.memory.append(memory_mib(controller))
    reports = sum(agent.reports for agent in fleet.agents) - reports
    costs.reports_per_s.append(reports / (ROUNDS * seconds))
    assert await link.poll("EVENTS", "") == events, "the cluster was not at rest"


async def _only_at_rest(cluster: Cluster, agents: int) -> Costs:
    costs, link = Costs(), link_to(cluster)
    fleet = Fleet(cluster, agents, one_poll=_lacks_files(agents))
    fleet.interval_s = _PATIENT["report_interval"]
    async with fleet:
        await _start_replicas(link, agents)
        fleet.interval_s = REPORT_INTERVAL_S
        await asyncio.sleep(_PATIENT["report_interval"])
        await _rest(fleet, link, costs, AT_REST_S)
    link.close()
    return costs


def _lacks_files(agents: int) -> bool:
    """Whether the controller may not keep four connections for each agent."""
    return 4 * agents >= API_SHARE_OF_FILES * resource.getrlimit(resource.RLIMIT_NOFILE)[1]


async def _measure(cluster: Cluster, agents: int) -> Costs:
    costs, link = Costs(), link_to(cluster)
    async with Fleet(cluster, agents) as fleet:
        began = time.perf_counter()
        apps = await _start_replicas(link, agents)
        costs.deploy_s.append(time.perf_counter() - began)
        await _rest(fleet, link, costs, AT_REST_S / 3)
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


def _costs(
    measure: Callable[[Cluster, int], Awaitable[Costs]], agents: int, **settings: float
) -> Costs:
    with Network() as network, Cluster(quick=False, network=network) as cluster:
        return uvloop.run(measure(cluster.start(nodes=0, **settings), agents))


def run() -> Iterator[Figure]:
    small, large = _costs(_measure, 100), _costs(_measure, 1000)
    for work, unit, name, most in [
        ("1,000 nodes at rest", "% of a core", "cpu", 50),
        ("Memory with 1,000 nodes", "MiB", "memory", 500),
        ("A change reaches 1,000 nodes", "s", "change_s", 1),
        ("A restart, until 1,000 nodes have confirmed it", "s", "restart_s", 10),
        ("Starting 10,000 replicas", "s", "deploy_s", None),
    ]:
        ours, base = getattr(large, name), getattr(small, name)
        if most:
            yield Figure(work, unit, ours, at_most=most)
        yield Figure(work, unit, ours, "A tenth", base, at_most=10)
    full = _costs(_only_at_rest, MAX_NODES, **_PATIENT)
    work = f"{MAX_NODES:,} nodes at rest" + ", on two connections each" * _lacks_files(MAX_NODES)
    # The controller cannot use much over one core, so only its reports show whether it keeps up.
    yield Figure(work, "% of a core", full.cpu)
    yield Figure(
        "Their reports",
        "a second",
        full.reports_per_s,
        at_least=0.95 * MAX_NODES / REPORT_INTERVAL_S,
    )
    yield Figure(f"Memory with {MAX_NODES:,} nodes", "MiB", full.memory)

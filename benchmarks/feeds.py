"""One change among many targets, sent to many subscribers."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import psutil
import uvloop

from benchmarks.figure import Figure
from benchmarks.support.measure import memory_mib
from benchmarks.support.simulated import Fleet, Link, link_to
from tests.harness.cluster import Cluster

ROUNDS, TARGETS, SUBSCRIBERS, CROWD = 9, 1000, 1000, 10_000
KEY = "TARGET_GROUPS"
_QUIET_S = 1


async def _to_the_last_ms(links: list[Link], cursor: str, change: Callable[[], Awaitable]) -> float:
    polls = asyncio.gather(*(link.poll(KEY, cursor) for link in links))
    await asyncio.sleep(_QUIET_S * len(links) / SUBSCRIBERS)
    began = time.perf_counter()
    await asyncio.gather(change(), polls)
    return (time.perf_counter() - began) * 1000


async def _measure(cluster: Cluster) -> list[Figure]:
    bare_ip = cluster.new_address()
    cluster.spawn("bare", sys.executable, Path(__file__).parent / "support/bare_feed.py", bare_ip)
    bare, *bare_links = (Link(f"{bare_ip}:8080", cluster.token) for _ in range(SUBSCRIBERS + 1))
    own, *links = (link_to(cluster) for _ in range(CROWD + 1))
    await bare.ask("POST /")
    async with Fleet(cluster, 20) as fleet:
        await asyncio.to_thread(cluster.deploy, "big", {"command": "serve", "replicas": TARGETS})
        agent = fleet.agents[0]
        name, healthy = next(iter(agent.replicas.items()))
        unhealthy = healthy.model_copy(update={"phase": "unhealthy"})

        async def flip() -> None:
            agent.replicas[name] = unhealthy if agent.replicas[name] is healthy else healthy
            agent.news.set()

        ours, theirs, sizes = [], [], []
        for _ in range(ROUNDS):
            ours.append(await _to_the_last_ms(links[:SUBSCRIBERS], await own.poll(KEY, ""), flip))
            theirs.append(await _to_the_last_ms(bare_links, "", lambda: bare.ask("POST /")))
            sizes.append(links[0].received)
        crowd_ms = await _to_the_last_ms(links, await own.poll(KEY, ""), flip)
        cursor = await own.poll(KEY, "")
        waiting = asyncio.gather(*(link.poll(KEY, cursor) for link in links))
        await asyncio.sleep(5 * _QUIET_S)
        memory = memory_mib([psutil.Process(cluster.controller.pid)])
        await asyncio.gather(flip(), waiting)
    for link in (bare, own, *bare_links, *links):
        link.close()
    work = "One change among 1,000 targets to the last of 1,000 subscribers"
    return [
        Figure(work, "ms", ours, "Bare aiohttp", theirs, at_most=1.5),
        Figure("Its reply, with headers", "bytes", sizes, at_most=1000),
        Figure("One change to the last of 10,000", "ms", [crowd_ms]),
        Figure("The controller, with 10,000 waiting", "MiB", [memory], at_most=300),
    ]


def run() -> Iterator[Figure]:
    with Cluster(quick=False) as cluster:
        yield from uvloop.run(_measure(cluster.start(nodes=0)))

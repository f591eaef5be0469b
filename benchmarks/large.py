"""How quickly the controller answers while it applies thousands of apps, and afterwards."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

import uvloop

from benchmarks.figure import Figure
from benchmarks.support.simulated import Fleet, Link, link_to
from tests.harness.cluster import Cluster
from tests.harness.etcd import Etcd
from towpath.config.app import MAX_APPS

AGENTS, ROUNDS, PAUSE_S = 20, 3, 0.02
SLEEPERS, TURN_S = 40, 0.25
"""These apps are woken in turn, so that no quarter of a second goes without a wake."""
_SLEEPER = {"command": "serve", "replicas": {"min": 0, "max": 1, "idle_after": 1}}
_SLEEPERS = {f"sleeper{n}": _SLEEPER for n in range(SLEEPERS)}


@dataclass
class Times:
    answers_ms: list[float] = field(default_factory=list)
    status_ms: list[float] = field(default_factory=list)
    puts_s: list[float] = field(default_factory=list)
    wakes_s: list[float] = field(default_factory=list)
    apply_s: float = 0
    settle_s: float = 0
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
        await asyncio.sleep(TURN_S)


async def _until_targets(link: Link, app: str, count: int) -> None:
    cursor = ""
    while True:
        reply = json.loads(await link.ask(f"GET /v1/watch/TARGET_GROUPS/{app}?cursor={cursor}"))
        if "value" in reply and len(reply["value"][f"{app}/http"]["targets"]) == count:
            return
        cursor = reply["cursor"]


async def _wake(link: Link, app: str, first_in_s: float, times: Times) -> None:
    """From the call until the app's replica is a published target. It starts in no time."""
    await asyncio.sleep(first_in_s)
    while True:
        began = time.perf_counter()
        await link.ask(f"POST /v1/apps/{app}/wake")
        await _until_targets(link, app, 1)
        times.wakes_s.append(time.perf_counter() - began)
        await asyncio.sleep(began + SLEEPERS * TURN_S - time.perf_counter())
        await _until_targets(link, app, 0)


def _probe_app(earlier: list[float]) -> bytes:
    return json.dumps({"targets": ["127.0.0.1:9"], "stop_timeout": len(earlier)}).encode()


async def _watch_status(link: Link) -> None:
    cursor = ""
    while True:
        cursor = await link.poll("STATUS", cursor)


async def _term(link: Link) -> int:
    return json.loads(await link.ask("GET /v1/watch/TARGET_GROUPS/probe"))["term"]


def _app_file(count: int) -> bytes:
    """With the app `probe` there are `count` apps. Every other new one has a replica to place."""
    kinds = [{"command": "serve --port $PORT"}, {"targets": ["127.0.0.1:9"]}]
    new = {f"app{n}": kinds[n % 2] for n in range(count - SLEEPERS - 1)}
    return json.dumps({"apps": new | _SLEEPERS}).encode()


async def _put_sleepers_to_sleep(link: Link) -> None:
    await link.ask("POST /v1/apply", json.dumps({"apps": _SLEEPERS}).encode())
    while True:
        apps = json.loads(await link.ask("GET /v1/status"))["apps"]
        if all(apps[name]["settled"] and not apps[name]["replicas"] for name in _SLEEPERS):
            return
        await asyncio.sleep(TURN_S)


async def _settled(link: Link, count: int) -> None:
    """Each new app has been seen settled. The others never all are, since they keep changing."""
    waiting = {f"app{n}" for n in range(count - SLEEPERS - 1)}
    last = f"GET /v1/status?app=app{len(waiting) - 1}"
    while not json.loads(await link.ask(last))["apps"].popitem()[1]["settled"]:
        await asyncio.sleep(TURN_S)
    while waiting:
        apps = json.loads(await link.ask("GET /v1/status"))["apps"]
        waiting = {name for name in waiting if not apps[name]["settled"]}


async def _measure(cluster: Cluster, count: int) -> Times:
    times, body, links = Times(), _app_file(count), []

    def new_link() -> Link:
        links.append(link_to(cluster))
        return links[-1]

    link = new_link()
    async with Fleet(cluster, AGENTS) as fleet, asyncio.TaskGroup() as group:
        await link.ask("PUT /v1/apps/probe", _probe_app([]))
        await _put_sleepers_to_sleep(link)
        term = await _term(link)
        probes = [
            ("GET /healthz", b""),
            ("GET /v1/status?app=probe", b""),
            ("GET /v1/watch/TARGET_GROUPS/probe", b""),
            # The first report of this agent is answered when sent again, and changes nothing.
            ("POST /v1/nodes/s0/report", fleet.agents[0].report(1)),
        ]
        others = [_watch_status(new_link()), _change(new_link(), times)]
        others += [_probe(new_link(), *probe, times) for probe in probes]
        others += [_wake(new_link(), app, n * TURN_S, times) for n, app in enumerate(_SLEEPERS)]
        tasks, began = [group.create_task(each) for each in others], time.perf_counter()
        times.apply_s = await _seconds(link, "POST /v1/apply", body)
        await _settled(link, count)
        times.settle_s = time.perf_counter() - began
        for path in ("/metrics", "/v1/backup", "/v1/apps"):
            reply = await asyncio.to_thread(cluster.api, "GET", path, timeout_s=120)
            assert reply.status == 200, path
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
        times = _times(store, MAX_APPS)
        yield Figure(f"{store}: the slowest answer", "ms", [max(times.answers_ms)], at_most=250)
        yield Figure(f"{store}: the slowest PUT", "s", [max(times.puts_s)], at_most=1)
        yield Figure(f"{store}: the slowest wake", "s", [max(times.wakes_s)], at_most=1)
        yield Figure(f"{store}: the whole status", "ms", times.status_ms, at_most=250)
        yield Figure(f"{store}: the apply", "s", [times.apply_s])
        yield Figure(f"{store}: until all have settled", "s", [times.settle_s])
        yield Figure(f"{store}: changes of leader", "", [times.new_terms], at_most=0)

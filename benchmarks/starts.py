"""Starting Towpath, starting a replica, holding requests, and doing nothing."""

import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil

from benchmarks.figure import Figure
from benchmarks.support.measure import MIB, cpu_percent, memory_mib, seconds_of, until, until_served
from tests.harness.cluster import Cluster

ROUNDS = 7
HELLO = Path(__file__).parents[1] / "examples" / "hello" / "apps.yaml"
STAMP = [sys.executable, "-I", "-S", str(Path(__file__).parent / "support/stamp_server.py")]
HELD = 1000


def _up_s() -> float:
    with Cluster(quick=False) as cluster:
        ip = cluster.new_address()
        flags = ["--listen", f"{ip}:7400", "--address", ip]
        up = partial(cluster.spawn_cli, "up", HELLO, *flags)
        return seconds_of(up, partial(until_served, f"http://{ip}:8000/hello", 0.005))


def _first_request_ms(cluster: Cluster, name: str) -> float:
    cluster.put(name, {"command": STAMP})
    until_served(f"{cluster.node.url}/{name}", 0.001)
    waited_s = float(cluster.node.get(f"/{name}").text)
    cluster.delete(name)
    return waited_s * 1000


def _hold_ms(cluster: Cluster, turn: int) -> float:
    ip = cluster.new_address()
    start = partial(cluster.spawn, f"alone{turn}", *STAMP, env={"HOST": ip, "PORT": "8080"})
    alone_s = seconds_of(start, partial(until_served, f"http://{ip}:8080", 0.001))
    cluster.wait(lambda: cluster.app("cold")["state"] == "IDLE", "the app to stop")
    began = time.perf_counter()
    assert cluster.node.get("/cold").status == 200
    return (time.perf_counter() - began - alone_s) * 1000


def _held_cpu(cluster: Cluster, ours: list[psutil.Process]) -> list[float]:
    cluster.put("never", {"command": ["sleep", "600"], "replicas": {"min": 0, "max": 1}})
    until(lambda: "never" in cluster.node.get("/-/routes").text)
    with ExitStack() as stack:
        for _ in range(HELD):
            client = stack.enter_context(socket.create_connection((cluster.node.address, 8000)))
            client.sendall(b"GET /never HTTP/1.1\r\nhost: x\r\n\r\n")
        cluster.wait(lambda: cluster.app("never")["waiting"] == HELD, "all to be held")
        return [cpu_percent(ours, 3) for _ in range(3)]


def run() -> Iterator[Figure]:
    yield Figure(
        "`towpath up` to the first 200", "s", [_up_s() for _ in range(ROUNDS)], at_most=1.5
    )
    with Cluster(quick=False) as cluster:
        cluster.start().deploy("one", {"command": STAMP})
        daemons = (cluster.controller, cluster.node)
        ours = [*(psutil.Process(each.pid) for each in daemons), *cluster.node.haproxy()]
        time.sleep(3)
        cpu = [cpu_percent(ours, 10) for _ in range(3)]
        yield Figure("Controller, agent and HAProxy, idle", "MiB", [memory_mib(ours)], at_most=130)
        shared_once = sum(process.memory_full_info().pss for process in ours) / MIB
        yield Figure("The same, with shared pages divided (PSS)", "MiB", [shared_once])
        yield Figure("Their CPU, idle", "% of a core", cpu, at_most=1)

        waits = [_first_request_ms(cluster, f"app{turn}") for turn in range(ROUNDS)]
        yield Figure("A replica listening to its first request", "ms", waits, at_most=50)
        idling = {"min": 0, "max": 1, "idle_after": "500ms"}
        cluster.deploy("cold", {"command": STAMP, "replicas": idling})
        holds = [_hold_ms(cluster, turn) for turn in range(ROUNDS)]
        yield Figure("From zero, beyond the command's own start", "ms", holds, at_most=100)
        yield Figure("1,000 held requests", "% of a core", _held_cpu(cluster, ours), at_most=10)

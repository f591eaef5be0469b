"""What Towpath adds when two models take turns on one GPU, which is a fake one here."""

import subprocess
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.figure import Figure
from benchmarks.support.measure import seconds_of, until_served
from tests.harness import web
from tests.harness.cluster import Cluster
from tests.harness.gpus import GIB, SLEEP, FakeGpus

ROUNDS = 9
IDLE_S = 2
"""After this long without a request, a replica is not in use and may be evicted at once."""


def _bare_swaps_s(cluster: Cluster, gpus: FakeGpus) -> tuple[float, float]:
    """A stop and a start, and a sleep and a wake, each up to the first reply, with no Towpath."""
    spec, ip = gpus.app(GIB), cluster.new_address()
    own = {"HOST": ip, "PORT": "8080", "TOWPATH_APP": "bare", "CUDA_VISIBLE_DEVICES": ""}
    url, servers = f"http://{ip}:8080", []

    def start() -> None:
        servers.append(subprocess.Popen(spec["command"], env=cluster.env | spec["env"] | own))
        until_served(url, 0.002)

    def stop() -> None:
        servers[-1].terminate()
        servers[-1].wait()

    start()
    restart_s = seconds_of(stop, start)
    paths = ("/sleep", "/wake_up", "/")
    wake_s = seconds_of(*(partial(web.request, "POST", url + path) for path in paths))
    stop()
    return restart_s, wake_s


def _swap_s(cluster: Cluster, app: str) -> float:
    time.sleep(IDLE_S)
    assert not cluster.replicas(app), f"{app} is loaded, so this would be no swap"
    began = time.perf_counter()
    assert cluster.node.get(f"/{app}").status == 200
    return time.perf_counter() - began


def run() -> Iterator[Figure]:
    kinds = (("stop and start", {}), ("sleep and wake", {"sleep": SLEEP}))
    for index, (kind, fields) in enumerate(kinds):
        with Cluster(quick=False) as cluster:
            gpus = FakeGpus(cluster.directory / "gpus", {"0": 24 * GIB})
            cluster.start(nodes=0).add_node(env=gpus.env, gpu_vendor="nvidia")
            spec = gpus.app(20 * GIB, replicas={"min": 0, "max": 1}, min_healthy=0, **fields)
            cluster.apply({"a": spec, "b": spec})
            time.sleep(IDLE_S)
            assert cluster.node.get("/b").status == 200
            added_ms = [
                (_swap_s(cluster, "ab"[turn % 2]) - _bare_swaps_s(cluster, gpus)[index]) * 1000
                for turn in range(ROUNDS)
            ]
            assert not gpus.journal("out of memory", "request while asleep")
            yield Figure(f"A swap, beyond the servers' own {kind}", "ms", added_ms, at_most=150)

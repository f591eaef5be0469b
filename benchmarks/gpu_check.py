"""Checks discovery, measuring, eviction and sleep on a real NVIDIA GPU of at least 16 GiB.

Run `python -m benchmarks.gpu_check` on a machine whose GPU 0 is idle. The servers are stand-ins
that allocate real memory, and exit if it is not free.
"""

import subprocess
import time
from statistics import median

from tests.harness.cluster import Cluster
from tests.harness.gpus import GIB, GPU_REPLICA, SLEEP, FakeGpus
from tests.harness.traffic.load import Load

MIB = 2**20
CONTEXT = GIB
"""Room for what CUDA takes for each process, beside its allocations."""
ON_DEMAND = {"replicas": {"min": 0, "max": 1}, "min_healthy": 0, "min_uptime": "1s"}


def _device(cluster: Cluster) -> dict:
    return cluster.node.status()["devices"]["0"]


def _app(servers: FakeGpus, declared: int, size: int | None = None, **fields: object) -> dict:
    env = {"REAL_GPU": 1, "SIZE": size or declared - CONTEXT}
    return servers.app(declared, env=env, **fields)


def _check_discovery(cluster: Cluster) -> None:
    query = "--query-gpu=name,memory.total,memory.reserved,driver_version"
    command = ["nvidia-smi", "--id=0", query, "--format=csv,noheader,nounits"]
    name, total, reserved, driver = subprocess.check_output(command, text=True).split(", ")
    device = _device(cluster)
    print(f"{device['name']}, {device['memory'] // MIB} MiB, driver {driver.strip()}")
    assert (device["name"], device["foreign"]) == (name, 0)
    assert abs(device["memory"] // MIB - (int(total) - int(reserved))) <= 2


def _check_measuring(cluster: Cluster, servers: FakeGpus) -> None:
    own = {"HOST": cluster.new_address(), "PORT": "8080", "TOWPATH_APP": "other"}
    env = _app(servers, GIB, 4 * GIB)["env"] | own | {"CUDA_VISIBLE_DEVICES": "0"}
    other = cluster.spawn("other", *GPU_REPLICA, env=env)
    cluster.apply({"greedy": _app(servers, 2 * GIB, 3 * GIB), "honest": _app(servers, 3 * GIB)})
    cluster.wait(lambda: _device(cluster)["used"] > 9 * GIB, "a measurement")
    cluster.wait(lambda: _device(cluster)["foreign"] > 4 * GIB, "the other program to show")
    print(cluster.cli("status").stdout)
    device = _device(cluster)
    measured = {each["app"]: each["measured"] for each in device["replicas"].values()}
    for size, allocated in (
        (device["foreign"], 4),
        (measured["greedy"], 3),
        (measured["honest"], 2),
    ):
        assert 0 <= size - allocated * GIB <= CONTEXT
    assert cluster.app("greedy")["warnings"] and not cluster.app("honest")["warnings"]
    other.kill()
    cluster.delete("greedy", "honest")
    cluster.wait(lambda: _device(cluster)["foreign"] == 0, "the device to be free")


def _check_swaps(cluster: Cluster, servers: FakeGpus, kind: str, spec: dict) -> int:
    """Two apps of which one fits take turns, first idle and then busy. Returns their starts."""
    starts = len(servers.journal("start"))
    cluster.apply({"a": spec, "b": spec})
    assert cluster.node.get("/b").status == 200
    took_s = []
    for app in "ababab":
        time.sleep(2)
        began = time.perf_counter()
        assert cluster.node.get(f"/{app}").status == 200
        took_s.append(time.perf_counter() - began)
    with Load(cluster.urls, "/a") as a, Load(cluster.urls, "/b") as b:
        time.sleep(15)
    assert not a.failures and not b.failures and not servers.journal("out of memory")
    cluster.delete("a", "b")
    starts = len(servers.journal("start")) - starts
    print(f"{kind}: {median(took_s):.2f} s a swap, {starts} starts, no failed request")
    return starts


def main() -> None:
    with Cluster(quick=False) as cluster:
        servers = FakeGpus(cluster.directory / "servers", {})  # Only its journal is used.
        cluster.start()
        _check_discovery(cluster)
        _check_measuring(cluster, servers)
        whole = _device(cluster)["memory"]
        large = _app(servers, whole - 2 * CONTEXT, **ON_DEMAND)
        assert _check_swaps(cluster, servers, "stop and start", large) > 6
        sleeper = large | {"sleep": SLEEP | {"gpu_memory": CONTEXT}}
        assert _check_swaps(cluster, servers, "sleep and wake", sleeper) == 2
        # This one says that it keeps nothing while asleep, though its CUDA context stays.
        careless = _app(servers, whole, sleep=SLEEP, **ON_DEMAND)
        assert _check_swaps(cluster, servers, "undeclared remainder", careless) > 6
    print("All checks passed.")


if __name__ == "__main__":
    main()

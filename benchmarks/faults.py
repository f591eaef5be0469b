"""How long each fault lasts, with default settings."""

import signal
import time
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.figure import Figure
from benchmarks.support.measure import until, until_served
from tests.harness.apps import http_app
from tests.harness.cluster import Cluster
from tests.harness.etcd import Etcd
from tests.harness.netns import Network
from tests.harness.processes import alive, send
from tests.harness.traffic.load import Load

ROUNDS = 3
_WATCH_S = 6.5


def _last_lost_s(url: str, fault: Callable[[], object]) -> float:
    """From the fault to the start of the last request that got no answer."""
    with Load(url, "/a", workers=16, connections=["fresh"], timeout_s=0.25) as load:
        began = time.time()
        fault()
        time.sleep(_WATCH_S)
    return max(outcome.started for outcome in load.failures) - began


def _haproxy_killed_s(cluster: Cluster) -> float:
    time.sleep(2)
    processes = cluster.node.haproxy()
    began = time.perf_counter()
    send(processes, signal.SIGKILL)
    until(lambda: not any(alive(process.pid) for process in processes))
    until_served(f"{cluster.node.url}/a", 0.002)
    return time.perf_counter() - began


def _replica_frozen_s(cluster: Cluster) -> float:
    cluster.settle("a")
    replica = next(each for each in cluster.replicas("a") if each.node is not cluster.node)
    seconds = _last_lost_s(cluster.node.url, partial(replica.signal, signal.SIGSTOP))
    replica.signal(signal.SIGCONT)
    return seconds


def _node_cut_off_s(cluster: Cluster, network: Network) -> float:
    with Load(cluster.node.url, "/a") as load:
        until(lambda: len(load.answered("node")) == len(cluster.nodes), 0.05)
    seconds = _last_lost_s(cluster.node.url, partial(network.isolate, cluster.nodes["n3"].host))
    network.heal()
    return seconds


def _new_leader_s(cluster: Cluster, end: signal.Signals) -> float:
    def roles() -> list[str | None]:
        return [each.api("GET", "/healthz").json.get("status") for each in cluster.controllers]

    cluster.wait(lambda: all(roles()) and "leader" in roles(), "every controller to be ready")
    leader = cluster.controllers[roles().index("leader")]
    other = next(each for each in cluster.controllers if each is not leader)
    put = partial(other.api, "PUT", "/v1/apps/a")
    began = time.perf_counter()
    leader.stop(end)
    until(lambda: put(json={"command": f"serve {began}"}).status == 200, 0.02)
    seconds = time.perf_counter() - began
    leader.start()
    return seconds


def run() -> Iterator[Figure]:
    with Network() as network, Cluster(quick=False, network=network) as cluster:
        cluster.start(nodes=3).deploy("a", http_app(replicas=3))
        frozen = [_replica_frozen_s(cluster) for _ in range(ROUNDS)]
        cluster.settle("a")
        cluster.controller.stop()
        killed = [_haproxy_killed_s(cluster) for _ in range(ROUNDS)]
        cut = [_node_cut_off_s(cluster, network) for _ in range(ROUNDS)]
    yield Figure("HAProxy killed to serving again, no controller", "s", killed, at_most=0.5)
    yield Figure("Replica frozen to its last new request", "s", frozen, at_most=5)
    yield Figure("Node cut off to its last request, no controller", "s", cut, at_most=3)

    with Cluster(quick=False) as cluster, Etcd(cluster.directory / "etcd", members=3) as etcd:
        cluster.start(nodes=0, controllers=3, store=etcd.store())
        for work, end, most in (("killed", signal.SIGKILL, 10), ("stopped", signal.SIGTERM, 2)):
            times = [_new_leader_s(cluster, end) for _ in range(ROUNDS)]
            yield Figure(f"Leader {work} to the next stored change", "s", times, at_most=most)

"""The controller's metrics. Gauges are read from the state at each scrape, so none goes stale."""

import time
from collections import Counter as Tally
from collections.abc import Iterable, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest

from towpath.controller.loop.editor import JournalEntry
from towpath.controller.loop.endpoint_metrics import Histograms, endpoint_metrics
from towpath.controller.nodes.reports import (
    silent,
)
from towpath.controller.publish.gpus import devices
from towpath.controller.publish.status import status
from towpath.controller.runs.jobs import job_state
from towpath.controller.serving import certificates
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.lifecycle import Life
from towpath.controller.state.records import AppRecord, EventRecord, NodeRecord, ReplicaRecord
from towpath.controller.workloads.evictions import EVICT
from towpath.wire.status import ProxyState

_QUICK_S = (0.001, 0.005, 0.02, 0.1, 0.5, 2, 10)
_SLOW_S = (0.1, 0.5, 2, 5, 15, 30, 60, 180, 600, 1800)
_REMEMBERED_POSITIONS = 1024


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self.reconcile = self._histogram("reconcile", "Time to decide in one step.", _QUICK_S)
        self._applied = self._histogram(
            "publish_to_applied", "From publishing a change to a node's report of it.", _QUICK_S
        )
        self._replica_start = self._histogram(
            "replica_start", "From placing a replica to its first passed check.", _SLOW_S
        )
        self._proxy_shutdown = self._histogram(
            "proxy_shutdown", "Time that a proxy spent draining.", _SLOW_S
        )
        self.store_failures = Counter(
            "towpath_store_failures", "Steps that could not be stored.", registry=self._registry
        )
        self._published_at: dict[int, float] = {}
        self._start_s: dict[str, float] = {}
        self._evictions = Tally[str]()

    def _histogram(self, name: str, meaning: str, buckets: Iterable[float]) -> Histogram:
        return Histogram(
            f"towpath_{name}_seconds", meaning, buckets=tuple(buckets), registry=self._registry
        )

    def begin_leadership(self) -> None:
        self._published_at.clear()

    def published(self, position: int, journal: Iterable[JournalEntry], now: float) -> None:
        self._published_at.setdefault(position, time.monotonic())
        if len(self._published_at) > _REMEMBERED_POSITIONS:
            del self._published_at[next(iter(self._published_at))]
        for _, old, new, stamp in journal:
            match old, new:
                case ReplicaRecord(state=Life.STARTING), ReplicaRecord(state=Life.READY) if stamp:
                    self._replica_start.observe(now - stamp.at)
                    self._start_s[old.app] = now - stamp.at
                case NodeRecord(proxy=ProxyState.DRAINING), NodeRecord(
                    proxy=ProxyState.DRAINED
                ) if stamp:
                    self._proxy_shutdown.observe(now - stamp.at)
                case None, EventRecord(app=str(app)) if new.action == EVICT:
                    self._evictions[app] += 1
                case AppRecord(), None:
                    self._start_s.pop(old.name, None)
                    self._evictions.pop(old.name, None)

    def applied(self, position: int) -> None:
        if (published_at := self._published_at.get(position)) is not None:
            self._applied.observe(time.monotonic() - published_at)

    def exposition(self, state: ClusterState, subscribers: int, histograms: Histograms) -> bytes:
        gauges = [
            GaugeMetricFamily("towpath_subscribers", "Polls that wait.", subscribers),
            *_node_gauges(state),
            *_gpu_gauges(state),
            *_certificate_gauges(state),
            *_app_gauges(state, self._start_s, self._evictions),
            *endpoint_metrics(state, histograms),
        ]
        return generate_latest(self._registry) + generate_latest(_Collected(gauges))


class _Collected(list[Metric]):
    def collect(self) -> Iterable[Metric]:
        return self


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"towpath_{name}", meaning, labels=labels)


def _node_gauges(state: ClusterState) -> list[Metric]:
    numbers = {proxy: number for number, proxy in enumerate(ProxyState, 1)}
    meanings = ", ".join(f"{number} {proxy}" for proxy, number in numbers.items())
    proxies = _gauge("proxy_status", f"{meanings}.", "node")
    restarts = CounterMetricFamily(
        "towpath_proxy_restarts", "Restarts that the controller ordered.", labels=["node"]
    )
    up = _gauge("node_up", "1 while the node's agent reports.", "node")
    draining = _gauge("node_draining", "1 if an operator has drained the node.", "node")
    ports = _gauge("ports_in_use", "Ports that replicas have.", "node", "protocol")
    held = _gauge("ports_held", "Ports in quarantine, held back or blocked.", "node")
    for name, node in state.nodes.items():
        if node.proxy:
            proxies.add_metric([name], numbers[node.proxy])
        restarts.add_metric([name], node.proxy_restarts)
        up.add_metric([name], not silent(state, name))
        draining.add_metric([name], node.draining)
        held.add_metric([name], len(state.quarantined_at(node.facts.address)))
        used = Tally(protocol for each in state.replicas_on(name) for protocol in each.ports)
        ports.add_metric([name, "http"], used["http"])
        ports.add_metric([name, "grpc"], used["grpc"])
    return [proxies, restarts, up, draining, ports, held]


def _certificate_gauges(state: ClusterState) -> list[Metric]:
    end = _gauge(
        "certificate_end_seconds", "When a certificate ends, in Unix time.", "node", "host"
    )
    missing = _gauge("certificate_missing", "1 if only other nodes have one.", "node", "host")
    for node, report in certificates.proxies(state).items():
        for host, ends_at in certificates.ends(state, report).items():
            end.add_metric([node, host], ends_at)
    for labels in certificates.lacking(state):
        missing.add_metric(labels, 1)
    return [end, missing]


def _gpu_gauges(state: ClusterState) -> list[Metric]:
    memory = _gauge("gpu_memory_bytes", "Memory that replicas may use in all.", "node", "gpu")
    used = _gauge("gpu_used_bytes", "Memory in use, as the driver shows it.", "node", "gpu")
    foreign = _gauge("gpu_foreign_bytes", "Memory that other programs take.", "node", "gpu")
    for name, node in state.nodes.items():
        for gpu, device in devices(state, node).items():
            sizes = (memory, device.memory), (used, device.used), (foreign, device.foreign)
            for gauge, size in sizes:
                if size is not None:
                    gauge.add_metric([name, gpu], size)
    return [memory, used, foreign]


def _app_gauges(
    state: ClusterState, start_s: Mapping[str, float], evicted: Mapping[str, int]
) -> list[Metric]:
    waits = _gauge("app_waiting_for_room", "1 while a replica that it needs has no room.", "app")
    evictions = CounterMetricFamily(
        "towpath_app_evictions", "Its replicas that had to make room for others.", labels=["app"]
    )
    replicas = _gauge("replicas", "Replicas by state.", "app", "state")
    desired = _gauge("replicas_desired", "Replicas that the app should have.", "app")
    blocked = _gauge("app_blocked", "1 if the app cannot go on until somebody acts.", "app")
    failed = _gauge("app_rolled_back", "1 if its last change failed and was rolled back.", "app")
    start = _gauge("replica_last_start_seconds", "Start time of its newest replica.", "app")
    job = _gauge("job_failed", "1 if its last run failed, timed out or was lost.", "app")
    for name, app in status(state, state.apps, with_output=False).apps.items():
        if name not in state.apps:
            continue
        waits.add_metric([name], app.lacks_room)
        evictions.add_metric([name], evicted.get(name, 0))
        counts = Tally({"RUNNING": 0})
        counts.update(replica.state for replica in app.replicas.values())
        for shown, count in counts.items():
            replicas.add_metric([name, shown], count)
        desired.add_metric([name], state.apps[name].count)
        blocked.add_metric([name], app.blocked)
        failed.add_metric([name], app.failed_revision is not None)
        if app.kind == "job":
            job.add_metric([name], job_state(state, name) == "FAILED")
        if (seconds := start_s.get(name)) is not None:
            start.add_metric([name], seconds)
    return [replicas, desired, blocked, failed, start, waits, evictions, job]

"""The agent's Prometheus metrics, read from its present state at each scrape.

Nothing is registered per app, so the series of a removed app end with it.
"""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from towpath.agent.peers.health import Verdict
from towpath.agent.proxy.traffic import Totals
from towpath.wire.proxy import GroupSample

if TYPE_CHECKING:
    from towpath.agent.node import Node

# These series exist at zero from the start, or Prometheus would miss their first increase.
CLASSES = ("1xx", "2xx", "3xx", "4xx", "5xx")
RELOAD_REASONS = ("certificate", "pool", "repair", "requested", "settings", "upgrade")


def registry_for(node: "Node") -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_NodeCollector(node))
    ProcessCollector(namespace="towpath", registry=registry)
    return registry


class _NodeCollector(Collector):
    def __init__(self, node: "Node") -> None:
        self._node = node

    def collect(self) -> Iterator[Metric]:
        yield from self._apps()
        yield from self._health()

    def _apps(self) -> Iterator[Metric]:
        by = ["app", "protocol"]
        requests = CounterMetricFamily(
            "towpath_app_requests", "Requests handed to a replica or refused.", labels=by
        )
        responses = CounterMetricFamily(
            "towpath_app_responses", "Responses by status class.", labels=[*by, "class"]
        )
        latency = GaugeMetricFamily(
            "towpath_app_latency_seconds", "Recent mean time to a reply's headers.", labels=by
        )
        running = GaugeMetricFamily(
            "towpath_app_running_requests", "Requests and reservations on replicas.", labels=by
        )
        waiting = GaugeMetricFamily(
            "towpath_app_waiting_requests", "Requests that are held or queued.", labels=by
        )
        traffic = self._node.traffic
        for key, group in self._node.view.routing.groups.items():
            labels = [group.app_name, group.protocol]
            totals, now = traffic.totals.get(key, Totals()), traffic.now.get(key, GroupSample())
            requests.add_metric(labels, totals.requests)
            for status_class in sorted({*CLASSES, *totals.responses}):
                responses.add_metric([*labels, status_class], totals.responses[status_class])
            if totals.latency_s is not None:
                latency.add_metric(labels, totals.latency_s)
            running.add_metric(labels, sum(tally.running for tally in now.targets.values()))
            waiting.add_metric(labels, now.waiting)
        yield from (requests, responses, latency, running, waiting)

    def _health(self) -> Iterator[Metric]:
        node = self._node
        reloads = CounterMetricFamily(
            "towpath_proxy_reloads", "Reloads of this node's proxy.", labels=["reason"]
        )
        counts = dict.fromkeys(RELOAD_REASONS, 0) | dict(node.driver.proxy.reloads)
        for reason, count in counts.items():
            reloads.add_metric([reason], count)
        peers = GaugeMetricFamily(
            "towpath_agent_peers", "Other nodes, by what probes show.", labels=["verdict"]
        )
        verdicts = Counter(health.verdict for health in node.peers.health.values())
        for verdict in Verdict:
            peers.add_metric([verdict.value], verdicts[verdict])
        yield from (reloads, peers)
        yield GaugeMetricFamily(
            "towpath_agent_reservations",
            "Slots reserved at this home proxy.",
            len(node.view.routing.reserved_slots.by_pin),
        )
        yield GaugeMetricFamily(
            "towpath_agent_connected",
            "1 if the controller took the last report.",
            node.connection.admitted.is_set() and node.reporter.trouble.sentence is None,
        )
        yield GaugeMetricFamily(
            "towpath_agent_state_saved",
            "0 while the agent cannot write its state file.",
            node.state_file.trouble.sentence is None,
        )

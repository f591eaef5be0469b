"""The metrics of the one endpoint: usage by key and model, speed, and gateways."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from towpath.controller.nodes.reports import (
    heard,
    node_report,
)
from towpath.controller.serving.usage import totals
from towpath.controller.state.cluster_state import ClusterState
from towpath.wire.gateway import HISTOGRAMS, Histogram

_COUNTERS = {
    "requests": ("requests", "Requests that were handed to a model's app."),
    "unmetered": ("unmetered_requests", "Those of the requests that cost no tokens."),
    "estimated": ("estimated_requests", "Those of the requests whose tokens were estimated."),
    "input_tokens": ("input_tokens", "Input tokens, the cached ones too."),
    "output_tokens": ("output_tokens", "Output tokens."),
    "cached_tokens": ("cached_tokens", "Input tokens that the server had cached."),
    "cost": ("cost", "What the tokens cost, at each model's price."),
}
_HISTOGRAMS = {
    "first_token": ("first_token_seconds", "From a whole request to its stream's first output."),
    "token_rate": ("output_tokens_per_second", "Of each reply, once it no longer waited."),
}


Histograms = Mapping[str, Mapping[str, Histogram]]
"""By the member of `UsageCounter`, then by model."""


def endpoint_metrics(state: ClusterState, histograms: Histograms) -> Iterator[Metric]:
    yield from _usage(state)
    yield from (_histogram(state, member, by_model) for member, by_model in histograms.items())
    yield _workers(state)


def _usage(state: ClusterState) -> Iterator[Metric]:
    rows = totals(state).usage
    for count, (name, meaning) in _COUNTERS.items():
        counter = CounterMetricFamily(f"towpath_model_{name}", meaning, labels=["key", "model"])
        for row in rows:
            counter.add_metric([row.key, row.model], getattr(row, count))
        yield counter


def _histogram(state: ClusterState, member: str, by_model: Mapping[str, Histogram]) -> Metric:
    name, meaning = _HISTOGRAMS[member]
    histogram = HistogramMetricFamily(f"towpath_model_{name}", meaning, labels=["model"])
    bounds = [*map(str, HISTOGRAMS[member]), "+Inf"]
    for model, times in sorted(by_model.items()):
        if model in state.models:
            buckets = list(zip(bounds, accumulate(times.counts), strict=False))
            histogram.add_metric([model], buckets, times.sum_s)
    return histogram


def _workers(state: ClusterState) -> Metric:
    workers = GaugeMetricFamily(
        "towpath_gateway_workers", "Processes that serve the models.", labels=["node"]
    )
    for name, node in state.nodes.items() if state.models else ():
        if node.runs_proxy and (report := node_report(state, name)) and heard(state, name):
            workers.add_metric([name], len(report.gateway.pids) if report.gateway else 0)
    return workers

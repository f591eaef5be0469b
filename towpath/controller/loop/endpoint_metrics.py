"""The metrics of the one endpoint: usage by key and model, time to first token, and gateways."""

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
from towpath.wire.gateway import FIRST_TOKEN_BOUNDS_S, FirstTokenTimes

_COUNTERS = {
    "requests": ("requests", "Requests that were handed to a model's app."),
    "unmetered": ("unmetered_requests", "Those of the requests that cost no tokens."),
    "estimated": ("estimated_requests", "Those of the requests whose tokens were estimated."),
    "input_tokens": ("input_tokens", "Input tokens, the cached ones too."),
    "output_tokens": ("output_tokens", "Output tokens."),
    "cached_tokens": ("cached_tokens", "Input tokens that the server had cached."),
}


def endpoint_metrics(
    state: ClusterState, first_token: Mapping[str, FirstTokenTimes]
) -> Iterator[Metric]:
    yield from _usage(state)
    yield _first_token(state, first_token)
    yield _workers(state)


def _usage(state: ClusterState) -> Iterator[Metric]:
    rows = totals(state).usage
    for count, (name, meaning) in _COUNTERS.items():
        counter = CounterMetricFamily(f"towpath_model_{name}", meaning, labels=["key", "model"])
        for row in rows:
            counter.add_metric([row.key, row.model], getattr(row, count))
        yield counter


def _first_token(state: ClusterState, by_model: Mapping[str, FirstTokenTimes]) -> Metric:
    histogram = HistogramMetricFamily(
        "towpath_model_first_token_seconds",
        "From a whole request to the first output of its streamed reply.",
        labels=["model"],
    )
    bounds = [*map(str, FIRST_TOKEN_BOUNDS_S), "+Inf"]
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

"""Figures over time, which the dashboard plots. Every list has one entry a step, oldest first."""

from towpath.wire.base import Wire


class TrafficSeries(Wire):
    """None marks a step in which the leader did not hear from the nodes."""

    requests: list[float | None]
    errors: list[float | None]


class Traffic(Wire):
    step_s: int
    total: TrafficSeries
    apps: dict[str, TrafficSeries]


class UsageSeries(Wire):
    name: str
    """A key or a model, or `*` for all that have no series of their own."""
    requests: list[int]
    tokens: list[int]
    """Input and output together."""
    cost: list[float]


class UsageHistory(Wire):
    start: int
    step_s: int
    series: list[UsageSeries]
    """The busiest comes first."""

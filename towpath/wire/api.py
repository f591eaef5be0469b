"""Small replies of the controller's API that the commands and the dashboard read."""

from towpath.spec.app import AppSpec
from towpath.wire.base import Wire
from towpath.wire.status import Finding, TokenInfo


class Done(Wire):
    pass


class Apps(Wire):
    apps: dict[str, AppSpec]


class Tokens(Wire):
    tokens: list[TokenInfo]


class Restored(Wire):
    cluster: str
    apps: int


class Findings(Wire):
    findings: list[Finding]


class TrafficSeries(Wire):
    """One entry a step, oldest first.

    None marks a step in which the leader did not hear from the nodes.
    """

    requests: list[float | None]
    errors: list[float | None]


class Traffic(Wire):
    step_s: int
    total: TrafficSeries
    apps: dict[str, TrafficSeries]


class UsageSeries(Wire):
    """One entry a step, oldest first."""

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

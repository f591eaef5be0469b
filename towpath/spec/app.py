"""An app: its current revision, and the settings that change without restarting anything.

Each class is one group of fields, and an app has them all side by side, as its JSON does.
"""

from typing import Literal, Self

from pydantic import JsonValue

from towpath.spec.base import Tolerant
from towpath.spec.run import Process, Resources, RunSpec, without_query
from towpath.spec.units import Percentage, Seconds

Balance = Literal["least_requests", "local_first", "model", "prefix"]


class Autoscaling(Tolerant):
    min: int = 1
    max: int
    target_ongoing_requests: float = 2
    scale_down_after: Seconds = 60
    idle_after: Seconds = 300


class Workload(Tolerant):
    """How many replicas run and where, and how a new revision of them is tried."""

    replicas: int | Autoscaling = 1
    node_labels: dict[str, str] = {}
    nodes: list[str] = []
    priority: int = 0
    min_uptime: Seconds = 30
    info: str | None = None
    metrics: str | None = None
    canary: Percentage | None = None
    max_error_rate: Percentage | None = None


class Schedule(Tolerant):
    """When a job runs, and for how long at most."""

    schedule: str | None = None
    timezone: str = "UTC"
    job_timeout: Seconds | None = None


class Price(Tolerant):
    """For a million tokens."""

    input: float = 0
    output: float = 0
    cached: float | None = None


class Offering(Tolerant):
    """What the one endpoint does with the app's `models`."""

    fallback: list[str] = []
    fallback_after: Seconds | None = None
    price: Price | None = None
    model_info: dict[str, dict[str, JsonValue]] = {}
    unlisted: list[str] = []


class Serving(Offering):
    """Which requests reach the app, and how they are spread over its targets."""

    route: str | None = None
    hosts: list[str] = []
    https: bool = False
    internal: bool = False
    models: list[str] = []
    needs_key: bool = True
    strip_prefix: bool = True
    balance: Balance = "least_requests"
    busy_at: int | None = None
    max_ongoing_requests: int | None = None
    max_queued_requests: int | None = None
    request_timeout: Seconds | None = None
    reuse_connections: bool = False

    @property
    def endpoint_only(self) -> bool:
        """Whether the app has no route of its own, and is reached only by its models or links."""
        return self.internal or (bool(self.models) and not (self.route or self.hosts))

    def route_prefix(self, name: str) -> str:
        return self.route or ("/" if self.hosts else f"/{name}")


class Pace(Tolerant):
    """How quickly replicas are replaced. It also governs those that `targets` are replacing."""

    max_surge: int | str = "25%"
    max_unavailable: int | str = 0
    min_healthy: Seconds = 5
    start_timeout: Seconds = 600
    unhealthy_after: Seconds = 30
    drain_timeout: Seconds = 300
    stop_timeout: Seconds = 30


NEED_COMMAND = {
    name: field.default
    for group in (Process, Resources, Workload)
    for name, field in group.model_fields.items()
}
"""The fields that mean nothing beside `targets`, with their defaults."""


def _defaults(*groups: type[Tolerant], names: str) -> dict[str, object]:
    every = {n: f for g in (RunSpec, Workload, Pace) for n, f in g.model_fields.items()}
    chosen = {name: every[name] for name in names.split()}
    chosen |= {name: field for group in groups for name, field in group.model_fields.items()}
    return {name: field.default for name, field in chosen.items()}


_FOR_SERVERS = (
    "targets provider protocols health port probe_headers warmup sleep served_model info metrics "
    "canary max_error_rate min_uptime start_timeout unhealthy_after drain_timeout"
)
NOT_FOR_KIND = {
    "server": _defaults(Schedule, names=""),
    "worker": _defaults(Schedule, Serving, names=_FOR_SERVERS),
    "job": _defaults(
        Serving, names=f"{_FOR_SERVERS} replicas max_surge max_unavailable min_healthy"
    ),
}
"""The fields that mean nothing for each kind, with their defaults."""
NEED_MODELS = _defaults(Offering, names="")
NOT_FOR_PROVIDER = NEED_COMMAND | {
    name: field.default
    for name, field in Serving.model_fields.items()
    if name not in (*NEED_MODELS, "models", "balance", "request_timeout")
}


class AppSpec(Schedule, Pace, Workload, Serving, RunSpec):
    """An app. The schema of `PUT /v1/apps/{name}` describes each field."""

    @property
    def run(self) -> RunSpec:
        return RunSpec.model_construct(**{f: getattr(self, f) for f in RunSpec.model_fields})

    def without_secrets(self) -> Self:
        paths = {"info": self.info, "metrics": self.metrics}
        shown = {name: path and without_query(path) for name, path in paths.items()}
        return super().without_secrets().model_copy(update=shown)

    def running(self, run: RunSpec) -> Self:
        """This app with another revision's fields. Settings that conflict with them are reset."""
        fields = dict(run)
        if run.targets is not None:
            fields |= NOT_FOR_PROVIDER if run.provider else NEED_COMMAND
        if run.kind != "server":
            fields |= NOT_FOR_KIND[run.kind] | {"protocols": []}
            if isinstance(self.replicas, Autoscaling) and run.kind == "worker":
                fields["replicas"] = 1
        elif self.kind != "server":
            fields |= NOT_FOR_KIND[run.kind]
        if "http" not in run.protocols:
            fields |= {"info": None, "metrics": None, "models": [], "https": False} | NEED_MODELS
            if self.balance == "prefix":
                fields["balance"] = "least_requests"
        return self.model_copy(update=fields)

    def claims(self, name: str) -> list[str]:
        """The host and route pairs that no other app may have, like `example.com/chat`."""
        if "http" not in self.protocols or self.endpoint_only:
            return []
        return [host + self.route_prefix(name) for host in self.hosts or [""]]

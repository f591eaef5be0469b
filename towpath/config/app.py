"""The rules for one app, as the app file and `PUT /v1/apps/{name}` describe it.

Each field here has a namesake in `spec/`, which says what it means to the rest of Towpath.
"""

from pathlib import PurePosixPath
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ByteSize, Discriminator, Field, Tag, model_validator

from towpath.config.endpoint import (
    MAX_FALLBACKS,
    ModelInfo,
    ModelName,
    ModelNames,
    PriceInput,
    ProviderInput,
)
from towpath.config.jobs import Cron, Timezone
from towpath.config.names import Labels, Name, RoutePrefix, matching
from towpath.config.requests import Headers, Requests, SleepInput
from towpath.config.shell import lost_flags
from towpath.config.strict import Strict
from towpath.config.targets import TargetAddress
from towpath.config.units import CountOrPercent, Duration, Percent, PositiveDuration, Size
from towpath.spec.app import (
    NEED_COMMAND,
    NEED_MODELS,
    NOT_FOR_KIND,
    NOT_FOR_PROVIDER,
    AppSpec,
    Balance,
)
from towpath.spec.run import GRPC_HEALTH, REPLICA_VARIABLES, Kind, Protocol

MAX_APPS = 10_000
MAX_REPLICAS = 1_000
MAX_REQUESTS = 100_000
COMMANDS = ("command", "prepare", "pre_deploy", "stop_command")


_check_host = matching(
    r"(?=.{1,253}$)(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*",
    "write a plain host name like chat.example.com or *.example.com, with no scheme or port",
)
_check_variable = matching(
    r"[A-Za-z_][A-Za-z0-9_.-]{0,254}", "use letters, digits and '_', and start with no digit"
)
_PATH = r"/[!-~]{0,1000}"
_NEED_HTTP = {
    "metrics": "a metrics path needs HTTP",
    "models": "models are served by HTTP",
    "warmup": "warmup requests need HTTP",
    "sleep": "sleep requests need HTTP",
}


def _variable(name: str) -> str:
    if name in REPLICA_VARIABLES:
        raise ValueError(f"Towpath sets {name} for each replica; remove it")
    return _check_variable(name)


def _text(text: str) -> str:
    if "\0" in text:
        raise ValueError("contains a NUL character, which no process can be given; remove it")
    return text


def _whole_or_fraction(gpus: float) -> float:
    if 0 < gpus < 0.01 or (gpus > 1 and gpus % 1):
        raise ValueError("use a whole number of GPUs, or a fraction of one from 0.01")
    return gpus


def _distinct(items: list[Any]) -> list[Any]:
    return list(dict.fromkeys(items))


Variable = Annotated[str, AfterValidator(_variable)]
Text = Annotated[str, Field(max_length=32_768), AfterValidator(_text)]
HostName = Annotated[str, AfterValidator(lambda host: _check_host(host.lower().removesuffix(".")))]
HealthCheck = Annotated[
    str,
    AfterValidator(
        matching(rf"{_PATH}|grpc(:[\w.]{{1,200}})?", "write a path like /health, or grpc")
    ),
]
InfoPath = Annotated[str, AfterValidator(matching(_PATH, "write a path like /v1/models"))]
Command = Annotated[
    Annotated[Text, Tag("<line>")] | Annotated[list[Text], Field(max_length=1024), Tag("<list>")],
    Discriminator(lambda value: "<list>" if isinstance(value, list) else "<line>"),
]


class AutoscalingInput(Strict):
    min: int = Field(
        1, ge=0, le=MAX_REPLICAS, description="Fewest replicas. With 0, an idle app stops."
    )
    max: int = Field(ge=1, le=MAX_REPLICAS, description="Most replicas. Required.")
    target_ongoing_requests: float = Field(
        2, gt=0, le=MAX_REQUESTS, description="Running plus waiting requests wanted per replica."
    )
    scale_down_after: Duration = Field(
        60, description="How long load must stay low before a replica stops."
    )
    idle_after: Duration = Field(300, description="Time with no request before scaling to zero.")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max}); lower it or raise max")
        return self


Replicas = Annotated[
    Annotated[int, Field(ge=0, le=MAX_REPLICAS), Tag("<count>")]
    | Annotated[AutoscalingInput, Tag("<range>")],
    Discriminator(
        lambda value: "<range>" if isinstance(value, dict | AutoscalingInput) else "<count>"
    ),
]


class AppInput(Strict):
    """An app."""

    # A change to any of these fields makes a new revision.
    kind: Kind = Field(
        "server",
        description="`server`, `worker` (which has no port) or `job` (which runs to its end).",
    )
    command: Command | None = Field(None, description="A shell command, or a list of arguments.")
    source: Annotated[Text, Field(min_length=1)] | None = Field(
        None, description="A directory to send to the nodes, relative to the app file."
    )
    secrets: Annotated[list[Variable], AfterValidator(lambda names: sorted(set(names)))] = Field(
        [], max_length=256, description="Variables whose values come from `towpath secret set`."
    )
    links: dict[Variable, Name] = Field(
        {}, max_length=64, description="Variables that each hold the URL of another app."
    )
    pre_deploy: Command | None = Field(
        None, description="A command that runs once before a rollout, such as a migration."
    )
    targets: Annotated[list[TargetAddress], AfterValidator(_distinct)] | None = Field(
        None,
        max_length=MAX_REPLICAS,
        description="In place of `command`: the `HOST:PORT` of servers that someone else runs.",
    )
    provider: ProviderInput | None = Field(
        None, description="In place of `command`: an OpenAI- or Anthropic-style service."
    )
    cwd: Text | None = Field(
        None,
        description="Working directory, relative to the copy of `source`, or else to the agent's.",
    )
    env: dict[Variable, Text] = Field(
        {}, max_length=1024, description="Environment variables, passed on as typed."
    )
    env_file: Text | None = Field(
        None, description="A file of variables on each node, relative to `cwd`."
    )
    protocols: Annotated[list[Protocol], AfterValidator(lambda items: sorted(set(items)))] = Field(
        ["http"], description="`http`, `grpc` or both."
    )
    health: HealthCheck | None = Field(
        None, description="The health check: an HTTP path, `grpc` or `grpc:SERVICE`."
    )
    port: Annotated[int, Field(ge=1, le=65535)] | None = Field(
        None, description="The port of a server that cannot be told one."
    )
    prepare: Command | None = Field(
        None, description="A command that runs once on each node, such as a build or a download."
    )
    probe_headers: Headers = Field(
        {}, description="Headers for health checks and the agent's other requests."
    )
    warmup: Requests = Field(
        [], description="Requests that must succeed before a replica gets traffic."
    )
    stop_command: Command | None = Field(None, description="A command to run in place of SIGTERM.")
    gpus: Annotated[float, AfterValidator(_whole_or_fraction)] = Field(
        0, ge=0, le=64, description="Whole GPUs per replica, or a fraction of one."
    )
    gpu_memory: Size = Field(
        ByteSize(0), description="Memory on each of its GPUs (by default one), like `20GiB`."
    )
    sleep: SleepInput | None = Field(
        None, description="Put a replica to sleep instead of stopping it."
    )
    cpus: float = Field(0, ge=0, le=4096, description="CPUs per replica.")
    memory: Size = Field(ByteSize(0), description="Memory per replica, like `512MiB` or `8GB`.")
    served_model: ModelName | None = Field(
        None, description="What the server calls its model. It replaces `model` in requests."
    )

    # These change without restarting anything.
    route: RoutePrefix | None = Field(
        None, description="Path prefix; by default `/NAME`, or `/` with `hosts`."
    )
    hosts: Annotated[list[HostName], AfterValidator(_distinct)] = Field(
        [],
        max_length=64,
        description="Host names that the route is limited to, like `*.example.com`.",
    )
    https: bool = Field(False, description="Get a certificate for each host, and redirect HTTP.")
    internal: bool = Field(
        False, description="Give it no public route, so that only links lead to it."
    )
    models: ModelNames = Field(
        [], description="Names by which clients ask for it at `/v1`. It then has no default route."
    )
    fallback: ModelNames = Field(
        [], max_length=MAX_FALLBACKS, description="Up to 16 models to try next, in order."
    )
    fallback_after: Duration | None = Field(
        None, description="Longest wait for a replica before the fallback."
    )
    price: PriceInput | None = Field(None, description="What a million tokens cost.")
    model_info: dict[ModelName, ModelInfo] = Field(
        {}, description="By model, up to 4 KiB that `/v1/models` also says of it."
    )
    unlisted: ModelNames = Field([], description="Its models that `/v1/models` leaves out.")
    needs_key: bool = Field(
        True, description="With `models`: whether its own `route`, `hosts` and gRPC ask for a key."
    )
    strip_prefix: bool = Field(
        True, description="Remove the route from the path that the replica gets."
    )
    replicas: Replicas = Field(1, description="A count, or the fields below to autoscale.")
    node_labels: Labels = Field(
        {}, description="Labels that a node must have (`towpath agent --label`)."
    )
    priority: int = Field(
        0, ge=-1000, le=1000, description="From -1000 to 1000. Higher evicts lower."
    )
    min_uptime: Duration = Field(
        30, description="How long a new or woken replica is safe from eviction while in use."
    )
    nodes: Annotated[list[Name], Field(max_length=MAX_REPLICAS), AfterValidator(_distinct)] = Field(
        [], description="The only nodes that it may run on, by name."
    )
    info: InfoPath | None = Field(
        None, description="The path at which a replica tells its models and stats."
    )
    metrics: InfoPath | None = Field(
        None, description="The path of a replica's Prometheus metrics."
    )
    balance: Balance = Field(
        "least_requests",
        description="One of `least_requests`, `local_first`, `model` and `prefix`. "
        "With `models`, the default is `prefix`.",
    )
    busy_at: int | None = Field(
        None,
        ge=1,
        le=MAX_REQUESTS,
        description="Requests at which a preferred replica is passed over; by default "
        "`max_ongoing_requests`, or 4.",
    )
    max_ongoing_requests: int | None = Field(
        None, ge=1, le=MAX_REQUESTS, description="Requests per replica, over all proxies."
    )
    max_queued_requests: int | None = Field(
        None, ge=0, le=MAX_REQUESTS, description="Requests that may wait for a replica."
    )
    request_timeout: PositiveDuration | None = Field(
        None,
        description="Longest silence of a replica; by default the cluster's, which always applies"
        " during an upload.",
    )
    reuse_connections: bool = Field(
        False,
        description="Share connections among POSTs too. This is faster, but fails if the server "
        "closes one unannounced.",
    )
    max_surge: CountOrPercent = Field(
        "25%", description="Extra replicas during a rollout: a count, or a share, which rounds up."
    )
    max_unavailable: CountOrPercent = Field(
        0, description="Replicas that a rollout may lack. A share rounds down."
    )
    canary: Percent | None = Field(
        None, description="Hold a new revision at this share of requests, like `10%`."
    )
    max_error_rate: Percent | None = Field(
        None, description="Roll a new revision back above this share of errors, like `20%`."
    )
    min_healthy: Duration = Field(
        5, description="How long a new replica must be healthy before an old one leaves."
    )
    start_timeout: PositiveDuration = Field(600, description="Time to pass the first health check.")
    unhealthy_after: PositiveDuration = Field(
        30, description="How long a replica may fail its checks before it is restarted."
    )
    drain_timeout: Duration = Field(
        300, description="Longest wait for a leaving replica's requests, before SIGTERM."
    )
    stop_timeout: Duration = Field(30, description="Time between SIGTERM and SIGKILL.")
    schedule: Cron | None = Field(
        None, description='Minute, hour, day, month and weekday, like `"0 3 * * *"`.'
    )
    timezone: Timezone = Field(
        "UTC", description="The time zone of the schedule, like `Europe/Berlin`."
    )
    job_timeout: PositiveDuration | None = Field(
        None, description="Longest time for a run, and for its wait for room."
    )

    @model_validator(mode="before")
    @classmethod
    def _default_balance(cls, fields: Any) -> Any:
        has_models = isinstance(fields, dict) and fields.get("models")
        return {"balance": "prefix", **fields} if has_models else fields

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self._check_kind()
        self._check_code_and_variables()
        self._check_models()
        if self.provider:
            self._check_provider()
        elif self.targets is None:
            self._check_command()
            self._check_gpus_and_sleep()
        else:
            self._check_static()
        if self.https and not (self.hosts and "http" in self.protocols):
            raise ValueError("https needs hosts that are served by HTTP; add hosts, or remove it")
        if self.balance == "prefix" and not self.models:
            raise ValueError(
                "balance: prefix works only for requests to /v1; give the app models, or remove it"
            )
        if self.balance == "local_first" and self.max_ongoing_requests:
            raise ValueError(
                "balance: local_first cannot go with max_ongoing_requests, because a limited app "
                "passes through one proxy; remove one of them, or use busy_at"
            )
        if self.max_surge in (0, "0%") and self.max_unavailable in (0, "0%"):
            raise ValueError(
                "max_surge and max_unavailable are both 0, so no rollout could begin; raise one"
            )
        if "http" not in self.protocols and (self.info or (self.health or "").startswith("/")):
            raise ValueError("health and info paths need HTTP; add http to protocols")
        for field, problem in _NEED_HTTP.items():
            if "http" not in self.protocols and getattr(self, field):
                raise ValueError(f"{problem}; add http to protocols")
        if "grpc" not in self.protocols and (self.health or "").startswith(GRPC_HEALTH):
            raise ValueError("health: grpc needs gRPC; add grpc to protocols")
        return self

    def _check_kind(self) -> None:
        if not self.protocols and self.kind == "server":
            raise ValueError("protocols is empty; give it an entry, or write kind: worker")
        for field, default in NOT_FOR_KIND[self.kind].items():
            if getattr(self, field) not in (default, []):
                raise ValueError(
                    f"{field} means nothing for a {self.kind}; remove it, or change kind"
                )
        if self.kind == "worker" and not isinstance(self.replicas, int):
            raise ValueError("a worker gets no requests to autoscale by; give replicas a count")
        for field in ("route", "hosts", "models") if self.internal else ():
            if getattr(self, field):
                raise ValueError(f"{field} would make an internal app public; remove one of them")

    def _check_code_and_variables(self) -> None:
        cwd = PurePosixPath(self.cwd or ".")
        if self.source and (cwd.is_absolute() or ".." in cwd.parts or str(cwd).startswith("~")):
            raise ValueError("with source, cwd starts from that directory; name a folder inside it")
        names = [*self.env, *self.secrets, *self.links]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise ValueError(f"{twice} is in two of env, secrets and links; keep one")

    def _check_command(self) -> None:
        if _is_blank(self.command):
            raise ValueError(
                "give a command to run, or the targets of servers that already run, or a provider"
            )
        for field in COMMANDS:
            if getattr(self, field) is not None and _is_blank(getattr(self, field)):
                raise ValueError(f"{field} is empty; give a command, or remove the field")

    def _check_gpus_and_sleep(self) -> None:
        if self.gpu_memory and self.gpus % 1:
            raise ValueError("gpu_memory cannot go with a fraction in gpus; remove one of them")
        if self.sleep is None:
            return
        if self.sleep.gpu_memory and not (self.gpus or self.gpu_memory):
            raise ValueError("sleep.gpu_memory needs a GPU; give the app gpu_memory or gpus")
        if 0 < self.gpu_memory < self.sleep.gpu_memory:
            raise ValueError("sleep.gpu_memory is more than the app's gpu_memory; lower it")

    def _check_models(self) -> None:
        for field, default in NEED_MODELS.items() if not self.models else ():
            if getattr(self, field) != default:
                raise ValueError(f"{field} needs models; list them, or remove it")
        if self.fallback_after is not None and not self.fallback:
            raise ValueError("fallback_after needs a fallback; name one, or remove it")
        for field in ("model_info", "unlisted"):
            if others := set(getattr(self, field)) - set(self.models):
                raise ValueError(f"{field} has {min(others)!r}, which is not in models; correct it")

    def _check_provider(self) -> None:
        if not self.models:
            raise ValueError("a provider is reached only by its models; list them")
        fixed = {"protocols": ["http"], "fallback_after": None, "targets": self.targets and None}
        for field, default in (NOT_FOR_PROVIDER | fixed).items():
            if getattr(self, field) != default:
                raise ValueError(f"{field} cannot go with provider; remove one of them")

    def _check_static(self) -> None:
        for field, default in NEED_COMMAND.items():
            if getattr(self, field) != default:
                raise ValueError(
                    f"{field} cannot go with targets, which someone else runs; remove one of them"
                )

    def to_spec(self) -> AppSpec:
        portless = {} if self.kind == "server" else {"protocols": list[Protocol]()}
        no_targets = {"targets": list[str]()} if self.provider else {}
        return AppSpec.model_validate(self.model_dump() | portless | no_targets, extra="forbid")


def command_warnings(app: AppInput | AppSpec) -> list[tuple[str, str]]:
    """The ways in which an app's commands would lose flags, each with the name of its field."""
    return [(name, text) for name in COMMANDS for text in lost_flags(getattr(app, name) or "")]


def _is_blank(command: str | list[str] | None) -> bool:
    return not command or not (command[0] if isinstance(command, list) else command.strip())


class AppFile(Strict):
    """A Towpath app file."""

    project: Name | None = Field(None, description="Its apps belong together, and to no other.")
    apps: dict[Name, AppInput] = Field(max_length=MAX_APPS, description="Apps by name.")

    def to_specs(self) -> dict[str, AppSpec]:
        return {name: app.to_spec() for name, app in self.apps.items()}

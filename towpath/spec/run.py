"""What one revision of an app runs."""

from typing import Literal, Self

from pydantic import Field, JsonValue

from towpath.spec.base import Tolerant
from towpath.spec.units import Seconds

Protocol = Literal["http", "grpc"]
Kind = Literal["server", "worker", "job"]
Command = str | list[str]
"""A shell line, or a list of arguments."""

GRPC_HEALTH = "grpc"
REPLICA_VARIABLES = ("HOST", "PORT", "GRPC_PORT")
HIDDEN = "<hidden>"


def without_query(text: str) -> str:
    path, mark, _ = text.partition("?")
    return f"{path}?{HIDDEN}" if mark else path


class Request(Tolerant):
    """An HTTP request that the agent sends to a replica."""

    request: str
    """A method and a path, like `POST /warm`."""
    body: JsonValue = Field(None, alias="json")

    @property
    def method(self) -> str:
        return self.request.partition(" ")[0]

    @property
    def path(self) -> str:
        return self.request.partition(" ")[2]

    def without_secrets(self) -> "Request":
        body = None if self.body is None else HIDDEN
        return Request(request=without_query(self.request), json=body)


class Sleep(Tolerant):
    """How a server is told to give up its GPU memory without exiting, and to take it back."""

    request: list[Request]
    wake: list[Request]
    gpu_memory: int = 0
    timeout: Seconds = 60

    def without_secrets(self) -> Self:
        request = [each.without_secrets() for each in self.request]
        wake = [each.without_secrets() for each in self.wake]
        return self.model_copy(update={"request": request, "wake": wake})


class Process(Tolerant):
    """How an agent starts, checks and stops a replica."""

    kind: Kind = "server"
    command: Command | None = None
    source: str | None = None
    """The digest of a directory that the cluster stores; see `wire/sources.py`."""
    secrets: list[str] = []
    links: dict[str, str] = {}
    """The app whose URL each variable holds."""
    pre_deploy: Command | None = None
    cwd: str | None = None
    env: dict[str, str] = {}
    env_file: str | None = None
    health: str | None = None
    port: int | None = None
    prepare: Command | None = None
    probe_headers: dict[str, str] = {}
    warmup: list[Request] = []
    stop_command: Command | None = None
    sleep: Sleep | None = None

    @property
    def needs_preparation(self) -> bool:
        return self.prepare is not None or self.source is not None

    def without_secrets(self) -> Self:
        """What a reader may see. Variables, headers, queries and bodies may hold a server's key."""
        return self.model_copy(
            update={
                "env": dict.fromkeys(self.env, HIDDEN),
                "probe_headers": dict.fromkeys(self.probe_headers, HIDDEN),
                "health": self.health and without_query(self.health),
                "warmup": [each.without_secrets() for each in self.warmup],
                "sleep": self.sleep and self.sleep.without_secrets(),
            }
        )


class Resources(Tolerant):
    """What each replica takes of its node. Sizes are in bytes."""

    gpus: float = 0
    gpu_memory: int = 0
    cpus: float = 0
    memory: int = 0

    @property
    def gpu_count(self) -> int:
        """How many GPUs each replica runs on."""
        return max(int(self.gpus), 1) if self.gpus or self.gpu_memory else 0

    @property
    def gpu_share(self) -> float:
        """The fraction of each of its GPUs that a replica takes. It is 0 with `gpu_memory`."""
        return 0 if self.gpu_memory else min(self.gpus, 1)


class Provider(Tolerant):
    """A service whose models the gateway calls by URL."""

    url: str
    secret: str | None = None


class RunSpec(Resources, Process):
    """One revision: replicas of a command, or else the `targets` that someone else runs."""

    targets: list[str] | None = None
    provider: Provider | None = None
    """With this, `targets` is empty: nothing runs, and proxies have nowhere to send a request."""
    protocols: list[Protocol] = ["http"]
    """A worker or a job has none."""
    served_model: str | None = None

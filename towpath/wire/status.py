"""What the controller's API tells people and their scripts."""

from enum import StrEnum
from typing import Literal

from pydantic import JsonValue

from towpath.spec.run import Kind, RunSpec
from towpath.wire.base import Wire
from towpath.wire.gpus import GpuStatus
from towpath.wire.report import Counts
from towpath.wire.runs import Run

Role = Literal["admin", "agent", "reader"]
ReplicaState = Literal[
    "STARTING", "RUNNING", "UNHEALTHY", "BACKOFF", "DRAINING", "SLEEPING", "STOPPING", "LOST"
]
AppState = Literal[
    "PENDING", "DEPLOYING", "RUNNING", "CANARY", "DEGRADED", "FAILED", "IDLE", "STOPPED", "DELETING"
]
NodeState = Literal["ALIVE", "SILENT", "LOST", "DRAINING", "DRAINED"]


class ProxyState(StrEnum):
    """Metrics number these states from 1, in this order."""

    STARTING = "STARTING"
    HEALTHY = "HEALTHY"
    UNHEALTHY = "UNHEALTHY"
    DRAINING = "DRAINING"
    DRAINED = "DRAINED"


class Progress(Wire):
    """What `--wait` looks at."""

    message: str = ""
    settled: bool = False
    """The last change is complete, and every live proxy serves it."""
    blocked: bool = False
    """It cannot be completed until somebody acts; `message` says why."""


class ReplicaStatus(Wire):
    node: str
    state: ReplicaState
    pid: int | None
    port: int
    """Its HTTP port, or its gRPC port if it has no other."""
    grpc_port: int | None = None
    revision: int
    restarts: int = 0
    running: int = 0
    gpus: list[str] = []
    exit_code: int | None = None
    message: str = ""


class RevisionStatus(Counts):
    """An app's only revision has its counts since this controller began to lead. Several
    revisions have those of one period, which began at `AppStatus.compared_since`."""

    replicas: int = 0
    role: Literal["stable", "new", "canary", "old"]


class AppStatus(Progress):
    state: AppState
    replicas: dict[str, ReplicaStatus]
    kind: Kind = "server"
    project: str | None = None
    internal: bool = False
    last_run: Run | None = None
    """A job's latest run that was not skipped."""
    next_run_at: float | None = None
    desired: int = 0
    route: str | None = None
    hosts: list[str] = []
    revision: int | None = None
    """The revision that the app is at or moving to."""
    failed_revision: int | None = None
    """The last change made this revision, which failed and was rolled back."""
    revisions: dict[int, RevisionStatus] = {}
    compared_since: float | None = None
    models: list[str] = []
    targets: list[str] = []
    """The addresses of the servers that someone else runs for it."""
    provider: str | None = None
    """Its URL."""
    fallback: list[str] = []
    memory: int = 0
    """What each replica declares, in bytes."""
    lacks_room: bool = False
    """A replica waits for GPUs or other resources; `message` says which."""
    home: str | None = None
    running: int = 0
    waiting: int = 0
    requests: int = 0
    errors: int = 0
    notes: list[str] = []
    warnings: list[str] = []
    """What is wrong with the app or its last change, though it blocks neither."""
    output: str = ""
    """For admins: the end of the output of the failed run that `message` is about."""


class ProxyStatus(Wire):
    state: ProxyState | Literal["DISABLED"]
    pid: int | None
    reloads: int
    restarts: int = 0
    kind: Literal["haproxy", "builtin"] = "haproxy"
    listeners: dict[str, str] = {}
    """Public addresses, by protocol."""


class NodeStatus(Progress):
    state: NodeState
    address: str
    zone: str | None = None
    labels: dict[str, str] = {}
    gpus: list[str] = []
    devices: dict[str, GpuStatus] = {}
    """By the ids in `gpus`."""
    memory: int = 0
    """What replicas may declare in all, in bytes."""
    replicas: int = 0
    proxy: ProxyStatus
    gateway_pids: list[int] = []
    """The gateway's workers. A node runs them only while some app has models."""


class Status(Progress):
    """The whole cluster. The fields that it has from `Progress` describe a shutdown."""

    cluster: str
    state: Literal["RUNNING", "SHUTTING_DOWN", "SHUT_DOWN"]
    time: float
    apps: dict[str, AppStatus]
    nodes: dict[str, NodeStatus]
    notes: list[str] = []


class Change(Wire):
    """What a command did to one app, or would do in a dry run."""

    action: Literal["created", "rollout", "updated", "unchanged", "deleted"]
    revision: int | None = None
    fields: list[str] = []
    """The fields that changed."""
    restarts: int = 0
    """How many replicas this replaces."""
    canary: bool = False
    """The rollout pauses as a canary, so most replicas stay until it is promoted."""
    warnings: list[str] = []
    prepares_from: float | None = None
    """The time from which on a `prepare` or a `pre_deploy` may run for this change."""
    together: dict[str, "Change"] = {}
    """For a rollback: the apps that return too, since they have the same source."""
    values: dict[str, tuple[JsonValue, JsonValue]] = {}
    """In a dry run: the old and the new value of each changed field."""
    files: dict[str, Literal["added", "changed", "removed"]] = {}
    """In a dry run: how the source differs, by path."""


class Changes(Wire):
    apps: dict[str, Change]
    deployment: int | None = None


class Revision(Wire):
    number: int
    created_at: float
    run: RunSpec
    secrets: dict[str, int] = {}
    """The version of each secret that it runs with."""
    proven: bool = False
    """It has served as the stable revision."""


class Revisions(Wire):
    current: int
    stable: int | None
    revisions: list[Revision]


class Event(Wire):
    sequence: int
    time: float
    action: str
    reason: str
    app: str | None = None
    node: str | None = None
    replica: str | None = None


class TokenInfo(Wire):
    id: str
    role: Role
    created_at: float
    name: str | None = None
    expires_at: float | None = None
    token: str | None = None
    """Only in the answer that creates it."""


class ClientKey(Wire):
    """What the Python client reserves slots and pins requests with."""

    key: str
    models_key: str | None = None
    """Used in place of `key` for a group with `needs_key` or `internal`. Readers do not get it."""
    ca: str | None = None
    """The cluster's CA, for nodes that have `tls`."""


class CertificateInfo(Wire):
    host: str
    own: bool = False
    """It comes from the nodes' `--tls-cert` files."""
    ends_at: float | None = None
    """The earliest end on any node. None while there is no certificate."""
    error: str | None = None
    """Why the last order failed."""


class Certificates(Wire):
    certificates: list[CertificateInfo]


class Finding(Wire):
    """One check of `towpath doctor`."""

    check: str
    ok: bool
    detail: str
    remedy: str | None = None
    node: str | None = None


class Problem(Wire):
    """The body of every error of the API."""

    error: str
    field: str | None = None
    """Dotted, from the root of the request's body."""

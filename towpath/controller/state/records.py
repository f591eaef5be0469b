"""What the controller stores. Each record is one JSON text under `TABLE/key`."""

import hashlib
from operator import attrgetter
from typing import Any, ClassVar, Literal, Self

from pydantic import Field

from towpath.config.units import join_address
from towpath.controller.state import lifecycle
from towpath.controller.state.lifecycle import Life
from towpath.spec.app import AppSpec, Autoscaling
from towpath.spec.run import Protocol, RunSpec
from towpath.system.trust import TOKEN_ID_LENGTH
from towpath.wire.assignment import ClusterKeys, Logging
from towpath.wire.base import Wire
from towpath.wire.deployments import Deployment
from towpath.wire.gateway import KeyGrant, UsageRow, key_id
from towpath.wire.report import Failure, NodeFacts
from towpath.wire.runs import Run
from towpath.wire.security import Encryption
from towpath.wire.status import Event, ProxyState, Revision, Role
from towpath.wire.targets import ReplicaInfo

Period = Literal["hour", "day", "earlier"]
Dismissal = Literal["evicted", "surplus", "moved"]


class Record(Wire):
    TABLE: ClassVar[str]

    @property
    def key(self) -> str:
        raise NotImplementedError

    @property
    def path(self) -> str:
        return f"{self.TABLE}/{self.key}"

    @property
    def phase(self) -> object:
        """A record gets a new `Stamp` when this changes. One whose phase is None gets none."""
        return None

    def but(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)

    def text(self) -> str:
        return self.model_dump_json(exclude_none=True)


class Authority(Wire):
    """The cluster's own CA, as PEM."""

    certificate: str
    key: str = Field(repr=False)


class AcmeAccount(Wire):
    key: str = Field(repr=False)
    thumbprint: str


class ClusterRecord(Record):
    TABLE = "cluster"

    format: int = 1
    id: str
    term: int
    """Rises with each leader. It follows the wall clock, so a restored backup cannot lower it."""
    keys: ClusterKeys
    authority: Authority | None = None
    encryption: Encryption = "required"
    revoked_nodes: dict[str, float] = {}
    """By the id in a revoked node's certificates: when the last of them ends."""
    acme: AcmeAccount | None = None
    keys_required: bool = False
    """A key to the one endpoint has been made, so every request there needs one."""
    key_changes: int = 0
    """How often a key has been made or revoked."""
    logging: Logging = Logging()
    shutdown: Literal["no", "proxies", "replicas", "done"] = "no"
    """What a shutdown is stopping now."""
    restored: bool = False
    """The records come from a backup, and nodes have yet to say what really runs."""
    shut_down_at: float = 0
    """A controller that starts later than this brings the cluster back."""

    @property
    def key(self) -> str:
        return "self"


class TokenRecord(Record):
    TABLE = "token"

    digest: str
    role: Role
    created_at: float
    name: str | None = None
    expires_at: float | None = None

    @property
    def key(self) -> str:
        return self.digest[:TOKEN_ID_LENGTH]


class CredentialRecord(Record):
    """What a node was given when it joined."""

    TABLE = "credential"

    node: str
    id: str
    digest: str
    """The hash of its token."""
    issued_at: float
    ends_at: float
    """When its newest certificate ends."""

    @property
    def key(self) -> str:
        return self.node


class CertificateRecord(Record):
    """The certificate of a host that has `https`, and the orders for it."""

    TABLE = "certificate"

    host: str
    pem: str = Field("", repr=False)
    """Its chain and key. It is empty until the first order has succeeded."""
    directory: str = ""
    """The CA of the last order."""
    renew_at: float = 0
    ends_at: float = 0
    tries: int = 0
    """The orders since the last that succeeded, including one that is under way."""
    tried_at: float = 0
    hurried: bool = False
    """Its app has been applied since the last order, perhaps because the cause is mended."""
    error: str | None = None

    @property
    def key(self) -> str:
        return self.host


class FailedRevision(Wire):
    number: int
    failure: Failure


class Lookup(Wire):
    """What a host name in `targets` resolves to."""

    ips: list[str] = []
    error: str | None = None
    """Why the latest lookup failed. The addresses are then those of an earlier one."""


class Move(Wire):
    """An app's way to a new revision, which it goes together with all that share its source."""

    group: str
    """The source, or for an app without one its own name."""
    stage: Literal["prepare", "prepared", "roll", "done", "returned", "failed"] = "prepare"
    """An app that has `returned` takes the others back. One with no revision to return to then
    stays `failed`, without replicas, until the next apply."""
    pre_deploy_run: str | None = None


_guards_of = attrgetter("internal", "hosts", "models")


class AppRecord(Record):
    TABLE = "app"

    name: str
    spec: AppSpec
    """Its run fields are those of the current revision."""
    revisions: list[Revision]
    current: int
    stable: int | None = None
    """The revision to fall back to."""
    promoted: bool = False
    """The current revision does not pause as a canary."""
    restarted_at_event: int = 0
    """Replicas that were placed before this event are replaced, whatever their revision."""
    set_aside: AppSpec | None = None
    """An earlier spec with settings that the current revision rules out, as `targets` do a count.
    They return with a revision that allows them."""
    failed: FailedRevision | None = None
    scaled: int = 1
    """The autoscaler's count."""
    evicted_for: str | None = None
    """The app that one of its replicas last made room for, until it gets room again."""
    ran_on: list[str] = []
    """The last nodes on which a replica has been ready. New replicas prefer them."""
    homes: list[str] = []
    home_term: int = 0
    route_pending: bool = False
    """It has paths or models that another app served, and has not been able to serve since."""
    lookups: dict[str, Lookup] | None = None
    """By host name, for an app whose targets have any."""
    project: str | None = None
    move: Move | None = None
    pre_deployed: list[str] = []
    """The `pre_deploy_key` of its last successful `pre_deploy` commands."""
    ticked_at: float | None = None
    """For a job with a schedule: no tick until this time is still to be run."""

    @property
    def key(self) -> str:
        return self.name

    @property
    def phase(self) -> object:
        return self.homes[0] if self.homes else None

    def revision(self, number: int) -> Revision:
        for kept in self.revisions:
            if kept.number == number:
                return kept
        raise KeyError(f"App {self.name} has no revision {number}.")

    def run(self, revision: int) -> RunSpec:
        return self.revision(revision).run

    @property
    def awaits_apply(self) -> bool:
        return self.move is not None and self.move.stage == "failed"

    @property
    def held(self) -> bool:
        """Whether the current revision may not have replicas yet."""
        return self.move is not None and self.move.stage not in ("roll", "done")

    @property
    def rolling(self) -> bool:
        return self.stable not in (None, self.current)

    @property
    def failed_to_start(self) -> bool:
        """Whether the current revision gave up its room as failed, and has not run since."""
        return self.failed is not None and self.failed.number == self.current

    @property
    def untried(self) -> bool:
        """Whether the current revision has yet to prove itself or fail."""
        return self.stable != self.current and not self.failed_to_start

    @property
    def in_canary(self) -> bool:
        return self.rolling and self.spec.canary is not None and not self.promoted

    @property
    def count(self) -> int:
        replicas = self.spec.replicas
        if self.spec.targets is not None or self.spec.kind == "job":
            return 0
        if isinstance(replicas, Autoscaling):
            return min(max(self.scaled, replicas.min), replicas.max)
        return replicas

    @property
    def protocols(self) -> list[Protocol]:
        """A protocol that the new revision drops is served until the rollout ends, unless the
        settings that kept strangers out have gone with it."""
        if self.set_aside and _guards_of(self.set_aside) != _guards_of(self.spec):
            return sorted(self.spec.protocols)
        return sorted({*self.spec.protocols, *self.run(self.stable or self.current).protocols})

    @property
    def claims(self) -> list[str]:
        spec = self.spec
        if self.rolling and (protocols := self.protocols) != spec.protocols:
            spec = spec.model_copy(update={"protocols": protocols})
        return spec.claims(self.name)


class ReplicaRecord(Record):
    TABLE = "replica"

    id: str
    app: str
    revision: int
    node: str
    ip: str
    ports: dict[Protocol, int]
    guarded: bool = False
    """It listens on loopback. `ip` is still its node's, and names it throughout the cluster."""
    is_run: bool = False
    """It holds the room of the run with the same id, and counts toward no app's replicas."""
    gpus: list[str] = []
    gpu_share: float = 1
    """The fraction that it takes of each of its GPUs. It is 0 for one with `gpu_memory`."""
    gpu_memory: int = 0
    cpus: float = 0
    memory: int = 0
    asleep_gpu_memory: int | None = None
    """What it keeps on each of its GPUs while it sleeps. None if its revision has no `sleep`."""
    state: Life
    dismissed: Dismissal | None = None
    """Why it drains, if Towpath itself decided so. Its requests then have no time limit."""
    since_event: int = 0
    """The sequence number of the last event before it was placed."""
    drain_timeout_s: float = 300
    taken_port: int | None = None
    info: ReplicaInfo | None = None
    """What its `info` path gave, without the stats, which are never stored."""

    @property
    def key(self) -> str:
        return self.id

    @property
    def phase(self) -> object:
        if self.state in (Life.READY, Life.MOVING, Life.UNREADY):
            return "serving"
        return "leaving" if self.state in (Life.DRAINING, Life.STOPPING) else self.state

    def become(self, state: Life, **fields: Any) -> Self:
        assert state in lifecycle.TRANSITIONS[self.state], f"{self.state} cannot become {state}"
        return self.but(**{"state": state, "dismissed": None, **fields})

    @property
    def ready(self) -> bool:
        return self.state in lifecycle.READY

    @property
    def started(self) -> bool:
        """Whether its node is told to run it, awake."""
        return self.state in lifecycle.STARTED

    @property
    def queued(self) -> bool:
        return self.state in lifecycle.QUEUED

    @property
    def active(self) -> bool:
        """Whether it counts toward its app's replicas: it serves, or is on its way to serving."""
        return self.state in lifecycle.ACTIVE

    @property
    def served(self) -> bool:
        """Whether it has been a target, so that a proxy may know it."""
        return self.state not in lifecycle.UNUSED

    @property
    def resting(self) -> bool:
        """Whether it is asleep or on its way to sleep, and is not about to be woken."""
        return self.state in lifecycle.RESTING

    @property
    def asleep(self) -> bool:
        """Whether its node has confirmed that it has given up its GPU memory."""
        return self.state in lifecycle.ASLEEP

    @property
    def booked_gpu_memory(self) -> int:
        """The declared memory that its processes may now use on each of its GPUs."""
        if self.asleep:
            return self.asleep_gpu_memory or 0
        return 0 if self.queued else self.gpu_memory

    @property
    def addresses(self) -> list[str]:
        return [join_address(self.ip, port) for port in self.ports.values()]


class PreparationRecord(Record):
    """A node that runs the `prepare` of one revision, or has run it."""

    TABLE = "preparation"

    id: str
    app: str
    revision: int
    node: str
    agent_id: str
    """A new machine that takes the node's name has another id, and so is prepared anew."""
    since_event: int
    done: bool = False

    @property
    def key(self) -> str:
        return self.id


class RunRecord(Record, Run):
    """It is stored before any agent hears of it."""

    TABLE = "run"

    terminal: bool = False
    only_node: str | None = None
    pre_deploy_key: str | None = None
    agent_id: str | None = None
    may_start: bool = True
    failure: Failure | None = None

    @property
    def key(self) -> str:
        return self.id

    @property
    def is_job(self) -> bool:
        return self.purpose in ("schedule", "request")

    @property
    def waits(self) -> bool:
        return self.state == "RUNNING" and self.node is None


class DeploymentRecord(Record, Deployment):
    TABLE = "deployment"

    @property
    def key(self) -> str:
        return str(self.id)


class UndoRecord(Record):
    """What the apps of a deployment were before it."""

    TABLE = "undo"

    id: int
    specs: dict[str, AppSpec]
    """Each has the last revision that served. The apps that the deployment created have none."""
    never_served: list[str] = []
    taken_from: dict[str, str] = {}
    """The earlier project of each app that the deployment took over."""

    @property
    def key(self) -> str:
        return str(self.id)

    def text(self) -> str:
        return self.model_dump_json(exclude_defaults=True)


class SecretRecord(Record):
    TABLE = "secret"

    name: str
    values: dict[int, str] = Field(repr=False)
    """By version: the newest, and those that something still runs on."""
    set_at: float
    by: str | None = None

    @property
    def key(self) -> str:
        return self.name

    @property
    def version(self) -> int:
        return max(self.values)


class NodeRecord(Record):
    TABLE = "node"

    name: str
    facts: NodeFacts
    lost: bool = False
    routes_until_event: int | None = None
    """While it is lost: it has been sent no target that was placed after this event."""
    draining: bool = False
    drain_forced: bool = False
    """Its replicas leave even if they have nowhere to go."""
    drain_by_agent: bool = False
    """Its agent asked for the drain, which ends when the node has started again."""
    proxy: ProxyState | None = None
    proxy_restarts: int = 0
    proxy_reloads: int = 0
    """How many reloads an operator has asked for."""

    @property
    def key(self) -> str:
        return self.name

    @property
    def phase(self) -> object:
        return self.proxy or "no proxy"

    @property
    def runs_proxy(self) -> bool:
        return self.proxy not in (None, ProxyState.DRAINED)

    @property
    def agent_address(self) -> str:
        return join_address(self.facts.address, self.facts.agent_port)

    @property
    def peer_address(self) -> str:
        return join_address(self.facts.address, self.facts.peer_port)


class QuarantinedPort(Record):
    """A port that no replica has, and that cannot be given out yet."""

    TABLE = "port"

    ip: str
    port: int
    published: bool
    blocked: bool = False
    """Another program was found listening on it."""
    app: str | None = None
    """The app that had it. A proxy that still knows the port takes it for this app's."""
    since_event: int = 0
    """No proxy could know the port as that app's before the event with this sequence number."""

    @property
    def key(self) -> str:
        return join_address(self.ip, self.port)

    @property
    def phase(self) -> object:
        return self


class EventRecord(Record, Event):
    TABLE = "event"

    @property
    def key(self) -> str:
        return str(self.sequence)


class KeyRecord(Record):
    """A key to the one endpoint. A revoked one is kept, so that a restore cannot revive it."""

    TABLE = "key"

    digest: str
    grant: KeyGrant
    created_at: float
    revoked_at: float | None = None

    @property
    def key(self) -> str:
        return key_id(self.digest)


def _row_id(row: UsageRow) -> str:
    """A model's name may be any text, which a store may not take as a key."""
    return hashlib.sha256(f"{row.key}/{row.model}".encode()).hexdigest()[:20]


class UsageRecord(Record):
    """What one key used of one model in one period."""

    TABLE = "usage"

    period: Period
    start: int
    end: int
    row: UsageRow

    @property
    def key(self) -> str:
        return f"{self.period}/{self.start}/{_row_id(self.row)}"


class CounterRecord(Record):
    """How much of one row of a gateway's totals has been added to the `UsageRecord`s."""

    TABLE = "counter"

    node: str
    counter: str
    row: UsageRow
    changed_at: float

    @property
    def key(self) -> str:
        return f"{self.counter}/{_row_id(self.row)}"

    @property
    def phase(self) -> object:
        return self.row


class SpentRecord(Record):
    """What one machine has counted against a key's limits. It outlives the machine.

    The first day of a month also has that month's cost.
    """

    TABLE = "spent"

    key_name: str
    agent_id: str
    day: int
    tokens: int
    cost: int = 0

    @property
    def key(self) -> str:
        agent = hashlib.sha256(self.agent_id.encode()).hexdigest()[:20]
        return f"{self.day}/{self.key_name}/{agent}"

    @property
    def phase(self) -> object:
        return self.tokens, self.cost

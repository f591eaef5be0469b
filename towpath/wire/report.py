"""What a node tells the controller, its peers and clients."""

from typing import Literal

from pydantic import Field

from towpath.config.names import Labels, Name
from towpath.config.units import IpAddress
from towpath.spec.run import Protocol
from towpath.wire.base import Wire
from towpath.wire.gateway import GatewayReport, LimitUse
from towpath.wire.gpus import Gpu, GpuUse
from towpath.wire.security import TlsReport
from towpath.wire.targets import ReplicaInfo

PROTOCOL = 3
"""The version of what controllers and agents say to each other. A release raises it when an agent
must do something new; `controller/nodes/protocol.py` deals with the agents that cannot."""

Phase = Literal[
    "starting", "healthy", "unhealthy", "backoff", "port_taken", "sleeping", "stopping", "stopped"
]


class NodeFacts(Wire):
    """What a node is and offers. Only its GPUs and HTTPS port change while its agent runs."""

    agent_id: str
    """A random id for each state directory. It tells apart two machines that claim one name."""
    address: IpAddress
    public_ip: IpAddress
    public_ports: dict[str, int]
    """By protocol: http, grpc, https and grpcs, for those that it has."""
    agent_port: int
    peer_port: int
    proxy: Literal["haproxy", "builtin"] = "haproxy"
    zone: Name | None = None
    labels: Labels = Field(default_factory=dict)
    head: bool = False
    gpus: list[str] = []
    gpu_devices: dict[str, Gpu] = {}
    """By the ids in `gpus`, for the devices of which anything is known."""
    cpus: float = 0
    memory: int = 0
    protocol: int = Field(1, alias="spec_version")
    """The agent's `PROTOCOL`. The member has the name under which released daemons know it."""

    @property
    def reachable_ip(self) -> str:
        """Where clients find the public ports. A wildcard listener is at the node's address."""
        return self.address if self.public_ip in ("0.0.0.0", "::") else self.public_ip


class Failure(Wire):
    """How a replica's last run ended."""

    cause: str
    """One line that anyone may see, like `exited with code 1`. It has no output and no path."""
    exit_code: int | None = None
    output: str = ""
    """The end of what it wrote, or why it could not be started, with secrets masked."""
    error_line: str = ""
    """The line of its output that best says why. Like `output`, it is only for admins."""
    remedy: str = ""
    timed_out: bool = False
    """It ran for the whole of `start_timeout` without passing a check."""


class FailedCheck(Wire):
    """The last result of the checks of a replica that is starting or unhealthy."""

    reason: str
    remedy: str = ""
    listening: bool = False
    """The replica listens somewhere, so this is more than the usual wait for its port."""


class ReplicaReport(Wire):
    app: Name
    revision: int
    phase: Phase
    """`stopped` means that every process of the replica has exited, for good."""
    ports: dict[Protocol, int]
    gpus: list[str] = []
    gpu_share: float = 1
    gpu_memory: int = 0
    cpus: float = 0
    memory: int = 0
    """This and the four fields above say what the replica takes, in case its record was lost."""
    guarded: bool = False
    exposed: bool = False
    """It is guarded, and yet listens on the node's own address."""
    pid: int | None = None
    restarts: int = 0
    failures: int = 0
    """Runs in a row that ended badly. A minute of health clears it."""
    failure: Failure | None = None
    """How the last of those runs ended."""
    failed_check: FailedCheck | None = None
    misconfigured: bool = False
    """It is starting, and its check keeps failing in a way that waiting is unlikely to mend."""
    warming_up: bool = False
    taken_port: int | None = None
    """In phase `port_taken`: the port on which another program listens."""
    waiting_for: str | None = None
    """What keeps the replica from starting or waking, in words that follow "waits for"."""
    info: ReplicaInfo | None = None
    info_error: str | None = None
    started_at: float | None = None
    """For a run: when it began."""
    outcome: Failure | None = None
    """For a run: how it ended. Its exit code is 0 for a success."""
    unknowable: bool = False
    """For a run: it may have been started, and nobody knows how it ended."""


class PreparationReport(Wire):
    done: bool = False
    failures: int = 0
    """How many tries have failed. The agent goes on trying for as long as it has the order."""
    failure: Failure | None = None


class Counts(Wire):
    requests: int = 0
    errors: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(requests=self.requests + other.requests, errors=self.errors + other.errors)

    def __sub__(self, other: "Counts") -> "Counts":
        return Counts(requests=self.requests - other.requests, errors=self.errors - other.errors)


class AppTraffic(Wire):
    """One proxy's view of an app. Counts are those since the last acknowledged report."""

    running: dict[str, int] = {}
    """By target id."""
    waiting: int = 0
    total: Counts = Counts()
    revisions: dict[int, Counts] = {}


class ProxyReport(Wire):
    pid: int | None = None
    reloads: int = 0
    draining: bool = False
    peer_only: bool = False
    """It has no public port, and runs only so that other nodes can reach guarded replicas."""
    tls: TlsReport = TlsReport()
    idle: bool = True
    """No request is in flight, and none has come for a moment."""
    busy: list[str] = []
    """Addresses that are no longer targets, and still have requests or reservations here."""
    only_websockets: list[str] = []
    """Those of `busy` that have nothing but open WebSockets."""
    known: list[str] = []
    """Addresses that are no longer targets, and that some worker still has as servers."""
    error: str | None = None


class Report(Wire):
    cluster: str | None
    """The cluster that this node belongs to; none before it has first joined one."""
    session: str
    sequence: int
    """Rises within a session, which is one run of the agent."""
    acknowledged: int = 0
    """The `sequence` of the last report whose receipt arrived, or 0."""
    facts: NodeFacts
    applied: str | None = None
    """The cursor of TARGET_GROUPS that the proxy really has."""
    saved: str | None = None
    """The cursor that the node would start from after a reboot."""
    proxy: ProxyReport = ProxyReport()
    gateway: GatewayReport | None = None
    revoked_keys: list[str] | None = None
    """Set if a restore has made the controller forget that keys are required, or that the keys
    with these ids were revoked."""
    replicas: dict[Name, ReplicaReport] = {}
    preparations: dict[Name, PreparationReport] = {}
    copies: list[str] = []
    """The copies of sources that are unpacked and prepared."""
    changed_copies: dict[str, str] = {}
    """By the path of each copy that is kept only because it has changed: a file that did."""
    static_targets: dict[str, str | None] = {}
    """By app, once its static targets have been tried: one that accepts connections, or None."""
    traffic: dict[str, AppTraffic] = {}
    """By app. Apps without traffic are left out."""
    home_terms: dict[str, int] = {}
    """By app, this node's `TargetGroup.home_term`, where it is above the published one."""
    gpu_use: dict[str, GpuUse] = {}
    """By device id, for the devices that can be measured."""
    gpu_error: str | None = None
    """Why the GPU driver or one of its devices cannot be queried, in the driver's own words."""
    gpu_lost: bool = False
    """A device has failed, and is missing from `facts.gpus`. Its replicas must be replaced."""
    stopping: bool = False
    """The node is about to stop, as for a reboot, and asks to be drained until it returns."""
    error: str | None = None


class Receipt(Wire):
    """The controller's answer to a report."""

    cluster: str
    term: int
    limit_use: dict[str, LimitUse] = {}
    """By key name: how much of its limits the key has used on all other nodes."""
    may_stop: bool = False
    """For a node that is stopping: its drain has ended, or can go no further."""


class Gossip(Wire):
    """An agent's answer to a peer's probe. It keeps proxies in step without a controller."""

    down: list[str] = []
    """Its replicas that should get no request."""
    home_terms: dict[str, int] = {}


class Reservation(Wire):
    """A slot on one replica, kept by the home proxy's agent. The client makes its id."""

    group: str
    target: str
    ttl_s: float = Field(10, gt=0, le=300)
    chooser: str | None = Field(None, max_length=64)
    """Names one `choose_replica` call, which counts as one waiting request while it is refused."""


class LogLine(Wire):
    node: str
    replica: str
    text: str
    time: float = 0
    stopped: bool = False
    """Its replica no longer runs."""


class LogPage(Wire):
    lines: list[LogLine]
    cursor: dict[str, str]
    """By replica id. Send it back to get only what was written since."""
    unreachable: list[str] = []
    """Nodes that did not answer."""


FROM_START = "0:0"
"""The cursor before the oldest line that a log still has."""


class LogQuery(Wire):
    tail: int = Field(100, ge=0, le=10_000)
    """Lines per replica, for those that the cursor does not name."""
    cursor: dict[str, str] = {}
    since: float | None = None
    """Leave out lines from before this Unix time."""
    replica: str | None = Field(None, max_length=100)
    """Only the replicas whose ids begin with this."""

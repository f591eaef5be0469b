"""What an agent asks of a proxy, whichever kind it is."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from towpath.config.settings import AgentSettings, ClusterSettings
from towpath.config.units import join_address
from towpath.spec.hosts import is_wildcard
from towpath.system.tls import NODE_NAME, replica_name
from towpath.wire.assignment import ClusterKeys
from towpath.wire.security import Credentials, Encryption, Https, TlsReport
from towpath.wire.targets import Target, TargetGroup

GUARDED_HOST = "127.0.0.1"


class ProxyError(Exception):
    """The proxy could not do what was asked. The message is one sentence, with the remedy."""


@dataclass(frozen=True)
class ProxySetup:
    """What is fixed for one run of an agent."""

    agent: AgentSettings
    directory: Path
    """The directory for the proxy's sockets, files and logs."""
    address: str
    peer_port: int
    notify: Callable[[], None]
    """The proxy calls this when it has exited or has begun to hold a request, so that the agent
    samples it at once."""

    @property
    def public_ip(self) -> str:
        return self.agent.bind or self.address

    @property
    def public_ports(self) -> dict[str, int]:
        ports = {"http": self.agent.http_port}
        if self.agent.proxy == "haproxy":
            ports["grpc"] = self.agent.grpc_port
            if self.agent.tls_cert:
                ports |= {"https": self.agent.https_port, "grpcs": self.agent.grpc_tls_port}
        return {protocol: port for protocol, port in ports.items() if port}


@dataclass(frozen=True)
class ProxyOptions:
    settings: ClusterSettings
    keys: ClusterKeys | None = None
    """None before the node has joined a cluster."""
    synced: bool = False
    """The routes are known. Until then every request gets a 503, never a 404."""
    draining: bool = False
    public: bool = True
    """If not, the proxy has only its peer port."""
    credentials: Credentials | None = None
    """None if the peer port has no TLS: before the node has joined, or on a loopback address."""
    encryption: Encryption = "required"
    revoked_nodes: frozenset[str] = frozenset()
    https: Https = field(default_factory=Https)
    wildcards: bool = False
    """Some app has a host like `*.example.com`."""
    links: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    """By app: the IP and port on loopback at which this node's processes reach it."""
    guarded: Mapping[int, str] = field(default_factory=dict, compare=False)
    """The group of each port on which a guarded replica of this node listens."""


def tls_report(options: ProxyOptions) -> TlsReport:
    """What any proxy with these options does. One that serves HTTPS adds its certificates."""
    if options.encryption == "off" and options.credentials is None:
        return TlsReport()
    hosts = options.https.hosts if options.https.thumbprint and options.public else ()
    return TlsReport(
        peers="takes" if options.encryption == "off" else "sends",
        challenges=sorted(host for host in hosts if not is_wildcard(host)),
    )


class Way(NamedTuple):
    """Where to connect in order to reach a server, if that is not plainly its own address."""

    address: str
    tls_name: str = ""
    """If set, the connection has mutual TLS, and the other node must have this name."""


def way_to_target(target: Target, own_node: str) -> Way | None:
    if not (target.peer_port and target.node):
        return None
    if target.node == own_node:
        return Way(join_address(GUARDED_HOST, target.port))
    return Way(join_address(target.ip, target.peer_port), replica_name(target.node, target.port))


def way_to_home(home: str, own_address: str, options: ProxyOptions) -> Way | None:
    encrypts = options.credentials and options.encryption != "off" and home != own_address
    return Way(home, NODE_NAME) if encrypts else None


@dataclass(frozen=True)
class ServedGroup:
    """A target group as this node should serve it."""

    group: TargetGroup
    avoid: frozenset[str] = frozenset()
    """Targets that get no new request, because they or their node are down. At least one target
    is always left out of this set."""
    home: str | None = None
    """For a limited app: the address of its home's peer port, which may be this proxy's own."""
    reservations: Mapping[str, str] = field(default_factory=dict)
    """Target ids by pin. Each takes one slot of the limit, and admits one pinned request, even
    after its target has left the group."""


@dataclass
class Tally:
    running: int = 0
    requests: int = 0
    errors: int = 0
    """Answers of 500 and above, and requests that got none."""


@dataclass
class GroupSample:
    """A request is counted by the proxy that hands it to a replica, or refuses it."""

    targets: dict[str, Tally] = field(default_factory=dict)
    """By target id, including draining targets. Reservations count as running."""
    waiting: int = 0
    requests: int = 0
    responses: Counter[str] = field(default_factory=Counter)
    """The number of replies in each class of status, like `2xx`."""
    latency_s: float | None = None
    """Recent mean time to a reply's headers."""


@dataclass
class Sample:
    """A reading of the proxy's traffic. Totals cover the time since the previous sample."""

    groups: dict[str, GroupSample] = field(default_factory=dict)
    """By group key. Groups without traffic are left out."""
    active: int = 0
    """Requests that are in the proxy now: running, held, queued, uploading or sent to a home."""
    arrived: int = 0
    """New requests for apps, including those sent to a home. `/-/` pages do not count."""
    busy: set[str] = field(default_factory=set)
    """Addresses that are no longer targets or homes, and have or may yet get a request."""
    requested: set[str] = field(default_factory=set)
    """An address of `busy` that is not in here has nothing but open WebSockets."""
    known: set[str] = field(default_factory=set)
    """Addresses that are no longer targets or homes, and that some worker still has as servers."""


class Proxy(Protocol):
    """The agent makes one call at a time. Any call may raise `ProxyError`."""

    @property
    def pid(self) -> int | None:
        """None while it does not run."""

    @property
    def reloads(self) -> Mapping[str, int]:
        """By reason, since the proxy started."""

    @property
    def warning(self) -> str | None:
        """A lasting fault that does not stop traffic, such as a refused certificate."""

    @property
    def tls(self) -> TlsReport | None:
        """What it has applied of the last `sync`. None while a reload for that is outstanding."""

    async def adopt(self) -> dict[str, tuple[str, str]]:
        """Take over a proxy that an earlier agent left running, if any, and change nothing.

        Returns its reservations: the group key and target id, by pin.
        """

    def preflight(self) -> None:
        """Raise if the program is missing or too old, or if a port that it needs is taken."""

    async def sync(
        self, options: ProxyOptions, routes: Mapping[str, ServedGroup], changed: set[str] | None
    ) -> None:
        """Serve exactly `routes`, starting the proxy if it does not run.

        Only the keys in `changed` differ from the last call that succeeded; None means any.
        On return, no new request can reach a target that is not in `routes`.
        """

    async def sample(self) -> Sample:
        """Measure traffic, and remove draining targets that have none left."""

    async def maintain(self) -> None:
        """Called about once a second: write files, rotate logs, renew certificates, and now and
        then check that the proxy still has the routes that it was given."""

    async def running_on(self, group: str, target: str) -> int:
        """The requests that run on this target or wait for it, not counting reserved ones."""

    async def dispatching(self, pin: str) -> bool:
        """Whether the request of this reservation is in flight, also after it was withdrawn."""

    async def cut(self, ip: str) -> None:
        """End the requests that are stuck on a node which has gone."""

    async def reload(self, reason: str) -> None:
        """Replace the worker, and lose no request."""

    async def stop(self, *, kill: bool = False) -> None:
        """Stop accepting, give requests a moment to end, and exit; or, with `kill`, just exit."""

    async def detach(self) -> None:
        """The agent is exiting. Leave the proxy serving, if it can."""

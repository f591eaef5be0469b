"""What the controller tells one node."""

import hmac
from typing import Annotated, Literal

from pydantic import PlainSerializer

from towpath.config.settings import ClusterSettings, LogFormat, LogLevel
from towpath.spec.run import Command, Protocol, RunSpec
from towpath.wire.base import Wire
from towpath.wire.gateway import KeyRing
from towpath.wire.security import Encryption, Https
from towpath.wire.targets import TargetGroup

ProxyMode = Literal["serve", "drain", "off"]
_SparseRun = Annotated[
    RunSpec, PlainSerializer(lambda run: run.model_dump(mode="json", exclude_defaults=True))
]
"""Defaults are left out, so an agent hears of a newer field only when an app uses it."""


class Order(Wire):
    """A revision of an app. As a preparation, its source is unpacked and its `prepare` is run."""

    app: str
    revision: int
    run: _SparseRun
    copy_id: str | None = None
    """Names the node's copy of its source."""
    secrets: dict[str, int] = {}
    """The version of each. The node asks for the values separately."""


class Once(Wire):
    """What makes a replica a run."""

    command: Command | None = None
    """This takes the place of the app's own."""
    timeout_s: float | None = None
    streams: Literal["log", "pipes", "terminal"] = "log"
    may_start: bool = True
    """If not, it may have been started already, by an agent whose record of that has gone."""


class ReplicaOrder(Order):
    ports: dict[Protocol, int]
    gpus: list[str] = []
    guarded: bool = False
    """It listens on loopback, and other nodes reach it through this node's peer port."""
    once: Once | None = None
    # These may change while the replica runs.
    info: str | None = None
    metrics: str | None = None
    hosts: list[str] = []
    """The app's host names, one of which probes send as their Host header."""
    stripped_prefix: str = ""
    """The route, if proxies remove it from a path. Probes do the same when they are redirected."""
    start_timeout_s: float = 600
    unhealthy_after_s: float = 30
    stop_timeout_s: float = 30
    up_after_s: float = 0
    """A worker has no check, and is healthy once it has run for this long."""


class ClusterKeys(Wire):
    peer: str
    """The secret, in hex, with which this cluster's daemons and proxies authenticate each other."""
    client: str
    """The secret, in hex, with which clients reserve and pin, so that no node sees their token."""

    @property
    def models(self) -> str:
        """Takes the place of `client` for an app that is closed to readers, who never get it."""
        return hmac.new(self.peer.encode(), b"models", "sha256").hexdigest()

    @property
    def relay(self) -> str:
        """Proves to a gateway that its own agent has sent a request."""
        return hmac.new(self.peer.encode(), b"relay", "sha256").hexdigest()

    def for_clients_of(self, group: TargetGroup) -> str:
        return self.models if group.closed_to_readers else self.client


class Logging(Wire):
    """Overrides the daemons' own settings, where set."""

    level: LogLevel | None = None
    format: LogFormat | None = None


class Assignment(Wire):
    settings: ClusterSettings
    keys: ClusterKeys
    token_hashes: list[str]
    """For each token that may read this agent's metrics, the hash of its hash. With the hash
    itself, a node could pose as a controller."""
    encryption: Encryption = "off"
    revoked_nodes: list[str] = []
    """The ids in the certificates of nodes that were forgotten or replaced."""
    https: Https = Https()
    key_ring: KeyRing = KeyRing()
    logging: Logging
    proxy: ProxyMode
    proxy_restarts: int
    """When this rises, the agent restarts or reloads its proxy."""
    run: dict[str, ReplicaOrder]
    """Replicas to keep running. One that is in neither `run` nor `stop` is draining: it is
    left alone, and not restarted. A controller that does not know a replica thus never stops it."""
    prepare: dict[str, Order] = {}
    """By an id that also names its log. A preparation that is missing here is stopped."""
    copies: list[str] = []
    """The copies of sources to keep."""
    stop: list[str]
    """Replicas to stop. No live proxy sends them requests any more."""
    sleep: list[str] = []
    """Drained replicas that are to fall asleep and stay so. One that returns to `run` is woken."""

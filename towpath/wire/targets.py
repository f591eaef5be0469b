"""The documents of the public feeds: where requests should go."""

import hashlib
import hmac
from typing import Literal

from pydantic import JsonValue

from towpath.config.units import join_address
from towpath.spec.app import Price
from towpath.spec.run import Protocol
from towpath.wire.base import Wire
from towpath.wire.endpoint import GROUP_HEADER as GROUP_HEADER

TARGET_GROUPS = "TARGET_GROUPS"  # {group key: TargetGroup}; TARGET_GROUPS/{app} for one app
PROXIES = "PROXIES"  # {protocol: {node: Address}}
NODES = "NODES"  # {node: Peer}
LOAD = "LOAD"  # LOAD/{app} is {target id: requests running on it}
EVENTS = "EVENTS"  # {sequence number: Event}
STATUS = "STATUS"  # Status, as a reader sees it
ASSIGNMENT = "ASSIGNMENT"  # ASSIGNMENT/{node} is that node's Assignment

# On a proxy's peer port, a request names its group and shows either the key or a pin.
KEY_HEADER = "x-towpath-key"
PIN_HEADER = "x-towpath-pin"
# A proxy sets this header when it refuses a pin, to say that the request reached no replica.
REFUSED_HEADER = "x-towpath-refused"
# This marks a pinned request on its way to a guarded replica, so that no other replica gets it.
ONLY_HEADER = "x-towpath-only"


def group_key(app: str, protocol: Protocol) -> str:
    return f"{app}/{protocol}"


def standing_pin(client_key: str, group: str, target_id: str) -> str:
    """A pin that sends requests to one target for as long as it is published."""
    message = f"{group}/{target_id}".encode()
    return hmac.new(client_key.encode(), message, hashlib.sha256).hexdigest()[:32]


class Address(Wire):
    ip: str
    port: int
    node: str | None = None
    zone: str | None = None

    @property
    def address(self) -> str:
        return join_address(self.ip, self.port)


class ReplicaInfo(Wire):
    """What a replica answers at its app's `info` path."""

    model_ids: list[str] | None = None
    stats: dict[str, JsonValue] | None = None
    metadata: dict[str, JsonValue] | None = None


class Target(ReplicaInfo, Address):
    """A server that should get new requests. Its id has only letters, digits and `_.:-`."""

    revision: int | None = None
    max_ongoing_requests: int | None = None
    served_model: str | None = None
    peer_port: int | None = None
    """Set for a guarded replica, which listens on loopback. It is reached through this port of its
    node, with the cluster's mutual TLS."""


class Peer(Wire):
    """How the rest of the cluster reaches a node."""

    node: str
    ip: str
    zone: str | None = None
    agent_port: int
    peer_port: int | None = None
    """Set while the node runs a proxy."""
    can_pin: bool = False
    """Its proxy is healthy, and takes pinned requests."""
    tls: bool | None = None
    """Its two ports are to be called with TLS, under the cluster's CA."""


class Canary(Wire):
    revision: int
    percent: float


class ProviderTarget(Wire):
    url: str
    served_model: str | None = None
    secret: str | None = None
    secret_version: int = 0
    """Agents ask for the value separately."""


class Offer(Wire):
    """What gateways need beyond an app's `models`. Proxies ignore it."""

    provider: ProviderTarget | None = None
    fallback: list[str] = []
    fallback_after_s: float | None = None
    price: Price | None = None
    model_info: dict[str, str] = {}
    """As JSON text, since a merge patch cannot carry a null."""
    unlisted: list[str] = []


class TargetGroup(Wire):
    app_name: str
    protocol: Protocol
    route_prefix: str
    targets: dict[str, Target]
    hosts: list[str] | None = None
    https: bool | None = None
    """A proxy that has a certificate for the host redirects HTTP."""
    internal: bool | None = None
    """Only links lead to it."""
    strip_prefix: bool = True
    models: list[str] | None = None
    """The names by which clients ask for this app at the one endpoint."""
    served_model: str | None = None
    """The current revision's `served_model`. Each target gives its own revision's."""
    offer: Offer | None = None
    needs_key: bool | None = None
    """The app has models and the endpoint needs a key."""
    route_needs_key: bool | None = None
    """The app has models, and has not opened its own route and gRPC. So requests for that route
    pass the gateway, and gRPC calls are refused once a key exists."""
    hidden_paths: list[str] | None = None
    """The paths of the app's `sleep`, which are never routed; see `hidden_paths.py`."""
    endpoint_only: bool | None = None
    """The app has no route of its own, and `route_prefix` is that of the endpoint, or reserved."""
    balance: Literal["least_requests", "local_first", "model"] = "least_requests"
    by_prefix: bool | None = None
    """The app has `balance: prefix`, a value of `balance` that agents of protocol 2 reject."""
    busy_at: int | None = None
    """Requests at which a preferred target spills over. Set unless balance is least_requests."""
    max_ongoing_requests: int | None = None
    max_queued_requests: int | None = None
    reuse_connections: bool | None = None
    """Requests that cannot be retried may share connections to a target too."""
    canary: Canary | None = None
    homes: list[Peer] | None = None
    """For a limited app: the home proxy, then its successors."""
    home_term: int | None = None
    """How often the home has moved to a successor. It is unrelated to a leader's `term`."""
    request_timeout_s: float | None = None
    """The longest silence within a request. Unset, the cluster's setting applies."""
    hold_s: float | None = None
    """With no target, a request waits this long for one. Unset, it gets a 503 at once."""
    unavailable: str | None = None
    """Why there is no target: one line of ASCII that anyone may see, for the 503."""

    @property
    def closed_to_readers(self) -> bool:
        """Whether a reader's token may neither pin nor reserve its targets."""
        return bool(self.needs_key or self.internal)

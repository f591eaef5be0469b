"""The layout: the part of a worker that admin commands can change, its servers and map entries."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, get_args

from towpath.spec.run import Protocol
from towpath.wire.proxy import Way

Role = Literal["main", "canary", "home"]
"""What a group uses a backend for: its targets, its canary's targets, or its home proxy."""
ServerState = Literal["ready", "drain", "maint"]
"""A server takes requests, only finishes those that it has, or is switched off."""

HOSTS = "hosts.map"  # host/prefix/ -> key of its route entry
ROUTES = "routes.map"  # /prefix/ -> key of its route entry
ROUTE_ENTRIES = "records.map"  # group or pin -> `RouteEntry`
LISTS = "lists.map"  # name/1, name/2... -> pieces of a list that Lua reads
STATE = "state.map"  # flags and keys that concern the whole proxy
# An entry of the next four maps stays after its route has gone, until the last request has ended.
OWNERS = "owners.map"  # backend -> group
NAMES = "names.map"  # backend/server -> target, where a server is not named after its target
WAYS = "ways.map"  # backend/server -> target's address|TLS name|fresh, for a server with a `Way`
PINS = "pins.map"  # reservation -> group|target|ip|port, and then the ip|port|TLS name of its `Way`
ROUTING_MAPS = (LISTS, ROUTE_ENTRIES, HOSTS, ROUTES, STATE)
"""The order to add entries in: each refers only to maps before its own, and HOSTS beats ROUTES."""
MAPS = (*ROUTING_MAPS, OWNERS, NAMES, WAYS, PINS)
HELD = "held.map"
"""Lua writes this map, so it is no part of a layout: group -> counter id, held now, refused."""

GATEWAY = "gateway"
"""The backend that leads to the gateway, and the key of its route entry."""

REQUEUE, HANDOVER = "_requeue", "_handover"
"""Servers that lead back into the proxy; see requeueing.lua. They are no part of a layout."""

FINGERPRINT = "frame"
"""The key in STATE of the fingerprint of the config that the worker was started from."""
FORMAT = "1"
"""The version of the maps' format. A worker that has another version is replaced by a reload."""
UNLIMITED = 1_000_000
"""The `maxconn` for no limit. A server without any would not take requests that are queued."""
TLS_PLACEHOLDER = "t"
"""How the name of a placeholder with TLS begins. These cost memory, so none is declared unasked."""
NOWHERE = "127.0.0.1:1"
"""The address of an unused placeholder server, which is switched off and never connected to."""


@dataclass(frozen=True)
class Pool:
    """Interchangeable backends. The config declares spare ones, as no command can add a backend."""

    protocol: Protocol
    role: Role

    @property
    def name(self) -> str:
        return f"{self.protocol}_{self.role}"

    @property
    def placeholders(self) -> int:
        """How many spare servers the config declares in each backend.

        gRPC targets are given one of these, because on HAProxy 2.6 an HTTP/2 server that a command
        has added opens a connection for each call.
        """
        if self.protocol == "http":
            return 0
        return 4 if self.role == "home" else 16


POOLS = {
    pool.name: pool
    for pool in (Pool(protocol, role) for protocol in get_args(Protocol) for role in get_args(Role))
}


def pool_of(backend: str) -> Pool:
    return POOLS[backend.rpartition("_")[0]]


def in_pool(backend: str) -> bool:
    return backend.rpartition("_")[0] in POOLS


@dataclass(frozen=True)
class Server:
    target: str
    address: str
    maxconn: int = UNLIMITED
    state: ServerState = "ready"
    polled: bool = field(default=False, compare=False)
    """No agent watches this target, so HAProxy checks it even while it is up."""
    way: Way | None = None
    fresh: bool = False
    """Each request gets a connection of its own."""

    @property
    def has_tls(self) -> bool:
        return bool(self.way and self.way.tls_name)

    @property
    def connects_to(self) -> str:
        return self.way.address if self.way else self.address

    @property
    def identity(self) -> object:
        """What no command can change in a server that is in use."""
        return self.target, self.address, self.way, self.fresh


PLACEHOLDER = Server("", NOWHERE, state="maint")


@dataclass
class Layout:
    backends: dict[str, dict[str, Server]] = field(default_factory=dict)
    maps: dict[str, dict[str, str]] = field(default_factory=lambda: {name: {} for name in MAPS})
    outgrown: bool = field(default=False, compare=False)
    """The layout has backends or placeholders that the worker lacks, so it needs a reload."""

    def __post_init__(self) -> None:
        self._owned: dict[tuple[str, Role], str] = {}
        self._free: dict[Pool, deque[str]] = {pool: deque() for pool in POOLS.values()}
        for backend in self.backends:
            pool = pool_of(backend)
            if group := self.maps[OWNERS].get(backend):
                self._owned[group, pool.role] = backend
            else:
                self._free[pool].append(backend)

    @classmethod
    def spare(cls, apps: int) -> "Layout":
        layout = cls()
        for pool in POOLS.values():
            layout._extend(pool, max(apps // 4, 1) if pool.role == "canary" else apps)
        return layout

    def backends_of(self, group: str) -> dict[Role, str]:
        found = ((role, self._owned.get((group, role))) for role in get_args(Role))
        return {role: backend for role, backend in found if backend}

    def claim(self, group: str, pool: Pool) -> str:
        """Give the group the backend that has been free for longest. An empty pool doubles."""
        if not self._free[pool]:
            self._extend(pool, max(self._size(pool), 1))
        backend = self._owned[group, pool.role] = self._free[pool].popleft()
        return backend

    def free(self, group: str, backend: str) -> None:
        pool = pool_of(backend)
        self._owned.pop((group, pool.role), None)
        self._free[pool].append(backend)

    def free_placeholder(self, backend: str, *, tls: bool) -> str:
        """The name of an unused placeholder. If none of that kind is left, they double."""
        servers, prefix = self.backends[backend], TLS_PLACEHOLDER if tls else "s"
        names = [name for name in servers if name.startswith(prefix)]
        if free := next((name for name in names if servers[name].state == "maint"), None):
            return free
        added = [f"{prefix}{len(names) + n + 1}" for n in range(len(names) or 4)]
        servers |= dict.fromkeys(added, PLACEHOLDER)
        self.outgrown = True
        return added[0]

    def servers(self) -> Iterator[tuple[str, str, Server]]:
        """The servers that are not switched off, each with its backend and name."""
        for backend, servers in self.backends.items():
            for name, server in servers.items():
                if server.state != "maint":
                    yield backend, name, server

    def _size(self, pool: Pool) -> int:
        return sum(pool_of(backend) == pool for backend in self.backends)

    def _extend(self, pool: Pool, count: int) -> None:
        first = self._size(pool) + 1
        for number in range(first, first + count):
            backend = f"{pool.name}_{number}"
            self.backends[backend] = {f"s{n + 1}": PLACEHOLDER for n in range(pool.placeholders)}
            self._free[pool].append(backend)
        self.outgrown = True

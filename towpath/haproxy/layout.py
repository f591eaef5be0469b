"""What one HAProxy worker holds that can change while it runs: servers and map entries."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, get_args

from towpath.config.app import Protocol

Role = Literal["main", "canary", "home"]
"""A group's backends: its targets, those of its canary revision, and the way to its home."""
State = Literal["ready", "drain", "maint"]

HOSTS = "hosts.map"  # host/prefix/ -> key of its route entry
ROUTES = "routes.map"  # /prefix/ -> key of its route entry
ROUTE_ENTRIES = "records.map"  # group or pin -> `RouteEntry`
LISTS = "lists.map"  # name/1, name/2... -> pieces of a list that Lua reads
STATE = "state.map"  # facts about the whole proxy
# These three outlast the routes, until the last request has ended.
OWNERS = "owners.map"  # backend -> group
NAMES = "names.map"  # backend/server -> target, where a server is not named after its target
PINS = "pins.map"  # reservation -> group|target|ip|port
ROUTING_MAPS = (LISTS, ROUTE_ENTRIES, HOSTS, ROUTES, STATE)
"""The order to add entries in: each refers only to maps before its own, and HOSTS beats ROUTES."""
MAPS = (*ROUTING_MAPS, OWNERS, NAMES, PINS)
HELD = "held.map"
"""Written by Lua, and no part of a layout: group -> id of the count, waiting, refused."""

GATEWAY = "gateway"
"""The backend that leads to the gateway, and the key of its route entry."""

REQUEUE, HANDOVER = "_requeue", "_handover"
"""Servers that lead back into the proxy; see requeueing.lua. They are no part of a layout."""

FORMAT = "1"
"""The version of what the maps mean. A worker with another is replaced, not adopted."""
UNLIMITED = 1_000_000
"""Without a `maxconn`, a new server would not take requests that are already queued."""
NOWHERE = "127.0.0.1:1"
"""The address of an empty slot, which is switched off and never connected to."""


@dataclass(frozen=True)
class Pool:
    """Interchangeable backends, declared ahead of need because HAProxy cannot add one."""

    protocol: Protocol
    role: Role

    @property
    def name(self) -> str:
        return f"{self.protocol}_{self.role}"

    @property
    def slots(self) -> int:
        """Servers declared ahead too: on 2.6, added HTTP/2 servers share no connections."""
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
    state: State = "ready"
    polled: bool = field(default=False, compare=False)
    """No agent watches this target, so HAProxy checks it even while it is up."""


EMPTY_SLOT = Server("", NOWHERE, state="maint")


@dataclass
class Layout:
    backends: dict[str, dict[str, Server]] = field(default_factory=dict)
    maps: dict[str, dict[str, str]] = field(default_factory=lambda: {name: {} for name in MAPS})
    outgrown: bool = field(default=False, compare=False)
    """It has backends or slots that the worker lacks, so only a reload can bring it about."""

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

    def release(self, group: str, backend: str) -> None:
        pool = pool_of(backend)
        self._owned.pop((group, pool.role), None)
        self._free[pool].append(backend)

    def free_slot(self, backend: str) -> str:
        """The name of a slot that is out of use. A full backend's slots double."""
        servers = self.backends[backend]
        if all(server.state != "maint" for server in servers.values()):
            count = len(servers)
            servers |= {f"s{count + n}": EMPTY_SLOT for n in range(1, max(count, 1) + 1)}
            self.outgrown = True
        return next(name for name, server in servers.items() if server.state == "maint")

    def servers(self) -> Iterator[tuple[str, str, Server]]:
        """Those that are not switched off, each with its backend and name."""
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
            self.backends[backend] = {f"s{n + 1}": EMPTY_SLOT for n in range(pool.slots)}
            self._free[pool].append(backend)
        self.outgrown = True

"""From the layout that a worker has to the one that the routes call for, as admin commands.

Each method changes the layout and returns the commands that change the worker alike. The
commands are ordered so that a request is served rightly between any two of them.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import count, groupby
from operator import itemgetter

from towpath.haproxy import commands
from towpath.haproxy.commands import Command
from towpath.haproxy.endpoint import EndpointRoute
from towpath.haproxy.entries import (
    Entries,
    GroupEntries,
    Site,
    digest,
    pin_key,
    role_of,
    wanted_servers,
)
from towpath.haproxy.layout import (
    EMPTY_SLOT,
    FORMAT,
    HOSTS,
    NAMES,
    OWNERS,
    PINS,
    ROUTE_ENTRIES,
    ROUTES,
    ROUTING_MAPS,
    STATE,
    Layout,
    Pool,
    Role,
    Server,
    State,
    pool_of,
)
from towpath.haproxy.replies import BackendRows
from towpath.wire.proxy import ProxyOptions, Route

_WHOLE_PROXY = ""


class Differ:
    """Work follows the groups that changed. The first call must look at all of them."""

    def __init__(self, layout: Layout, site: Site) -> None:
        self.layout = layout
        self.major_version = 2
        """That of the HAProxy which is to run the commands."""
        self.leaving: set[str] = set()
        """Backends with something to remove once its requests have ended."""
        self._closed: set[str] = set()
        """Backends that no record names. Their servers stay ready until their queues are empty."""
        self._retired: set[str] = set()
        """Those of them that their groups no longer need."""
        self._site = site
        self._entries: dict[str, Collection[tuple[str, str]]] = {}
        self._grpc_groups: set[str] = set()
        self._endpoint = EndpointRoute()
        self._commands: list[Command] = []

    def update(
        self, options: ProxyOptions, routes: Mapping[str, Route], changed: Iterable[str] | None
    ) -> list[Command]:
        maps = self.layout.maps
        stale: set[tuple[str, str]] = set()
        surplus: list[tuple[str, str]] = []
        if changed is None:
            changed = {*routes, *maps[OWNERS].values(), *self._entries} - {_WHOLE_PROXY}
            stale = {(name, key) for name in ROUTING_MAPS for key in maps[name]}
            self._look_at_unowned()
        wanted: Entries = {}
        for key in [*sorted(changed), _WHOLE_PROXY]:
            stale.update(self._entries.pop(key, ()))
            if key == _WHOLE_PROXY:
                entries = self._state(options)
            else:
                entries = self._group(key, routes.get(key), options, surplus)
            if entries:
                self._entries[key] = tuple(entries)
            wanted |= entries
        self._switch(wanted, stale - wanted.keys())
        if surplus:
            self._commands.append(commands.BARRIER)
        for backend, name in surplus:
            self._lower(backend, name, "drain")
        return self._take()

    def reap(self, backend: str, rows: BackendRows) -> list[Command]:
        """Switch off the servers of a leaving backend that have no request, and free it."""
        servers, retired = self.layout.backends[backend], backend in self._retired
        if rows.total.queued and backend in self._closed:
            # No new server will come to this backend, and those that it has may be dead.
            self._commands.append(commands.requeue(backend))
        # From 2.8 on, switching a server off while none is ready fails all that is queued.
        if rows.total.queued and all(server.state != "ready" for server in servers.values()):
            return self._take()
        for name, server in servers.items():
            row = rows.servers.get(name)
            if server.state == "ready" and backend in self._closed and not rows.total.queued:
                self._lower(backend, name, "drain")
            unwanted = server.state == "drain" or (retired and not rows.total.running)
            if unwanted and not (row and (row.running or row.queued)):
                self._lower(backend, name, "maint")
        if retired and not rows.total.running:
            self._free(backend)
        self._review(backend)
        return self._take()

    def deleted(self, backend: str, name: str) -> list[Command]:
        """The worker has deleted a server that was switched off."""
        del self.layout.backends[backend][name]
        self._delete(NAMES, f"{backend}/{name}")
        self._review(backend)
        return self._take()

    def withdrawn_pins(self) -> list[str]:
        maps = self.layout.maps
        return [
            pin
            for pin, value in maps[PINS].items()
            if pin_key(value.partition("|")[0], pin) not in maps[ROUTE_ENTRIES]
        ]

    def forget_pin(self, pin: str) -> list[Command]:
        self._delete(PINS, pin)
        return self._take()

    def settle(self) -> None:
        """Drop all that is leaving, for a new worker, which starts with no requests."""
        for backend in sorted(self.leaving):
            servers = self.layout.backends[backend]
            for name, server in list(servers.items()):
                if server.state != "ready" or backend in self._closed:
                    self._delete(NAMES, f"{backend}/{name}")
                    if pool_of(backend).slots:
                        servers[name] = EMPTY_SLOT
                    else:
                        del servers[name]
            if backend in self._retired:
                self._free(backend)
        self.leaving.clear()
        self._take()

    def _look_at_unowned(self) -> None:
        for backend, servers in self.layout.backends.items():
            if servers and backend not in self.layout.maps[OWNERS]:
                for name in servers:
                    if servers[name].state == "ready":
                        self._lower(backend, name, "drain")
                self._review(backend)

    def _state(self, options: ProxyOptions) -> Entries:
        state = {"format": FORMAT}
        if frame := self.layout.maps[STATE].get("frame"):
            state["frame"] = frame
        if options.keys:
            state |= {"key": options.keys.peer, digest(options.keys.peer): "peer"}
        if len(self._grpc_groups) == 1:
            state["grpc"] = min(self._grpc_groups)
        flags = {"synced": options.synced, "draining": options.draining}
        state |= {flag: "yes" for flag, raised in flags.items() if raised}
        entries = {(STATE, key): value for key, value in state.items()}
        return entries | self._endpoint.entries(options.settings.gateway_route)

    def _group(
        self, key: str, route: Route | None, options: ProxyOptions, surplus: list[tuple[str, str]]
    ) -> Entries:
        owned = self.layout.backends_of(key)
        wanted = wanted_servers(route, self._withheld(route, owned)) if route else {}
        for role in owned.keys() - wanted.keys():
            self._closed.add(owned[role])
            self._retired.add(owned[role])
            self.leaving.add(owned[role])
        self._grpc_groups.discard(key)
        self._endpoint.note(key, route.group if route else None, options.settings.gateway_route)
        if route is None:
            return {}
        if route.group.protocol == "grpc":
            self._grpc_groups.add(key)
        placed: dict[Role, tuple[str, dict[str, str]]] = {}
        for role, servers in wanted.items():
            backend = owned.get(role) or self.layout.claim(key, Pool(route.group.protocol, role))
            self._put(OWNERS, backend, key)
            self._retired.discard(backend)
            if servers or not (route.group.canary or "canary" in owned):
                self._closed.discard(backend)
                placed[role] = backend, self._fill(backend, servers, surplus)
            else:  # The other revision's replicas cannot take what is queued here.
                self._closed.add(backend)
                self._review(backend)
                placed[role] = backend, {}
        route = replace(route, reservations=self._reserve(key, route))
        return GroupEntries(key, route, placed, options, self._site).all()

    def _withheld(self, route: Route, owned: Mapping[Role, str]) -> set[str]:
        """Limited targets that change backends, and would have their limit in both meanwhile."""
        group = route.group
        if not group.max_ongoing_requests or not (group.canary or "canary" in owned):
            return set()
        return {
            server.target
            for role in owned.keys() - {"home"}
            for server in self.layout.backends[owned[role]].values()
            if server.state != "maint"
            and server.target in group.targets
            and role_of(group, server.target) != role
        }

    def _fill(
        self, backend: str, wanted: list[Server], surplus: list[tuple[str, str]]
    ) -> dict[str, str]:
        servers = self.layout.backends[backend]
        present = {(server.target, server.address): name for name, server in servers.items()}
        names: dict[str, str] = {}
        # Those that are present come first, or a new server could take one's slot.
        for server in sorted(wanted, key=lambda s: (s.target, s.address) not in present):
            name = present.get((server.target, server.address)) or self._create(backend, server)
            if servers[name].maxconn != server.maxconn:
                self._commands.append(commands.set_maxconn(f"{backend}/{name}", server.maxconn))
            if servers[name].state != "ready":
                self._commands += commands.enable(f"{backend}/{name}", server.maxconn)
            servers[name] = server
            names[server.target] = name
        unwanted = servers.keys() - names.values()
        surplus += [(backend, name) for name in sorted(unwanted) if servers[name].state == "ready"]
        self._review(backend)
        return dict(sorted(names.items()))

    def _create(self, backend: str, server: Server) -> str:
        servers = self.layout.backends[backend]
        if pool_of(backend).slots:
            name = self.layout.free_slot(backend)
            self._commands.append(commands.set_address(f"{backend}/{name}", server.address))
            servers[name] = replace(servers[name], target=server.target, address=server.address)
        else:
            choices = (f"{server.target}:{n}" if n else server.target for n in count())
            name = next(choice for choice in choices if choice not in servers)
            path = f"{backend}/{name}"
            checked = pool_of(backend).role != "home"
            self._commands += commands.add_server(path, server, self.major_version, checked=checked)
            servers[name] = replace(server, state="maint")
        if name != server.target or pool_of(backend).slots:
            self._put(NAMES, f"{backend}/{name}", server.target)
        else:
            self._delete(NAMES, f"{backend}/{name}")
        return name

    def _reserve(self, key: str, route: Route) -> dict[str, str]:
        """Note where each reservation leads, which stays known after its target has left."""
        for pin, id_ in sorted(route.reservations.items()):
            if target := route.group.targets.get(id_):
                self._put(PINS, commands.name(pin), f"{key}|{id_}|{target.ip}|{target.port}")
        pins = self.layout.maps[PINS]
        return {pin: id_ for pin, id_ in route.reservations.items() if pin in pins}

    def _switch(self, wanted: Entries, stale: Collection[tuple[str, str]]) -> None:
        """Add the strongest routes first and remove them last. At every step, a path then goes
        to the app that had it or to the app that gets it, and never to a third."""

        def rank(entry: tuple[str, str]) -> tuple[int, int, str]:
            return ROUTING_MAPS.index(entry[0]), -len(entry[1]), entry[1]

        for entry in sorted(wanted, key=rank):
            self._put(*entry, wanted[entry])
        for map_name, entries in groupby(sorted(stale, key=rank, reverse=True), itemgetter(0)):
            if map_name in (HOSTS, ROUTES, ROUTE_ENTRIES):
                # A request may be between two lookups, and need what is about to be removed.
                self._commands.append(commands.BARRIER)
            for entry in entries:
                self._delete(*entry)

    def _put(self, map_name: str, key: str, value: str) -> None:
        entries = self.layout.maps[map_name]
        if entries.get(key) != value:
            self._commands.append(commands.put_entry(map_name, key, value, exists=key in entries))
            entries[key] = value

    def _delete(self, map_name: str, key: str) -> None:
        if self.layout.maps[map_name].pop(key, None) is not None:
            self._commands.append(commands.delete_entry(map_name, key))

    def _lower(self, backend: str, name: str, state: State) -> None:
        servers = self.layout.backends[backend]
        if servers[name].state != state:
            self._commands.append(commands.set_state(f"{backend}/{name}", state))
            servers[name] = replace(servers[name], state=state)
            self.leaving.add(backend)

    def _free(self, backend: str) -> None:
        self._retired.discard(backend)
        self._closed.discard(backend)
        self.layout.release(self.layout.maps[OWNERS][backend], backend)
        self._delete(OWNERS, backend)

    def _review(self, backend: str) -> None:
        at_rest = set() if backend in self._closed else {"ready"}
        if pool_of(backend).slots:
            at_rest.add("maint")
        servers = self.layout.backends[backend].values()
        if backend in self._retired or any(server.state not in at_rest for server in servers):
            self.leaving.add(backend)
        else:
            self.leaving.discard(backend)

    def _take(self) -> list[Command]:
        taken, self._commands = self._commands, []
        return taken

"""Works out the admin commands that take a worker from its layout to what the routes need.

Each method changes the layout, and returns the commands that make the same change in the worker.
They are ordered so that a request that arrives between any two of them is served correctly.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from towpath.config.units import split_address
from towpath.haproxy import commands
from towpath.haproxy.commands import Command
from towpath.haproxy.edits import Edits
from towpath.haproxy.endpoint import EndpointRoute
from towpath.haproxy.entries import (
    Entries,
    GroupEntries,
    Site,
    digest,
    guarded_entries,
    pin_key,
    role_of,
    wanted_servers,
)
from towpath.haproxy.layout import (
    FINGERPRINT,
    FORMAT,
    OWNERS,
    PINS,
    PLACEHOLDER,
    ROUTE_ENTRIES,
    ROUTING_MAPS,
    STATE,
    Layout,
    Pool,
    Role,
    Server,
    ServerState,
    pool_of,
)
from towpath.haproxy.replies import BackendRows
from towpath.wire.proxy import ProxyOptions, ServedGroup, way_to_target

_WHOLE_PROXY = ""


class Differ:
    """Only groups that changed are looked at, so the first `update` must pass `changed=None`."""

    def __init__(self, layout: Layout, site: Site) -> None:
        self.layout = layout
        self.edits = Edits(layout)
        self.leaving: set[str] = set()
        """Backends that must be freed, or lose a server, once the requests there have ended."""
        self._closed: set[str] = set()
        """Backends that get no new requests. Their servers stay ready until the queue is empty."""
        self._retired: set[str] = set()
        """The closed backends that their group no longer needs, and that go back to the pool."""
        self._site = site
        self._entries: dict[str, Collection[tuple[str, str]]] = {}
        self._grpc_groups: set[str] = set()
        self._endpoint = EndpointRoute()

    def update(
        self,
        options: ProxyOptions,
        routes: Mapping[str, ServedGroup],
        changed: Iterable[str] | None,
    ) -> list[Command]:
        maps = self.layout.maps
        stale: set[tuple[str, str]] = set()
        surplus: list[tuple[str, str]] = []
        if changed is None:
            changed = {*routes, *maps[OWNERS].values(), *self._entries} - {_WHOLE_PROXY}
            stale = {(name, key) for name in ROUTING_MAPS for key in maps[name]}
            self._drain_unowned()
        wanted: Entries = {}
        for key in [*sorted(changed), _WHOLE_PROXY]:
            stale.update(self._entries.pop(key, ()))
            if key == _WHOLE_PROXY:
                entries = self._proxy_wide(options) | guarded_entries(options, routes)
            else:
                entries = self._group(key, routes.get(key), options, surplus)
            if entries:
                self._entries[key] = tuple(entries)
            wanted |= entries
        self.edits.switch_entries(wanted, stale - wanted.keys())
        if surplus:
            self.edits.commands.append(commands.BARRIER)
        for backend, name in surplus:
            self._set_state(backend, name, "drain")
        return self.edits.take()

    def reap(self, backend: str, rows: BackendRows) -> list[Command]:
        """Switch off a leaving backend's unwanted servers that are idle, and free it if retired."""
        servers, retired = self.layout.backends[backend], backend in self._retired
        if rows.total.queued and backend in self._closed:
            # This backend gets no new server, and its own may be dead, so its queue is rerouted.
            self.edits.commands.append(commands.requeue(backend))
        # From HAProxy 2.8 on, switching a server off while none is ready can fail the whole queue.
        if rows.total.queued and all(server.state != "ready" for server in servers.values()):
            return self.edits.take()
        for name, server in servers.items():
            row = rows.servers.get(name)
            if server.state == "ready" and backend in self._closed and not rows.total.queued:
                self._set_state(backend, name, "drain")
            unwanted = server.state == "drain" or (retired and not rows.total.running)
            if unwanted and not (row and (row.running or row.queued)):
                self._set_state(backend, name, "maint")
        if retired and not rows.total.running:
            self._free(backend)
        self._update_leaving(backend)
        return self.edits.take()

    def deleted(self, backend: str, name: str) -> list[Command]:
        """Note that the worker has deleted this server."""
        del self.layout.backends[backend][name]
        self.edits.forget_server(backend, name)
        self._update_leaving(backend)
        return self.edits.take()

    def withdrawn_pins(self) -> list[str]:
        """The reservations that admit no request any more, but may still have one running."""
        maps = self.layout.maps
        return [
            pin
            for pin, value in maps[PINS].items()
            if pin_key(value.partition("|")[0], pin) not in maps[ROUTE_ENTRIES]
        ]

    def forget_pin(self, pin: str) -> list[Command]:
        self.edits.delete_entry(PINS, pin)
        return self.edits.take()

    def drop_leaving(self) -> None:
        """Remove all that is leaving from the layout, because a new worker has no requests."""
        for backend in sorted(self.leaving):
            servers = self.layout.backends[backend]
            for name, server in list(servers.items()):
                if server.state != "ready" or backend in self._closed:
                    self.edits.forget_server(backend, name)
                    if pool_of(backend).placeholders:
                        servers[name] = PLACEHOLDER
                    else:
                        del servers[name]
            if backend in self._retired:
                self._free(backend)
        self.leaving.clear()
        self.edits.take()

    def _drain_unowned(self) -> None:
        """Drain servers in backends that no group owns, such as those added by hand."""
        for backend, servers in self.layout.backends.items():
            if servers and backend not in self.layout.maps[OWNERS]:
                for name in servers:
                    if servers[name].state == "ready":
                        self._set_state(backend, name, "drain")
                self._update_leaving(backend)

    def _proxy_wide(self, options: ProxyOptions) -> Entries:
        state = {"format": FORMAT}
        if fingerprint := self.layout.maps[STATE].get(FINGERPRINT):
            state[FINGERPRINT] = fingerprint
        if options.keys:
            state |= {"key": options.keys.peer, digest(options.keys.peer): "peer"}
        state |= {f"revoked/{id_}": "yes" for id_ in options.revoked_nodes}
        state |= {f"{port}/link": app for app, (_, port) in options.links.items()}
        if len(self._grpc_groups) == 1:
            state["grpc"] = min(self._grpc_groups)
        flags = {"synced": options.synced, "draining": options.draining}
        state |= {flag: "yes" for flag, raised in flags.items() if raised}
        entries = {(STATE, key): value for key, value in state.items()}
        return entries | self._endpoint.entries(options.settings.gateway_route)

    def _group(
        self,
        key: str,
        route: ServedGroup | None,
        options: ProxyOptions,
        surplus: list[tuple[str, str]],
    ) -> Entries:
        """Give a group its backends and servers, and return its map entries.

        Servers that it no longer needs go into `surplus`, to be drained after the maps change.
        """
        owned = self.layout.backends_of(key)
        withheld = self._withheld(route, owned) if route else ()
        wanted = wanted_servers(route, withheld, options, self._site) if route else {}
        for role in owned.keys() - wanted.keys():
            self._closed.add(owned[role])
            self._retired.add(owned[role])
            self.leaving.add(owned[role])
        self._grpc_groups.discard(key)
        self._endpoint.note(key, route.group if route else None, options.settings.gateway_route)
        if route is None:
            return {}
        if route.group.protocol == "grpc" and not route.group.internal:
            self._grpc_groups.add(key)
        placed: dict[Role, tuple[str, dict[str, str]]] = {}
        for role, servers in wanted.items():
            backend = owned.get(role) or self.layout.claim(key, Pool(route.group.protocol, role))
            self.edits.put_entry(OWNERS, backend, key)
            self._retired.discard(backend)
            if servers or not (route.group.canary or "canary" in owned):
                self._closed.discard(backend)
                placed[role] = backend, self._fill(backend, servers, surplus)
            else:
                # This half of a canary has lost its last target. The other half's servers cannot
                # serve its queue, so its own servers stay ready until that is empty.
                self._closed.add(backend)
                self._update_leaving(backend)
                placed[role] = backend, {}
        route = replace(route, reservations=self._reserve(key, route))
        return GroupEntries(key, route, placed, options, self._site).all()

    def _withheld(self, route: ServedGroup, owned: Mapping[Role, str]) -> set[str]:
        """Targets that are moving between a limited group's main and canary backends.

        One may join its new backend only after it has left the old one, or it could be given its
        limit of requests twice.
        """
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
        """Make the `wanted` servers ready in a backend. Returns their names by target."""
        servers = self.layout.backends[backend]
        present = {server.identity: name for name, server in servers.items()}
        names: dict[str, str] = {}
        # Existing servers come first, so that a new server cannot be given one of their names.
        for server in sorted(wanted, key=lambda s: s.identity not in present):
            name = present.get(server.identity) or self.edits.create_server(backend, server)
            if servers[name].maxconn != server.maxconn:
                self.edits.commands.append(
                    commands.set_maxconn(f"{backend}/{name}", server.maxconn)
                )
            if servers[name].state != "ready":
                self.edits.commands += commands.enable(f"{backend}/{name}", server.maxconn)
            servers[name] = server
            names[server.target] = name
        unwanted = servers.keys() - names.values()
        surplus += [(backend, name) for name in sorted(unwanted) if servers[name].state == "ready"]
        self._update_leaving(backend)
        return dict(sorted(names.items()))

    def _reserve(self, key: str, route: ServedGroup) -> dict[str, str]:
        """Store each reservation's address, which must stay known after its target has left."""
        for pin, id_ in sorted(route.reservations.items()):
            if target := route.group.targets.get(id_):
                fields = [key, id_, target.ip, target.port]
                if way := way_to_target(target, self._site.node):
                    fields += [*split_address(way.address), way.tls_name]
                self.edits.put_entry(PINS, commands.name(pin), "|".join(map(str, fields)))
        pins = self.layout.maps[PINS]
        return {pin: id_ for pin, id_ in route.reservations.items() if pin in pins}

    def _set_state(self, backend: str, name: str, state: ServerState) -> None:
        servers = self.layout.backends[backend]
        if servers[name].state != state:
            self.edits.commands.append(commands.set_state(f"{backend}/{name}", state))
            servers[name] = replace(servers[name], state=state)
            self.leaving.add(backend)

    def _free(self, backend: str) -> None:
        self._retired.discard(backend)
        self._closed.discard(backend)
        self.layout.free(self.layout.maps[OWNERS][backend], backend)
        self.edits.delete_entry(OWNERS, backend)

    def _update_leaving(self, backend: str) -> None:
        final_states = set() if backend in self._closed else {"ready"}
        if pool_of(backend).placeholders:
            final_states.add("maint")
        servers = self.layout.backends[backend].values()
        if backend in self._retired or any(server.state not in final_states for server in servers):
            self.leaving.add(backend)
        else:
            self.leaving.discard(backend)

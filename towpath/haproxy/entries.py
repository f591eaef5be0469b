"""What a route should look like in HAProxy: its servers, and the map entries that lead to them."""

import hashlib
import ipaddress
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple
from urllib.parse import quote

from towpath.config.units import split_address
from towpath.haproxy import commands
from towpath.haproxy.endpoint import backends_by_model
from towpath.haproxy.layout import (
    GATEWAY,
    HOSTS,
    LISTS,
    ROUTE_ENTRIES,
    ROUTES,
    UNLIMITED,
    Role,
    Server,
)
from towpath.haproxy.route_entry import RouteEntry
from towpath.wire.affinity import target_hash
from towpath.wire.proxy import ProxyError, ProxyOptions, ServedGroup, way_to_home, way_to_target
from towpath.wire.targets import TargetGroup, standing_pin

Entries = dict[tuple[str, str], str]
"""Values by map and key."""
Placed = Mapping[Role, tuple[str, Mapping[str, str]]]
"""For each role of a group: its backend, and the names of the ready servers by target id."""

_PIECE = 4000  # The most bytes of a list in one map entry. A command must fit HAProxy's buffer.
_MODES = {"least_requests": "*any", "local_first": "*near", "model": "*model"}


class Site(NamedTuple):
    """The node, zone and peer address of this proxy."""

    node: str
    zone: str | None
    peer_address: str


def digest(text: str) -> str:
    """Turns any text into a map key of fixed size, as HAProxy's `sha1,hex` does."""
    data = text.encode(errors="replace")
    return hashlib.sha1(data, usedforsecurity=False).hexdigest().upper()


def pin_key(group: str, pin: str) -> str:
    return f"{group}/{pin}/pin"


def role_of(group: TargetGroup, target: str) -> Role:
    canary = group.canary and group.targets[target].revision == group.canary.revision
    return "canary" if canary else "main"


def wanted_servers(
    route: ServedGroup, withheld: Collection[str], options: ProxyOptions, site: Site
) -> dict[Role, list[Server]]:
    """The servers that should take requests, for each role that the group needs a backend for."""
    group = route.group
    wanted: dict[Role, list[Server]] = {"main": []}
    if group.canary:
        wanted["canary"] = []
    if route.home:
        way = way_to_home(route.home, site.peer_address, options)
        wanted["home"] = [Server("home", _checked(route.home), way=way)]
    reserved = Counter(route.reservations.values())
    for id_, target in sorted(group.targets.items()):
        limit = target.max_ongoing_requests or group.max_ongoing_requests
        room = limit - reserved[id_] if limit else UNLIMITED
        # A maxconn of 0 would mean no limit, so a target without room is left out.
        if room > 0 and id_ not in route.avoid and id_ not in withheld:
            way = way_to_target(target, site.node)
            # Requests for a guarded group do not ask the server to close, as a peer must not.
            shares = group.reuse_connections or group.protocol == "grpc"
            fresh = way is not None and not (way.tls_name or shares)
            name, address = commands.name(id_), _checked(target.address)
            server = Server(name, address, room, polled=not target.node, way=way, fresh=fresh)
            if options.credentials or not server.has_tls:
                wanted[role_of(group, id_)].append(server)
    return wanted


def guarded_entries(options: ProxyOptions, routes: Mapping[str, ServedGroup]) -> Entries:
    """What other nodes may reach through the peer port, by the first label of their TLS name."""
    entries = {}
    for port, key in options.guarded.items():
        reuse = "yes" if key in routes and routes[key].group.reuse_connections else ""
        entry = RouteEntry("-", f"guarded_{key.rpartition('/')[2]}", "", key, reuse=reuse)
        entries[ROUTE_ENTRIES, f"{port}/guarded"] = str(entry)
    return entries


def _checked(address: str) -> str:
    try:
        ipaddress.ip_address(split_address(commands.word(address))[0].replace("%", " "))
    except ValueError:
        raise ProxyError(f"{address!r} is not an IP address and port; correct it.") from None
    return address


class GroupEntries:
    """Builds the map entries of one group, whose servers have been placed in backends."""

    def __init__(
        self, key: str, route: ServedGroup, placed: Placed, options: ProxyOptions, site: Site
    ) -> None:
        self._key, self._route, self._group = key, route, route.group
        self._placed, self._options, self._site = placed, options, site

    def all(self) -> Entries:
        local = self._local()
        public = self._public(local)
        if self._group.protocol == "grpc" and self._group.route_needs_key:
            public = public._replace(keyless="closed" if self._group.needs_key else "open")
        if self._group.internal:
            public = public._replace(internal="yes")
        from_peer = local._replace(down_hold_ms=self._down_hold_ms())
        by_key = {f"{self._key}/peer": from_peer, self._key: public, **self._pins()}
        if self._group.protocol == "http" and self._group.route_needs_key:
            by_key[f"{self._key}/link"] = RouteEntry("-", GATEWAY, "", self._key)
        entries = {(ROUTE_ENTRIES, key): self._value(entry) for key, entry in by_key.items()}
        entries |= _listed(f"{self._key}/hidden", self._group.hidden_paths or ())
        for name, items in self._choices():
            entries |= _listed(name, items)
        if self._group.models:
            entries |= self._models(public)
        if self._group.protocol == "http" and not self._group.endpoint_only:
            entries |= self._routes(public)
        return entries

    def _value(self, entry: RouteEntry) -> str:
        """The entry as a map value. It passes through Lua if guarding.lua may have to refuse."""
        if self._group.hidden_paths:
            entry = entry._replace(hides="yes")
        if entry.mode == "-" and (entry.hides or entry.keyless):
            entry = entry._replace(mode="*any")
        return str(entry)

    def _entry(self, mode: str, backend: str) -> RouteEntry:
        cap, timeout_s = self._group.max_queued_requests, self._group.request_timeout_s
        return RouteEntry(
            mode,
            backend,
            "",
            self._key,
            max_queued="" if cap is None else cap,
            timeout_ms=max(round(timeout_s * 1000), 1) if timeout_s else "",
            reuse="yes" if self._group.reuse_connections else "",
        )

    def _to_replica(self, mode: str, backend: str) -> RouteEntry:
        return self._entry(mode, backend)._replace(
            has_models="yes" if self._group.models else "", guarded=self._guarded_targets
        )

    @cached_property
    def _guarded_targets(self) -> str:
        kinds = {target.peer_port is not None for target in self._group.targets.values()}
        return "" if True not in kinds else "some" if False in kinds else "all"

    def _local(self) -> RouteEntry:
        """The entry for a request that this proxy hands to a replica itself."""
        group = self._group
        serving = [b for role, (b, names) in self._placed.items() if names and role != "home"]
        if not serving:
            return self._waiting()
        entry = self._to_replica("*any" if group.models else "-", serving[0])
        if group.canary and len(serving) == 2:
            share = group.canary.percent
            entry = entry._replace(mode="*any", canary=serving[1], canary_percent=share)
        if group.by_prefix:
            entry = entry._replace(mode="*prefix")
        elif group.balance != "least_requests":
            entry = entry._replace(mode=_MODES[group.balance], busy_at=group.busy_at or UNLIMITED)
        return entry

    def _waiting(self) -> RouteEntry:
        """The entry while no server is ready: hold the request, and then refuse it."""
        group = self._group
        if group.targets.keys() - self._route.avoid:
            # Every slot is taken by a reservation, or by requests in another backend.
            wait_s = self._options.settings.queue_timeout if group.protocol == "http" else 0
            status, reason = 8, f"Every replica of {group.app_name} is busy."
        else:
            wait_s = group.hold_s or 0
            status, reason = 14, group.unavailable or f"{group.app_name} has no replica running."
        return self._entry(_MODES[group.balance], f"refuse_{group.protocol}")._replace(
            hold_ms=round(wait_s * 1000), grpc_status=status, reason=quote(reason[:1000], safe="")
        )

    def _down_hold_ms(self) -> int:
        """How long to hold a request while all servers are down: its time to queue or to retry."""
        group, settings = self._group, self._options.settings
        if group.max_ongoing_requests and group.protocol == "http":
            hold_s = settings.queue_timeout
        else:
            hold_s = settings.retries * min(settings.connect_timeout, 1)
        # The first pass through the proxy takes the hold for a replica's silence. So the hold must
        # end first, or a request that never ran would get a 504.
        timeout_s = group.request_timeout_s or settings.request_timeout
        return round(min(hold_s, 0.75 * timeout_s) * 1000)

    def _public(self, local: RouteEntry) -> RouteEntry:
        """The entry for a request from a client, which goes to the home if the app has one.

        A gRPC call is held here instead while there is no target. At the home it would block the
        other calls on the connection between the two proxies.
        """
        if self._route.home and (self._group.protocol == "http" or self._group.targets):
            return self._entry("-", self._placed["home"][0])
        return local

    def _pins(self) -> dict[str, RouteEntry]:
        group, keys = self._group, self._options.keys
        reserved = self._to_replica("-", f"pinned_{group.protocol}")
        pins = dict.fromkeys(self._route.reservations, reserved)
        if keys:
            client_key = keys.for_clients_of(group)
            # Readers know these pins until the first key is made, which changes `client_key`.
            keyless = (
                "open" if (group.models or group.route_needs_key) and not group.needs_key else ""
            )
            for target in sorted(group.targets.keys() - self._route.avoid):
                pin = standing_pin(client_key, self._key, target)
                pins[pin] = self._standing(target)._replace(keyless=keyless)
        return {pin_key(self._key, pin): entry for pin, entry in pins.items()}

    def _standing(self, target: str) -> RouteEntry:
        """The entry for a request whose standing pin names this target."""
        if self._route.home not in (None, self._site.peer_address):
            return self._entry("-", self._placed["home"][0])
        backend, names = self._placed[role_of(self._group, target)]
        if target not in names:
            return self._waiting()
        must_not_queue = self._group.protocol == "grpc" and self._group.max_ongoing_requests
        entry = self._to_replica("*free" if must_not_queue else "-", backend)
        return entry._replace(server=names[target])

    def _choices(self) -> Iterator[tuple[str, list[str]]]:
        """The named lists of servers from which choosing.lua picks a preferred one."""
        if self._group.balance == "least_requests" and not self._group.by_prefix:
            return
        node, zone = self._site.node, self._site.zone
        for role, (backend, names) in self._placed.items():
            lists: dict[str, list[str]] = {}
            for id_, name in names.items() if role != "home" else ():
                target = self._group.targets[id_]
                if self._group.by_prefix:
                    tiers = ["all"]
                elif self._group.balance == "model":
                    tiers = ["all", *map(digest, dict.fromkeys(target.model_ids or ()))]
                elif target.node == node:
                    tiers = ["node"]
                else:
                    tiers = ["zone"] if zone and target.zone == zone else []
                for tier in tiers:
                    lists.setdefault(tier, []).append(f"{name}={target_hash(id_)}")
            yield from ((f"{backend}/{tier}", items) for tier, items in lists.items())

    def _models(self, public: RouteEntry) -> Entries:
        """By each name of the model: its backends, and a route entry that needs no Lua, if any."""
        backend_of = {
            target: backend
            for role, (backend, names) in self._placed.items()
            for target in (names if role != "home" else ())
        }
        entries: Entries = {}
        has_no_choice = public.mode in ("*any", "*prefix") and not public.canary
        for model, backends in backends_by_model(self._group, backend_of).items():
            entries |= _listed(f"{self._key}/serving/{model}", backends)
            if has_no_choice and public.backend in backends:
                direct = public._replace(mode="-")
                entries[ROUTE_ENTRIES, f"{self._key}/as/{model}"] = self._value(direct)
        return entries

    def _routes(self, public: RouteEntry) -> Entries:
        group = self._group
        hosts, prefix = group.hosts or [""], group.route_prefix.rstrip("/")
        key, entries, stripped = self._key, Entries(), prefix if group.strip_prefix else ""
        if group.route_needs_key:
            public = RouteEntry("-", GATEWAY, "", self._key)
        if group.https:
            public = public._replace(https="yes")
        if stripped or group.route_needs_key or group.https:
            # The key includes the prefix, so a route that is moving never leads to an entry that
            # strips another prefix than the one that matched.
            key = f"{self._key}@{stripped}"
            entries[ROUTE_ENTRIES, key] = self._value(public._replace(prefix=stripped))
        entries |= {(HOSTS if host else ROUTES, f"{host}{prefix}/"): key for host in hosts}
        app = json.dumps(group.app_name)
        shown = (f"{json.dumps(host + group.route_prefix)}:{app}" for host in hosts)
        return entries | _listed(f"{self._placed['main'][0]}/routes", shown)


def _listed(name: str, items: Iterable[str]) -> Entries:
    """A comma-separated list in numbered pieces, as `maps.list` in Lua reads it."""
    pieces: list[str] = []
    for item in items:
        if pieces and len(pieces[-1]) + len(item) < _PIECE:
            pieces[-1] += f",{item}"
        else:
            pieces.append(item)
    return {(LISTS, f"{name}/{number}"): piece for number, piece in enumerate(pieces, 1)}

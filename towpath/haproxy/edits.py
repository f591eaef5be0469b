"""Single edits of a layout, each with the admin commands that make the same edit in a worker."""

from collections.abc import Collection
from dataclasses import replace
from itertools import count, groupby
from operator import itemgetter

from towpath.haproxy import commands
from towpath.haproxy.commands import Command
from towpath.haproxy.entries import Entries
from towpath.haproxy.layout import (
    HOSTS,
    NAMES,
    ROUTE_ENTRIES,
    ROUTES,
    ROUTING_MAPS,
    WAYS,
    Layout,
    Server,
    pool_of,
)


class Edits:
    def __init__(self, layout: Layout) -> None:
        self.commands: list[Command] = []
        self.major_version = 2
        """The major version of the HAProxy that is to run the commands."""
        self._layout = layout

    def create_server(self, backend: str, server: Server) -> str:
        """Add a server that is still switched off, and return its name."""
        servers = self._layout.backends[backend]
        if pool_of(backend).placeholders:
            name = self._layout.free_placeholder(backend, tls=server.has_tls)
            self.commands.append(commands.set_address(f"{backend}/{name}", server.connects_to))
            servers[name] = replace(server, maxconn=servers[name].maxconn, state="maint")
        else:
            # A target that has moved may still be draining under its own name.
            choices = (f"{server.target}:{n}" if n else server.target for n in count())
            name = next(choice for choice in choices if choice not in servers)
            path = f"{backend}/{name}"
            checked = pool_of(backend).role != "home"
            self.commands += commands.add_server(path, server, self.major_version, checked=checked)
            servers[name] = replace(server, state="maint")
        if name != server.target or pool_of(backend).placeholders:
            self.put_entry(NAMES, f"{backend}/{name}", server.target)
        else:
            self.delete_entry(NAMES, f"{backend}/{name}")
        if server.way:
            value = f"{server.address}|{server.way.tls_name}|{'fresh' * server.fresh}"
            self.put_entry(WAYS, f"{backend}/{name}", value)
        else:
            self.delete_entry(WAYS, f"{backend}/{name}")
        return name

    def forget_server(self, backend: str, name: str) -> None:
        for map_name in (NAMES, WAYS):
            self.delete_entry(map_name, f"{backend}/{name}")

    def switch_entries(self, wanted: Entries, stale: Collection[tuple[str, str]]) -> None:
        """Set the `wanted` map entries, and then delete the `stale` ones.

        The most specific routes are added first and deleted last. At every step, a path then goes
        to the app that had it or to the app that gets it, and never to a third.
        """

        def rank(entry: tuple[str, str]) -> tuple[int, int, str]:
            return ROUTING_MAPS.index(entry[0]), -len(entry[1]), entry[1]

        for entry in sorted(wanted, key=rank):
            self.put_entry(*entry, wanted[entry])
        for map_name, entries in groupby(sorted(stale, key=rank, reverse=True), itemgetter(0)):
            if map_name in (HOSTS, ROUTES, ROUTE_ENTRIES):
                # A request may be between two lookups, and need what is about to be removed.
                self.commands.append(commands.BARRIER)
            for entry in entries:
                self.delete_entry(*entry)

    def put_entry(self, map_name: str, key: str, value: str) -> None:
        entries = self._layout.maps[map_name]
        if entries.get(key) != value:
            self.commands.append(commands.put_entry(map_name, key, value, exists=key in entries))
            entries[key] = value

    def delete_entry(self, map_name: str, key: str) -> None:
        if self._layout.maps[map_name].pop(key, None) is not None:
            self.commands.append(commands.delete_entry(map_name, key))

    def take(self) -> list[Command]:
        """The commands for the edits since the last call."""
        taken, self.commands = self.commands, []
        return taken

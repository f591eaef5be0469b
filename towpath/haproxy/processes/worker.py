"""Reads the state and counters of one HAProxy worker: the current one, or a replaced one."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

from towpath.config.units import join_address
from towpath.haproxy import replies
from towpath.haproxy.admin import Admin
from towpath.haproxy.layout import (
    FORMAT,
    GATEWAY,
    HELD,
    MAPS,
    OWNERS,
    PINS,
    STATE,
    Layout,
    in_pool,
    pool_of,
)
from towpath.haproxy.replies import BackendRows, Held, Row
from towpath.haproxy.traffic import CounterDeltas
from towpath.wire.proxy import ProxyError

_BACKEND_ROWS, _SERVER_ROWS, _LISTENER_ROWS = 2, 4, 8
_ONE_BY_ONE = 100  # For more backends than this, one listing of all is quicker.
_LOCAL_HOPS = ("_successor", "_detour")  # See local_hops.j2.


def _is_metered(backend: str) -> bool:
    return in_pool(backend) or backend == GATEWAY


class HAProxyWorker:
    def __init__(self, pid: int, admin: Admin, deltas: CounterDeltas) -> None:
        self.pid, self.deltas = pid, deltas
        self.layout = Layout()
        self.major_version = 2
        self.old = False
        self.finished = False
        """The worker is old, and has no request for a target. Idle clients may keep it alive, but
        it passes all that they send to its successor."""
        self._admin = admin
        self._backends: list[str] = []
        """The names of the backends that are in no pool."""

    async def ask(self, lines: Sequence[str]) -> list[str]:
        if self.old:
            return await self._admin.ask_worker(self.pid, lines)
        return await self._admin.ask(lines)

    @cached_property
    def addresses(self) -> set[str]:
        """The servers' addresses. It is only for an old worker, whose layout cannot change."""
        return {server.address for _, _, server in self.layout.servers()}

    async def read_constants(self) -> None:
        """Read what is fixed for a worker's life. The program on disk may be newer by now."""
        version, backends = await self.ask(["show version", "show backend"])
        major = version.partition(".")[0]
        if not major.isdigit():  # The master answers for an old worker that has just exited.
            raise replies.unexpected("show version", version)
        self.major_version = int(major)
        self._backends = [name for name in backends.split() if not in_pool(name)]

    async def read_layout(self) -> Layout | None:
        """The worker's servers and maps, or None if the maps have another release's format."""
        (state,) = await self.ask([f"show map {STATE}"])
        if f" format {FORMAT}\n" not in f"{state}\n":
            return None
        backends, servers, *maps = await self.ask(
            ["show backend", f"show stat -1 {_SERVER_ROWS} -1", *(f"show map {m}" for m in MAPS)]
        )
        return replies.layout(backends, [servers], dict(zip(MAPS, maps, strict=True)))

    async def has_layout(self) -> bool:
        """Whether the worker still matches `layout`. Spare backends may be left unread."""
        owned = self.layout.maps[OWNERS]
        if len(owned) > _ONE_BY_ONE:
            return await self.read_layout() == self.layout
        found = await self.ask(
            [*(f"show map {m}" for m in MAPS), *(f"show stat {b} {_SERVER_ROWS} -1" for b in owned)]
        )
        maps = dict(zip(MAPS, found, strict=False))
        live = replies.layout(" ".join(owned), found[len(MAPS) :], maps)
        believed = {backend: self.layout.backends.get(backend) for backend in owned}
        return live.maps == self.layout.maps and live.backends == believed

    async def read_traffic(self, also: Collection[str] = ()) -> dict[str, BackendRows]:
        """The rows of the backends that were active since the last call, and of those in `also`."""
        owned = self.layout.maps[OWNERS]
        if self.old or len(owned) > _ONE_BY_ONE:
            activity = await self._activity(["-1"])
        else:
            has_gateway = GATEWAY in self._backends
            activity = await self._activity([*owned, GATEWAY] if has_gateway else owned)
        changed = self.deltas.changed({b: row for b, row in activity.items() if _is_metered(b)})
        found = await self.read_backends({*changed, *also})
        for backend in changed & found.keys():
            # HAProxy counts on while it prints a row, so one reading may show a drop that is none.
            dropped = min(found[backend].total.dropped, activity[backend].dropped)
            found[backend].total = found[backend].total._replace(dropped=dropped)
        return found

    async def read_history(self) -> dict[str, BackendRows]:
        """The rows of every backend that has ever had a request, whoever owned it."""
        return await self.read_backends(list(filter(_is_metered, await self._activity(["-1"]))))

    async def _activity(self, scopes: Iterable[str]) -> dict[str, Row]:
        """A scope is a backend's name, or -1 for all."""
        listings = await self.ask([f"show stat {scope} {_BACKEND_ROWS} -1" for scope in scopes])
        return {b: row for listing in listings for b, row in replies.activity(listing).items()}

    async def read_backends(self, backends: Collection[str]) -> dict[str, BackendRows]:
        scopes = ["-1"] if len(backends) > _ONE_BY_ONE else sorted(backends)
        kinds = _BACKEND_ROWS | _SERVER_ROWS
        found: dict[str, BackendRows] = {}
        for reply in await self.ask([f"show stat {scope} {kinds} -1" for scope in scopes]):
            found |= replies.traffic(reply)
        if any(in_pool(name) and pool_of(name).protocol == "grpc" for name in backends):
            (errors,) = await self.ask(["show table grpc_errors"])
            replies.add_grpc_errors(errors, found)
        return {backend: found[backend] for backend in backends if backend in found}

    async def read_ports(self) -> set[int]:
        return replies.ports((await self.ask([f"show stat -1 {_LISTENER_ROWS} -1"]))[0])

    async def read_held(self) -> dict[str, Held]:
        (reply,) = await self.ask([f"show map {HELD}"])
        return self.deltas.held(replies.held_counts(reply))

    async def read_uploads(self) -> dict[str, int]:
        """By group, the requests that wait in a frontend for their body to arrive."""
        return replies.uploads(*await self.ask(["show table uploads"]))

    async def read_websockets(self) -> Counter[str]:
        return replies.websockets((await self.ask(["show table websockets"]))[0], self.layout)

    async def read_relayed(self) -> int:
        """The requests in the backends that lead back into the proxy."""
        activity = await self._activity(b for b in self._backends if b.endswith(_LOCAL_HOPS))
        return sum(row.running for row in activity.values())

    async def read_pins(self, only: str | None = None) -> dict[str, bool]:
        """For each pin that has been used here, whether its request is in flight."""
        (reply,) = await self.ask([f"show table pins key {only}" if only else "show table pins"])
        return replies.used_pins(reply) if reply else {}

    async def cut(self, ip: str) -> None:
        """End the requests that this worker has sent to this IP."""
        prefix = join_address(ip, 0).removesuffix("0")
        servers = {
            f"{backend}/{name}"
            for backend, name, server in self.layout.servers()
            if server.address.startswith(prefix) and backend in self.layout.maps[OWNERS]
        }
        if not self.old:
            refusals = await self.ask([f"shutdown sessions server {each}" for each in servers])
            if any(refusals):
                raise ProxyError(f"HAProxy did not end the requests on {ip}: {max(refusals)}")
            if not self.layout.maps[PINS]:
                return
        # An old worker refuses commands that name a server, and all reserved requests share one
        # server, whatever their address. So these requests are listed, and ended one by one.
        sessions = replies.sessions(*await self.ask(["show sess"]))
        stuck = [session for session, server in sessions.items() if server in servers]
        for session in (each for each, server in sessions.items() if server.startswith("pinned_")):
            if replies.destination(*await self.ask([f"show sess {session}"])) == ip:
                stuck.append(session)
        await self.ask([f"shutdown session {session}" for session in stuck])

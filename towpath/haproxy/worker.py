"""Reading one HAProxy worker, the current or an old one that is finishing its requests."""

from collections.abc import Collection, Sequence
from functools import cached_property

from towpath.haproxy import replies
from towpath.haproxy.admin import Admin
from towpath.haproxy.layout import FORMAT, MAPS, STATE, Layout, in_pool
from towpath.haproxy.replies import BackendRows, Held
from towpath.haproxy.traffic import Meter

_BACKEND_ROWS, _SERVER_ROWS, _LISTENER_ROWS = 2, 4, 8
_ONE_BY_ONE = 100  # For more backends than this, one listing of all is quicker.


class Worker:
    def __init__(self, pid: int, admin: Admin, meter: Meter) -> None:
        self.pid, self.meter = pid, meter
        self.layout = Layout()
        self.old = False
        self.finished = False
        """It is old and has no request. Idle clients may keep it alive, but it hands all that
        they send to its successor, and so never speaks to a target again."""
        self._admin = admin

    async def ask(self, lines: Sequence[str]) -> list[str]:
        if self.old:
            return await self._admin.ask_worker(self.pid, lines)
        return await self._admin.ask(lines)

    @cached_property
    def addresses(self) -> set[str]:
        """Of an old worker, which no longer changes."""
        return {server.address for _, _, server in self.layout.servers()}

    async def read_layout(self) -> Layout | None:
        """None if a release that keeps other maps started this worker."""
        (state,) = await self.ask([f"show map {STATE}"])
        if f" format {FORMAT}\n" not in f"{state}\n":
            return None
        backends, servers, *maps = await self.ask(
            ["show backend", f"show stat -1 {_SERVER_ROWS} -1", *(f"show map {m}" for m in MAPS)]
        )
        return replies.layout(backends, servers, dict(zip(MAPS, maps, strict=True)))

    async def read_traffic(self, also: Collection[str] = ()) -> dict[str, BackendRows]:
        """The rows of the backends that have had requests lately, and of those in `also`."""
        (listing,) = await self.ask([f"show stat -1 {_BACKEND_ROWS} -1"])
        activity = {name: row for name, row in replies.activity(listing).items() if in_pool(name)}
        return await self.read_backends({*self.meter.stirred(activity), *also})

    async def read_backends(self, backends: Collection[str]) -> dict[str, BackendRows]:
        scopes = ["-1"] if len(backends) > _ONE_BY_ONE else sorted(backends)
        kinds = _BACKEND_ROWS | _SERVER_ROWS
        found: dict[str, BackendRows] = {}
        for reply in await self.ask([f"show stat {scope} {kinds} -1" for scope in scopes]):
            found |= replies.traffic(reply)
        return {backend: found[backend] for backend in backends if backend in found}

    async def read_ports(self) -> set[int]:
        return replies.ports((await self.ask([f"show stat -1 {_LISTENER_ROWS} -1"]))[0])

    async def read_held(self) -> dict[str, Held]:
        return replies.held((await self.ask(["show held"]))[0])

    async def read_pins(self, only: str | None = None) -> dict[str, bool]:
        """For each pin that has been used here, whether its request is in flight."""
        (reply,) = await self.ask([f"show table pins key {only}" if only else "show table pins"])
        return replies.used_pins(reply) if reply else {}

"""The agent as a client of one run of a replica: checks, `info`, `warmup` and other hooks."""

from collections.abc import Mapping

from yarl import URL

from towpath.agent.probes.sender import KEY_REMEDY, ProbeFailed, Probes, Reply
from towpath.agent.replicas.saved import SavedReplica
from towpath.config.units import join_address
from towpath.spec.run import GRPC_HEALTH, Request

MAX_HEALTH_BYTES = 256 * 1024
MAX_HOST_NAMES = 4
MAX_REDIRECTS = 5
_REFUSED_HOST = (400, 403, 404, 421)
"""What servers answer to a Host header that they do not serve."""


class ReplicaClient:
    """`headers` are the app's `probe_headers`, expanded. Every failure is a `ProbeFailed`."""

    def __init__(self, probes: Probes, saved: SavedReplica, headers: Mapping[str, str]) -> None:
        self._probes, self._saved = probes, saved
        self._headers = {name.lower(): value for name, value in headers.items()}
        self._accepted_host: list[str | None] = []
        """The Host header that last worked, if one has. None stands for the replica's address."""
        started = saved.phase != "starting"
        self._connected_ports = set(saved.order.ports.values() if started else ())

    async def check(self, timeout_s: float) -> None:
        """Every port must be listening, and the app's own check, if it has one, must pass."""
        order = self._saved.order
        for port in order.ports.values():
            await self._check_port(port, timeout_s)
        health = order.run.health or ""
        if health.startswith("/"):
            reply = await self.get(health, timeout_s, limit=MAX_HEALTH_BYTES)
            if not 200 <= reply.status < 400:
                raise refusal(reply.status, "health")
        elif health:
            service = health.removeprefix(GRPC_HEALTH).removeprefix(":")
            headers = self._headers_for(self._host_names()[0])
            await self._probes.grpc_health(order.ports["grpc"], service, headers, timeout_s)

    async def _check_port(self, port: int, timeout_s: float) -> None:
        """Connect only until the port has accepted once; from then on, ask the kernel.

        A server that is busy with one request accepts no connection. Probes would fill its
        backlog, and then both they and real requests would time out.
        """
        if port not in self._connected_ports or not self._probes.is_bound(port):
            await self._probes.connect(port, timeout_s)
            self._connected_ports.add(port)

    async def get(self, path: str, timeout_s: float, *, limit: int) -> Reply:
        """The body of the reply is cut one byte past `limit`."""
        return await self._send(Request.model_construct(request=f"GET {path}"), timeout_s, limit)

    async def perform(self, request: Request, timeout_s: float) -> None:
        """Send a request that must get a 2xx, and wait for the end of its reply."""
        reply = await self._send(request, timeout_s, None)
        if not 200 <= reply.status < 300:
            raise refusal(reply.status, "request")

    async def _send(self, request: Request, timeout_s: float, limit: int | None) -> Reply:
        """Try each Host header until one is not refused.

        A server may accept only the app's host names, as Django does. It may also know only some
        of them, when `hosts` has changed since it started, or serve this path only at its address.
        """
        refused = []
        for host in self._host_names():
            reply = await self._follow(request, self._headers_for(host), timeout_s, limit)
            if reply.status not in _REFUSED_HOST:
                self._accepted_host = [host]
                return reply
            refused.append(reply)
        return refused[0]

    async def _follow(
        self, request: Request, headers: dict[str, str], timeout_s: float, limit: int | None
    ) -> Reply:
        """Follow redirects within the app, and send each request as a proxy would pass it on.

        A redirect to HTTPS comes from middleware, and says nothing of the app behind it. The
        replica itself speaks plain HTTP, and learns the client's scheme from a header.
        """
        order, address = self._saved.order, self._probes.address
        port = order.ports["http"]
        origin = f"http://{headers.get('host') or join_address(address, port)}"
        for _ in range(MAX_REDIRECTS + 1):
            reply = await self._probes.http(port, request, headers, timeout_s, limit)
            if (url := _redirect(origin, request, reply, order.hosts)) is None:
                return reply
            origin, path = str(url.origin()), url.raw_path_qs
            if f"{url.raw_path}/".startswith(f"{order.stripped_prefix}/"):
                path = "/" + path.removeprefix(order.stripped_prefix).removeprefix("/")
            request = request.model_copy(update={"request": f"{request.method} {path}"})
            host = origin.partition("://")[2]
            forwarded = {"for": address, "proto": url.scheme, "host": host}
            headers = headers | {f"x-forwarded-{name}": value for name, value in forwarded.items()}
            headers["host"] = host
        raise ProbeFailed(
            f"more than {MAX_REDIRECTS} redirects",
            "make the server believe X-Forwarded-Proto, or name a path that does not redirect",
        )

    def _host_names(self) -> list[str | None]:
        if "host" in self._headers:
            return [None]
        hosts = self._saved.order.hosts[:MAX_HOST_NAMES]
        return list(dict.fromkeys([*self._accepted_host, *hosts, None]))

    def _headers_for(self, host: str | None) -> dict[str, str]:
        return self._headers | ({"host": host} if host else {})


def _redirect(origin: str, request: Request, reply: Reply, hosts: list[str]) -> URL | None:
    """Where a client would repeat the request, if that is on the same host or one of `hosts`."""
    repeated = (301, 302, 303, 307, 308) if request.method == "GET" else (307, 308)
    if reply.status not in repeated or reply.location is None:
        return None
    try:
        asked = URL(origin + request.path)
        url = asked.join(URL(reply.location))
    except ValueError:
        raise ProbeFailed("a redirect to an invalid URL") from None
    own = url.scheme in ("http", "https") and url.raw_host in (asked.raw_host, *hosts)
    return url if own else None


def refusal(status: int, field: str) -> ProbeFailed:
    """Describe an unwanted status. `field` is the part of the spec that gave the path."""
    remedy = ""
    if status in (401, 403):
        remedy = KEY_REMEDY
    elif status in (404, 405):
        remedy = f"check the {field} path"
    return ProbeFailed(f"HTTP {status}", remedy)

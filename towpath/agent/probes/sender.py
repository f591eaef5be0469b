"""The ways in which the agent reaches its own replicas: TCP, HTTP and gRPC."""

import asyncio
import errno
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass

import aiohttp
from yarl import URL

from towpath.config.units import join_address
from towpath.spec.run import Request
from towpath.spec.units import format_duration
from towpath.system.descriptors import lacks_descriptors, waits_for_descriptors
from towpath.system.http import MAX_HEADER_BYTES
from towpath.system.network import try_bind


@dataclass
class ProbeFailed(Exception):
    reason: str
    """Clients of the app may see this, so it quotes nothing from the spec or from the reply."""
    remedy: str = ""
    listening: bool = True

    def __str__(self) -> str:
        return f"{self.reason}; {self.remedy}" if self.remedy else self.reason


@dataclass(frozen=True)
class Reply:
    status: int
    content_type: str
    body: bytes
    location: str | None


class Probes:
    def __init__(self, address: str) -> None:
        self.address = address
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def is_bound(self, port: int) -> bool:
        """Whether some socket has this port. The kernel answers, so the server notices nothing."""
        try:
            try_bind(self.address, port)
        except OSError as error:
            return error.errno == errno.EADDRINUSE
        return False

    @waits_for_descriptors
    async def connect(self, port: int, timeout_s: float) -> None:
        family = socket.AF_INET6 if ":" in self.address else socket.AF_INET
        with socket.socket(family) as probe:
            probe.setblocking(False)
            try:
                async with asyncio.timeout(timeout_s):
                    await asyncio.get_running_loop().sock_connect(probe, (self.address, port))
            except OSError as error:
                raise _no_connection(error, port) from None

    @waits_for_descriptors
    async def http(
        self,
        port: int,
        request: Request,
        headers: Mapping[str, str],
        timeout_s: float,
        limit: int | None,
    ) -> Reply:
        """Read up to one byte past `limit`. With no limit, read the body to its end and drop it."""
        # A connection that stayed open would occupy a server that takes one at a time.
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": "towpath-probe", "Accept-Encoding": "identity"},
            timeout=aiohttp.ClientTimeout(total=None),
            auto_decompress=False,
            max_field_size=MAX_HEADER_BYTES,
        )
        url = URL(f"http://{join_address(self.address, port)}{request.path}", encoded=True)
        try:
            async with (
                asyncio.timeout(timeout_s),
                self._session.request(
                    request.method, url, json=request.body, headers=headers, allow_redirects=False
                ) as response,
            ):
                body = bytearray()
                async for chunk in response.content.iter_any():
                    if limit is not None:
                        body += chunk[: limit + 1 - len(body)]
                        if len(body) > limit:
                            break
                header = response.headers.get
                return Reply(
                    response.status, header("Content-Type", ""), bytes(body), header("Location")
                )
        except TimeoutError:
            raise ProbeFailed(f"no answer in {format_duration(timeout_s)}") from None
        except aiohttp.ClientConnectorError as error:
            if lacks_descriptors(error):
                raise
            raise _no_connection(error.os_error, port) from None
        except aiohttp.ClientError:
            raise ProbeFailed("no valid HTTP reply") from None

    async def grpc_health(
        self, port: int, service: str, headers: Mapping[str, str], timeout_s: float
    ) -> None:
        """`headers` have lower-case names. The one named `host` becomes the call's authority."""
        import grpc
        from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

        # Each check gets its own channel and pool, as gRPC backs off after a refused connection.
        options: list[tuple[str, int | str]]
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        metadata = dict(headers)
        if authority := metadata.pop("host", None):
            options.append(("grpc.default_authority", authority))
        async with grpc.aio.insecure_channel(join_address(self.address, port), options) as channel:
            check: grpc.aio.UnaryUnaryMultiCallable[HealthCheckRequest, HealthCheckResponse | None]
            check = channel.unary_unary(
                "/grpc.health.v1.Health/Check",
                HealthCheckRequest.SerializeToString,
                HealthCheckResponse.FromString,
            )
            request = HealthCheckRequest(service=service)
            try:
                reply = await check(request, timeout=timeout_s, metadata=tuple(metadata.items()))
            except grpc.aio.AioRpcError as error:
                name = error.code().name
                raise ProbeFailed(f"gRPC status {name}", _GRPC_REMEDIES.get(name, "")) from None
        if reply is None or reply.status != HealthCheckResponse.SERVING:
            raise ProbeFailed("gRPC health is not SERVING")


KEY_REMEDY = "give the server's key in probe_headers"
_GRPC_REMEDIES = {
    "UNAUTHENTICATED": KEY_REMEDY,
    "PERMISSION_DENIED": KEY_REMEDY,
    "UNIMPLEMENTED": "add the standard health service to the server, or remove health",
    "NOT_FOUND": "check the service's name in health",
}


def _no_connection(error: OSError, port: int) -> ProbeFailed:
    reason = os.strerror(error.errno).lower() if error.errno else "no answer"
    return ProbeFailed(f"{reason} on port {port}", listening=False)

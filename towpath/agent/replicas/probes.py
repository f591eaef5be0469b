"""The requests that the agent sends to its own replicas."""

import asyncio
import os
import socket
from dataclasses import dataclass

import aiohttp
from yarl import URL

from towpath.agent.replicas.info import MAX_REPLY_BYTES
from towpath.config.app import GRPC_HEALTH
from towpath.config.units import join_address
from towpath.system.http import MAX_HEADER_BYTES
from towpath.wire.assignment import ReplicaOrder


@dataclass
class ProbeFailed(Exception):
    reason: str
    """Any reader may see this, so it quotes nothing from the spec or from the reply."""
    listening: bool = True


class Probes:
    def __init__(self, address: str) -> None:
        self._address = address
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def check(self, order: ReplicaOrder, timeout_s: float) -> None:
        """Every port must accept, and the app's own check, if it has one, must pass."""
        health = order.run.health or ""
        for port in order.ports.values():
            await self._connect(port, timeout_s)
        if health.startswith("/"):
            status, _ = await self.get(order.ports["http"], health, timeout_s)
            if not 200 <= status < 400:
                raise ProbeFailed(f"HTTP {status}")
        elif health:
            service = health.removeprefix(GRPC_HEALTH).removeprefix(":")
            await _ask_grpc(join_address(self._address, order.ports["grpc"]), service, timeout_s)

    async def _connect(self, port: int, timeout_s: float) -> None:
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        with socket.socket(family) as probe:
            probe.setblocking(False)
            try:
                async with asyncio.timeout(timeout_s):
                    await asyncio.get_running_loop().sock_connect(probe, (self._address, port))
            except OSError as error:
                reason = os.strerror(error.errno).lower() if error.errno else "no answer"
                raise ProbeFailed(f"{reason} on port {port}", listening=False) from None

    async def get(self, port: int, path: str, timeout_s: float) -> tuple[int, bytes]:
        """The status and the body, which is cut one byte past `MAX_REPLY_BYTES`."""
        # A connection that stayed open would occupy a server that takes one at a time.
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": "towpath-probe", "Accept-Encoding": "identity"},
            timeout=aiohttp.ClientTimeout(total=None),
            auto_decompress=False,
            max_field_size=MAX_HEADER_BYTES,
        )
        url = URL(f"http://{join_address(self._address, port)}{path}", encoded=True)
        try:
            async with (
                asyncio.timeout(timeout_s),
                self._session.get(url, allow_redirects=False) as response,
            ):
                body = bytearray()
                while chunk := await response.content.read(MAX_REPLY_BYTES + 1 - len(body)):
                    body += chunk
                return response.status, bytes(body)
        except TimeoutError:
            raise ProbeFailed(f"no answer in {timeout_s:g}s") from None
        except aiohttp.ClientError:
            raise ProbeFailed("no valid HTTP reply") from None


async def _ask_grpc(target: str, service: str, timeout_s: float) -> None:
    import grpc
    from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

    # Each check gets its own channel and pool, because gRPC backs off after a refused connection.
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    async with grpc.aio.insecure_channel(target, options) as channel:
        check: grpc.aio.UnaryUnaryMultiCallable[HealthCheckRequest, HealthCheckResponse | None]
        check = channel.unary_unary(
            "/grpc.health.v1.Health/Check",
            HealthCheckRequest.SerializeToString,
            HealthCheckResponse.FromString,
        )
        try:
            reply = await check(HealthCheckRequest(service=service), timeout=timeout_s)
        except grpc.aio.AioRpcError as error:
            raise ProbeFailed(f"gRPC status {error.code().name}") from None
    if reply is None or reply.status != HealthCheckResponse.SERVING:
        raise ProbeFailed("gRPC health is not SERVING")

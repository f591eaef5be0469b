"""One worker's connections to providers, and its memory of which ones fail."""

import asyncio
import ssl
import time
from collections import Counter
from collections.abc import Iterator
from functools import cache, partial
from urllib.parse import urlsplit

from towpath.gateway.connection import Connection
from towpath.gateway.errors import ApiError
from towpath.gateway.files import Provider
from towpath.gateway.upstream import Pool, Reply, Upstream

CONNECT_S = 10.0
IDLE_S = 4.0
"""Common servers close an idle connection after 5 s, and a request must not race with that."""
FAILURES_BEFORE_REST = 3
REST_S = 30.0


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


class ProviderUpstream(Upstream):
    """It closes itself if the provider is silent for too long, as a proxy would for a replica."""

    def __init__(self, timeout_s: float) -> None:
        super().__init__()
        self._timeout_s, self._heard_at = timeout_s, 0.0
        self._timer: asyncio.TimerHandle | None = None

    async def send(self, head: bytes, body: Iterator[bytes]) -> Reply:
        self._heard_at = self._loop.time()
        return await super().send(head, body)

    def _check_silence(self) -> None:
        if self.whole or not self.transport.is_reading():  # It is idle, or its client is slow.
            self._heard_at = self._loop.time()
        if (left_s := self._heard_at + self._timeout_s - self._loop.time()) > 0:
            self._timer = self._loop.call_later(left_s, self._check_silence)
        else:
            self.timed_out = True
            self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._check_silence()

    def data_received(self, data: bytes) -> None:
        self._heard_at = self._loop.time()
        super().data_received(data)

    def connection_lost(self, error: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        self.whole |= self._ends_at_close and error is None and not self.timed_out
        Connection.connection_lost(self, error)


class ProviderPool(Pool):
    idle_s = IDLE_S

    def __init__(self, url: str, timeout_s: float) -> None:
        super().__init__(url)
        self._timeout_s = timeout_s

    async def connect(self) -> Upstream:
        url, loop = urlsplit(self._address), asyncio.get_running_loop()
        tls = _tls() if url.scheme == "https" else None
        protocol, port = (
            partial(ProviderUpstream, self._timeout_s),
            url.port or (443 if tls else 80),
        )
        async with asyncio.timeout(CONNECT_S):
            return (await loop.create_connection(protocol, url.hostname or "", port, ssl=tls))[1]


def unreachable(model: str, error: OSError) -> ApiError:
    if isinstance(error, ssl.SSLCertVerificationError):
        cause = f"has a certificate that is not trusted ({error.verify_message.rstrip('.')})"
        remedy = "check its url, or name its CA in the agents' SSL_CERT_FILE"
    else:
        cause = f"cannot be reached ({error.strerror or 'no answer'})"
        remedy = "try again, or check its url"
    return ApiError(502, f"The provider of {model} {cause}; {remedy}.")


def no_answer(model: str, *, timed_out: bool) -> ApiError:
    if timed_out:
        cause = f"The provider of {model} was silent for its request_timeout"
        return ApiError(504, f"{cause}; ask for a stream, or raise that.")
    return ApiError(502, f"The provider of {model} closed the connection; try again.")


class Providers:
    def __init__(self) -> None:
        self._pools: dict[tuple[str, float], ProviderPool] = {}
        self._failures = Counter[str]()
        self._rests_until: dict[str, float] = {}

    def pool(self, provider: Provider) -> Pool:
        if (terms := (provider.url, provider.timeout_s)) not in self._pools:
            self._pools[terms] = ProviderPool(*terms)
        return self._pools[terms]

    def drop_idle(self) -> None:
        for pool in self._pools.values():
            pool.drop_idle()

    def is_resting(self, model: str) -> bool:
        """Whether the model's provider has just failed, so that other models go first."""
        return time.monotonic() < self._rests_until.get(model, 0)

    def failed(self, model: str, *, for_all: bool) -> None:
        """One error may be due to its request alone, so only several in a row cause a rest."""
        self._failures[model] += 1
        if for_all or self._failures[model] >= FAILURES_BEFORE_REST:
            self._rests_until[model] = time.monotonic() + REST_S

    def answered(self, model: str) -> None:
        self._failures.pop(model, None)
        self._rests_until.pop(model, None)

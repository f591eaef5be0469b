"""Private. Getting one request to a controller that can answer it."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import aiohttp
from pydantic import ValidationError

from towpath.client.access import Access
from towpath.client.errors import ApiError, ReplyLost, TowpathError, Unreachable
from towpath.client.http import FAILED, cause
from towpath.system.http import NOT_SENT, send_once
from towpath.wire.status import Problem

CONNECT_TIMEOUT_S = 3.0
PROBE_TIMEOUT_S = 3.0
REQUEST_TIMEOUT_S = 30.0
RETRY_READS_FOR_S = 10.0
"""How long a read is retried while the answer is 503. It is longer than a leader election."""


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    query: Sequence[tuple[str, str]] = ()
    body: bytes | None = field(default=None, repr=False)
    writes: bool = False
    timeout_s: float = REQUEST_TIMEOUT_S


_PROBE = Call("GET", "/v1/client-key", timeout_s=PROBE_TIMEOUT_S)
"""A request that finds a working controller: any token may send it, and only a leader answers."""


class Transport:
    def __init__(self, access: Access) -> None:
        self.url = access.urls[0]
        """The controller that answered last."""
        self._urls = access.urls
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=access.tls(), limit=0),
            headers={"Authorization": f"Bearer {access.token}"},
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def send(self, call: Call) -> bytes:
        if len(self._urls) > 1 and call.timeout_s > PROBE_TIMEOUT_S:
            # A write is never repeated, so a probe first rules out a frozen controller.
            await self._read(_PROBE)
        return await (self._write(call) if call.writes else self._read(call))

    async def _write(self, call: Call) -> bytes:
        url = self.url
        try:
            return await self._ask(url, call)
        except NOT_SENT as error:
            raise _unreachable({url: error}) from error
        except FAILED as error:
            raise ReplyLost(
                f"The controller at {url} did not reply ({cause(error)}), and may have made "
                "the change; look at `towpath status` before you repeat it."
            ) from error

    async def _read(self, call: Call) -> bytes:
        deadline, pause_s = time.monotonic() + RETRY_READS_FOR_S, 0.05
        while True:
            failures: dict[str, Exception] = {}
            refusal: ApiError | None = None
            for url in sorted(self._urls, key=lambda url: url != self.url):
                try:
                    body = await self._ask(url, call)
                except FAILED as error:
                    failures[url] = error
                except ApiError as error:
                    if error.status not in (502, 503, 504):
                        raise
                    refusal = error
                else:
                    self.url = url
                    return body
            if refusal is None:
                raise _unreachable(failures)
            if time.monotonic() > deadline:
                raise refusal
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, 0.5)

    async def _ask(self, url: str, call: Call) -> bytes:
        async with self.session.request(
            call.method,
            url + call.path,
            params=call.query,
            data=call.body,
            headers={"Content-Type": "application/json"} if call.body is not None else None,
            allow_redirects=False,
            middlewares=[send_once] if call.writes else [],
            timeout=aiohttp.ClientTimeout(total=call.timeout_s, connect=CONNECT_TIMEOUT_S),
        ) as response:
            body = await response.read()
        if response.status >= 300:
            raise _refusal(url, response.status, body)
        return body


def _refusal(url: str, status: int, body: bytes) -> ApiError:
    try:
        problem = Problem.model_validate_json(body)
    except ValidationError:
        return ApiError(
            f"{url} answered {status}, and not as a Towpath controller does; "
            "check TOWPATH_CONTROLLER.",
            status,
        )
    if status == 401:
        return ApiError(f"The controller at {url} refused the token; check TOWPATH_TOKEN.", status)
    return ApiError(problem.error, status, problem.field)


def _unreachable(failures: Mapping[str, Exception]) -> TowpathError:
    where = " or ".join(f"{url} ({cause(error)})" for url, error in failures.items())
    untrusted = any(
        isinstance(error, aiohttp.ClientConnectorCertificateError) for error in failures.values()
    )
    remedy = (
        "set TOWPATH_CA_FILE to the CA that signed it, and use a name that it covers"
        if untrusted
        else "check that it runs, and that TOWPATH_CONTROLLER names it"
    )
    return Unreachable(f"Cannot reach the controller at {where}; {remedy}.")

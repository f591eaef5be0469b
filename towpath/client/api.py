"""Calls the controller's API, for the CLI and the public client."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import aiohttp
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from towpath.client.access import find_access
from towpath.client.errors import ApiError, ReplyLost, TowpathError, Unreachable
from towpath.client.http import FAILED, cause
from towpath.config.names import check_name
from towpath.longpoll.client import Controllers, Subscription
from towpath.system.http import NOT_SENT, send_once
from towpath.system.trust import Untrusted
from towpath.wire.status import Changes, ClientKey, Problem, Status

Reply = TypeVar("Reply", bound=BaseModel)
Flag = bool | str | None

CONNECT_TIMEOUT_S = 3.0
PROBE_TIMEOUT_S = 3.0
REQUEST_TIMEOUT_S = 30.0
LONGEST_SILENCE_S = 120.0
RETRY_READS_FOR_S = 10.0
"""How long a read is retried while the answer is 503. It is longer than a leader election."""
MOST_NAMES = 50
"""More apps than this may not fit in a URL, so the whole status is read and narrowed here."""
CLIENT_KEY = "/v1/client-key"
"""Any token may ask for this, and only a leader answers, so it also finds a working controller."""


def path_of(kind: Literal["app", "node", "key", "token", "run"], name: str) -> str:
    """Like `/v1/apps/web`. The name is checked, since `..` or `a/restart` would lead elsewhere."""
    try:
        return f"/v1/{kind}s/{check_name(name)}"
    except ValueError as error:
        raise ApiError(f"The {kind} name {error}.", 422) from None


class Api:
    """Use it with `async with`. Every failure is a `TowpathError`."""

    def __init__(
        self,
        controller: str | Sequence[str] | None = None,
        token: str | None = None,
        ca_file: str | Path | None = None,
    ) -> None:
        self.access = find_access(controller, token, ca_file)
        self._opened: aiohttp.ClientSession | None = None
        self.url = self.access.urls[0]
        """The controller that answered last."""

    async def __aenter__(self) -> Self:
        self._opened = aiohttp.ClientSession(
            connector=self.access.connector(),
            headers={"Authorization": f"Bearer {self.access.token}"},
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        session, self._opened = self.session, None
        await session.close()

    @property
    def session(self) -> aiohttp.ClientSession:
        if self._opened is None:
            raise TowpathError("The client is not open; use it inside `async with`.")
        return self._opened

    @property
    def _urls(self) -> list[str]:
        return sorted(self.access.urls, key=lambda url: url != self.url)

    def subscribe(self, key: str, **options: Any) -> Subscription:
        """Follow a feed. It retries even a refused token, so check that with a call first."""
        return Subscription(self.session, Controllers(self._urls), key, **options)

    async def client_key(self) -> ClientKey:
        return await self.get(ClientKey, CLIENT_KEY)

    async def status(self, apps: Sequence[str] = (), node: str | None = None) -> Status:
        """The cluster's status, narrowed to these apps and this node if any are given."""
        if len(apps) > MOST_NAMES:
            whole, named = await self.status(), set(apps)
            return whole.model_copy(
                update={
                    "apps": {name: each for name, each in whole.apps.items() if name in named},
                    "nodes": {name: each for name, each in whole.nodes.items() if name == node},
                }
            )
        return await self.get(Status, "/v1/status", app=list(apps), node=node)

    async def apply(self, file: BaseModel | Mapping[str, Any], **flags: Flag) -> Changes:
        return await self.change(Changes, "POST", "/v1/apply", file, **flags)

    async def get(self, reply: type[Reply], path: str, **query: str | list[str] | None) -> Reply:
        given = {name: value for name, value in query.items() if value is not None}
        return self.parse(reply, await self.read("GET", path, params=given))

    async def read(self, method: str, path: str, body: object = None, **options: Any) -> bytes:
        """Send a request that changes nothing, and so may be repeated."""
        await self._find_controller()
        return await self._ask_any(method, path, body, **options)

    async def change(
        self, reply: type[Reply], method: str, path: str, body: object = None, **flags: Flag
    ) -> Reply:
        """Send a request that must not be repeated."""
        await self._find_controller()
        url, query = (
            self.url,
            {name: "1" if flag is True else flag for name, flag in flags.items() if flag},
        )
        try:
            data = await self._ask(url, method, path, body, params=query, middlewares=[send_once])
        except NOT_SENT as error:
            raise _unreachable({url: error}) from error
        except FAILED as error:
            raise ReplyLost(
                f"The controller at {url} did not reply ({cause(error)}), and may have made "
                "the change; look at `towpath status` before you repeat it."
            ) from error
        return self.parse(reply, data)

    @asynccontextmanager
    async def stream(
        self, method: str, path: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """For a request or reply of any size. It is sent once."""
        await self.client_key()
        timeout = aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_S, sock_read=LONGEST_SILENCE_S)
        try:
            async with self.session.request(
                method,
                self.url + path,
                timeout=timeout,
                middlewares=[send_once],
                allow_redirects=False,
                **options,
            ) as response:
                if response.status >= 300:
                    raise _refusal(self.url, response.status, await response.read())
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ReplyLost(
                f"The controller at {self.url} broke off ({cause(error)}); "
                "look at `towpath status`, and try again."
            ) from error

    def parse(self, reply: type[Reply], data: bytes) -> Reply:
        try:
            return reply.model_validate_json(data)
        except ValidationError as error:
            raise TowpathError(
                f"The answer of {self.url} is not understood; "
                "check that it is a Towpath controller of this release."
            ) from error

    async def _find_controller(self) -> None:
        """Pass over frozen controllers with a quick request, before one that may take long."""
        if len(self._urls) > 1:
            await self._ask_any("GET", CLIENT_KEY, None, timeout_s=PROBE_TIMEOUT_S)

    async def _ask_any(self, method: str, path: str, body: object, **options: Any) -> bytes:
        deadline, pause_s = time.monotonic() + RETRY_READS_FOR_S, 0.05
        while True:
            failures: dict[str, Exception] = {}
            refusal: ApiError | None = None
            for url in self._urls:
                try:
                    data = await self._ask(url, method, path, body, **options)
                except FAILED as error:
                    failures[url] = error
                    if isinstance(error, Untrusted) and error.status == 401:
                        raise ApiError(str(error), 401) from error
                    if isinstance(error, Untrusted) and error.status == 503:
                        refusal = ApiError(str(error), 503)
                except ApiError as error:
                    if error.status not in (502, 503, 504):
                        raise
                    refusal = error
                else:
                    self.url = url
                    return data
            if refusal is None:
                raise _unreachable(failures)
            if time.monotonic() > deadline:
                raise refusal
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, 0.5)

    async def _ask(
        self,
        url: str,
        method: str,
        path: str,
        body: object,
        timeout_s: float = REQUEST_TIMEOUT_S,
        **options: Any,
    ) -> bytes:
        async with self.session.request(
            method,
            url + path,
            data=_encode(body),
            headers=None if body is None else {"Content-Type": "application/json"},
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=timeout_s, connect=CONNECT_TIMEOUT_S),
            **options,
        ) as response:
            data = await response.read()
        if response.status >= 300:
            raise _refusal(url, response.status, data)
        return data


def _encode(body: object) -> bytes | None:
    if body is None or isinstance(body, bytes):
        return body
    if isinstance(body, BaseModel):
        return body.model_dump_json(exclude_unset=True).encode()
    return to_json(body)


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
    if untrusted := [error for error in failures.values() if isinstance(error, Untrusted)]:
        return Unreachable(str(untrusted[0]))
    where = " or ".join(f"{url} ({cause(error)})" for url, error in failures.items())
    remedy = "check that it runs, and that TOWPATH_CONTROLLER names it"
    return Unreachable(f"Cannot reach the controller at {where}; {remedy}.")

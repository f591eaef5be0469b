"""Private. The controller's API, one method per route, for the CLI and the public client."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from towpath.client.access import find_access
from towpath.client.errors import ApiError, TowpathError
from towpath.client.transport import Call, Transport
from towpath.config.app import AppFile, AppSpec, check_name
from towpath.longpoll.client import Endpoints, Subscription
from towpath.wire.assignment import Logging
from towpath.wire.base import Wire
from towpath.wire.keys import CreatedKey, KeyInfo, Keys, Models, ModelStatus, Usage
from towpath.wire.report import LogPage, LogQuery
from towpath.wire.status import (
    Change,
    Changes,
    ClientKey,
    Finding,
    Revisions,
    Role,
    Status,
    TokenInfo,
)

Reply = TypeVar("Reply", bound=BaseModel)

MOST_NAMES = 50
"""More apps than this may not fit in a URL, so the whole status is read and narrowed here."""


class Restored(Wire):
    cluster: str
    apps: int


class _Apps(Wire):
    apps: dict[str, AppSpec]


class _Tokens(Wire):
    tokens: list[TokenInfo]


class _Findings(Wire):
    findings: list[Finding]


class Api:
    """Use it with `async with`. Every failure is a `TowpathError`."""

    def __init__(
        self,
        controller: str | Sequence[str] | None = None,
        token: str | None = None,
        ca_file: str | Path | None = None,
    ) -> None:
        self.access = find_access(controller, token, ca_file)
        self._opened: Transport | None = None

    async def __aenter__(self) -> Self:
        self._opened = Transport(self.access)
        return self

    async def __aexit__(self, *_: object) -> None:
        transport, self._opened = self._transport, None
        await transport.session.close()

    @property
    def _transport(self) -> Transport:
        if self._opened is None:
            raise TowpathError("The client is not open; use it inside `async with`.")
        return self._opened

    @property
    def url(self) -> str:
        """The controller that answered last."""
        return self._transport.url

    def subscribe(
        self,
        key: str,
        *,
        wait_s: float = 30,
        accept: Callable[[str, int], str | None] | None = None,
    ) -> Subscription:
        """Follow a feed. It retries even a refused token, so check that with a call first."""
        endpoints = Endpoints(sorted(self.access.urls, key=lambda url: url != self.url))
        return Subscription(self._transport.session, endpoints, key, wait_s=wait_s, accept=accept)

    async def healthz(self) -> None:
        await self._transport.send(Call("GET", "/healthz"))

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
        query = [("app", app) for app in apps] + ([("node", node)] if node else [])
        return await self._call(Status, Call("GET", "/v1/status", query))

    async def apps(self) -> dict[str, AppSpec]:
        return (await self._call(_Apps, Call("GET", "/v1/apps"))).apps

    async def get_app(self, name: str) -> AppSpec:
        return await self._call(AppSpec, Call("GET", _app(name)))

    async def put_app(
        self, name: str, spec: AppSpec | Mapping[str, Any], *, dry_run: bool = False
    ) -> Change:
        return await self._call(Change, _write("PUT", _app(name), spec, dry_run=dry_run))

    async def delete_app(self, name: str) -> Change:
        return await self._call(Change, _write("DELETE", _app(name)))

    async def apply(
        self, file: AppFile | Mapping[str, Any], *, dry_run: bool = False, prune: bool = False
    ) -> Changes:
        call = _write("POST", "/v1/apply", file, dry_run=dry_run, prune=prune)
        return await self._call(Changes, call)

    async def scale(self, name: str, replicas: int) -> Change:
        call = _write("POST", f"{_app(name)}/scale", {"replicas": replicas})
        return await self._call(Change, call)

    async def restart(self, name: str) -> Change:
        return await self._call(Change, _write("POST", f"{_app(name)}/restart"))

    async def rollback(self, name: str, revision: int | None = None) -> Change:
        body = None if revision is None else {"revision": revision}
        return await self._call(Change, _write("POST", f"{_app(name)}/rollback", body))

    async def promote(self, name: str) -> Change:
        return await self._call(Change, _write("POST", f"{_app(name)}/promote"))

    async def wake(self, name: str) -> None:
        await self._transport.send(_write("POST", f"{_app(name)}/wake"))

    async def revisions(self, name: str) -> Revisions:
        return await self._call(Revisions, Call("GET", f"{_app(name)}/revisions"))

    async def logs(self, name: str, query: LogQuery) -> LogPage:
        return await self._call(LogPage, Call("POST", f"{_app(name)}/logs", body=_encode(query)))

    async def drain(self, node: str, *, force: bool = False) -> None:
        await self._transport.send(_write("POST", f"{_node(node)}/drain", force=force))

    async def undrain(self, node: str) -> None:
        await self._transport.send(_write("POST", f"{_node(node)}/undrain"))

    async def reload(self, node: str) -> None:
        await self._transport.send(_write("POST", f"{_node(node)}/reload"))

    async def forget(self, node: str) -> None:
        await self._transport.send(_write("DELETE", _node(node)))

    async def shutdown(self) -> None:
        await self._transport.send(_write("POST", "/v1/shutdown"))

    async def resume(self) -> None:
        await self._transport.send(_write("POST", "/v1/resume"))

    async def tokens(self) -> list[TokenInfo]:
        return (await self._call(_Tokens, Call("GET", "/v1/tokens"))).tokens

    async def create_token(self, role: Role) -> TokenInfo:
        return await self._call(TokenInfo, _write("POST", "/v1/tokens", {"role": role}))

    async def revoke_token(self, token_id: str) -> None:
        await self._transport.send(
            _write("DELETE", f"/v1/tokens/{checked_name(token_id, 'token id')}")
        )

    async def keys(self) -> list[KeyInfo]:
        return (await self._call(Keys, Call("GET", "/v1/keys"))).keys

    async def create_key(self, fields: Mapping[str, object]) -> CreatedKey:
        return await self._call(CreatedKey, _write("POST", "/v1/keys", fields))

    async def revoke_key(self, name: str) -> None:
        await self._transport.send(_write("DELETE", f"/v1/keys/{checked_name(name, 'key name')}"))

    async def usage(self, since: str | None = None) -> Usage:
        query = [] if since is None else [("since", since)]
        return await self._call(Usage, Call("GET", "/v1/usage", query))

    async def models(self) -> list[ModelStatus]:
        return (await self._call(Models, Call("GET", "/v1/models"))).models

    async def client_key(self) -> ClientKey:
        return await self._call(ClientKey, Call("GET", "/v1/client-key"))

    async def logging(self) -> Logging:
        return await self._call(Logging, Call("GET", "/v1/logging"))

    async def set_logging(self, logging: Logging) -> None:
        await self._transport.send(_write("PUT", "/v1/logging", logging))

    async def backup(self) -> bytes:
        return await self._transport.send(Call("GET", "/v1/backup"))

    async def restore(self, backup: bytes, *, force: bool = False) -> Restored:
        return await self._call(Restored, _write("POST", "/v1/restore", backup, force=force))

    async def doctor(self) -> list[Finding]:
        return (await self._call(_Findings, Call("GET", "/v1/doctor"))).findings

    async def _call(self, reply: type[Reply], call: Call) -> Reply:
        body = await self._transport.send(call)
        try:
            return reply.model_validate_json(body)
        except ValidationError as error:
            raise TowpathError(
                f"The answer of {self.url} to {call.path} is not understood; "
                "check that it is a Towpath controller of this release."
            ) from error


def _write(method: str, path: str, body: object = None, **flags: bool) -> Call:
    query = [(name, "1") for name, chosen in flags.items() if chosen]
    return Call(method, path, query, _encode(body), writes=True)


def _encode(body: object) -> bytes | None:
    if body is None or isinstance(body, bytes):
        return body
    if isinstance(body, BaseModel):
        return body.model_dump_json(exclude_unset=True).encode()
    return to_json(body)


def _app(name: str) -> str:
    return f"/v1/apps/{checked_name(name, 'app name')}"


def _node(name: str) -> str:
    return f"/v1/nodes/{checked_name(name, 'node name')}"


def checked_name(name: str, kind: str) -> str:
    """Validate a name for a URL, in which `..` or `a/restart` would lead to another route."""
    try:
        return check_name(name)
    except ValueError as error:
        raise ApiError(f"The {kind} {error}.", 422) from None

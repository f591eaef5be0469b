"""The entry point of the Python API."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from towpath.client.api import Api, path_of
from towpath.client.app import App
from towpath.client.connection import Connection
from towpath.client.errors import TowpathError
from towpath.wire.status import Change, Status


class Client:
    """Use it with `async with`, on one event loop, and keep it for as long as the program runs.

    What is not given comes from TOWPATH_CONTROLLER, TOWPATH_TOKEN and TOWPATH_CA_FILE, or else
    from a `towpath up` on this machine.
    """

    def __init__(
        self,
        controller: str | Sequence[str] | None = None,
        token: str | None = None,
        ca_file: str | Path | None = None,
    ) -> None:
        self._api = Api(controller, token, ca_file)
        self._connection: Connection | None = None

    async def __aenter__(self) -> Self:
        self._connection = Connection(await self._api.__aenter__())
        return self

    async def __aexit__(self, *_: object) -> None:
        connection, self._connection = self._connection, None
        try:
            if connection:
                await connection.close()
        finally:
            await self._api.__aexit__()

    def app(self, name: str, *, protocol: Literal["http", "grpc"] | None = None) -> App:
        """An app that serves both protocols is taken as HTTP, unless `protocol` says otherwise."""
        if self._connection is None:
            raise TowpathError("The client is not open; use it inside `async with`.")
        path_of("app", name)  # This refuses a name that no app can have.
        return App(self._connection, name, protocol)

    async def apply(
        self, app_file: Mapping[str, Any], *, dry_run: bool = False, prune: bool = False
    ) -> dict[str, Change]:
        """Store all of `{"apps": {NAME: SPEC}}`, or none of it. It does not wait for replicas."""
        return (await self._api.apply(app_file, dry_run=dry_run, prune=prune)).apps

    async def status(self) -> Status:
        """What `towpath status --json` prints."""
        return await self._api.status()

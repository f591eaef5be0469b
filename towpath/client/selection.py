"""A chosen replica, and the right to send it one request."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
from pydantic import ValidationError

from towpath.client.errors import SelectionError, TowpathError
from towpath.client.http import node_session
from towpath.client.lease import Lease
from towpath.client.policy import Replica
from towpath.client.ticket import Ticket, send


class Selection:
    """Made by `App.choose_replica` or `Selection.from_dict`, and valid inside that `async with`."""

    def __init__(
        self,
        ticket: Ticket,
        session: aiohttp.ClientSession,
        lease: Lease | None = None,
        on_release: Callable[["Selection"], None] | None = None,
    ) -> None:
        self._ticket = ticket
        self._session = session
        self._lease = lease
        self._on_release = on_release
        self._response: aiohttp.ClientResponse | None = None
        self._dispatched = False
        self._released = False
        self._failed = False

    def __repr__(self) -> str:
        return f"<Selection of {self.replica_id} at {self.address}>"

    @property
    def replica(self) -> Replica:
        return self._ticket.replica

    @property
    def replica_id(self) -> str:
        return self.replica.replica_id

    @property
    def address(self) -> str:
        """The replica's own IP:PORT."""
        return self.replica.address

    @property
    def node(self) -> str | None:
        return self.replica.node

    @property
    def zone(self) -> str | None:
        return self.replica.zone

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The `metadata` that the replica's `info` path gave when it became ready."""
        return self.replica.metadata

    @property
    def reserved(self) -> bool:
        """Whether a slot of the app's limit was taken for it."""
        return self._ticket.reserved

    @property
    def grpc_address(self) -> str:
        """Where to open a channel. If `ca` is set, the channel needs TLS."""
        self._need_protocol("grpc")
        return self._ticket.via[0]

    @property
    def ca(self) -> str | None:
        """The PEM of the CA that verifies `grpc_address` as `node.towpath`. None on loopback."""
        return self._ticket.ca

    @property
    def grpc_metadata(self) -> tuple[tuple[str, str], ...]:
        """What to send with one call on that channel."""
        self._need_protocol("grpc")
        self._need_unused()
        ticket = self._ticket
        headers = ticket.pin_headers() | ticket.model_headers() | ticket.trace_headers()
        return (("application", ticket.app), *headers.items())

    async def dispatch(
        self,
        method: str,
        path: str,
        *,
        json: Any = None,
        data: bytes | str | AsyncIterable[bytes] | None = None,
        params: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout_s: float = 3600,
    ) -> aiohttp.ClientResponse:
        """Send the one request, and return when the reply's headers have come.

        `path` is what the replica sees, without the app's route. `timeout_s` is the longest
        silence. Read or stream the body before the selection is released.
        """
        self._need_protocol("http")
        self._need_unused()
        if not path.startswith("/"):
            raise SelectionError(f"The path {path[:80]!r} does not start with '/'; add one.")
        self._dispatched = True
        content = {"params": params, "json": json, "data": data}
        try:
            response = await send(
                self._session, self._ticket, method, path, headers or {}, timeout_s, **content
            )
        except BaseException as error:
            self._failed = isinstance(error, TowpathError)
            self._close()
            raise
        self._response = response
        if self._released:
            response.close()
        return response

    async def release(self) -> None:
        """Close the response and free the slot. Doing so again is harmless."""
        self._close()
        if self._lease:
            await asyncio.shield(self._lease.release())

    def to_dict(self) -> dict[str, Any]:
        """JSON data for `from_dict`. The slot stays yours, so stay in your block until it is used.

        It has no token, but whoever has it can send a request to this replica.
        """
        self._need_unused()
        trace = self._ticket.trace_headers()
        return self._ticket.model_copy(update={"trace": trace}).document()

    @classmethod
    @asynccontextmanager
    async def from_dict(cls, data: Mapping[str, Any]) -> AsyncIterator["Selection"]:
        """Take up a selection that was passed on. It needs no client, token or controller."""
        try:
            ticket = Ticket.model_validate(data)
        except ValidationError as error:
            raise SelectionError(
                "This is not a selection, or it is from a newer Towpath; "
                "pass on what to_dict() returned, unchanged."
            ) from error
        async with node_session() as session:
            selection = cls(ticket, session)
            try:
                yield selection
            finally:
                selection._close()

    def _close(self) -> None:
        if self._released:
            return
        self._released = True
        if self._response is not None:
            self._response.close()
        if self._lease:
            self._lease.release()
        if self._on_release:
            self._on_release(self)

    def _need_unused(self) -> None:
        if self._dispatched or self._released:
            what = "dispatched" if self._dispatched else "released"
            raise SelectionError(f"This selection was already {what}; choose again.")

    def _need_protocol(self, protocol: str) -> None:
        if self._ticket.protocol != protocol:
            raise SelectionError(
                f"This selection is for {self._ticket.protocol}; "
                f"choose from client.app({self._ticket.app!r}, protocol={protocol!r})."
            )

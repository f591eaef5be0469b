"""A ticket says how to reach a chosen replica; `send` sends one request with it."""

import asyncio
import time
from collections.abc import AsyncIterable, Mapping
from typing import Any, Literal

import aiohttp
from multidict import CIMultiDict
from pydantic import Field

from towpath.client.errors import ReplyLost, SelectionError, Unreachable
from towpath.client.http import FAILED, cause, node_url
from towpath.client.policy import Replica
from towpath.client.trace import current_trace
from towpath.config.names import Name
from towpath.config.units import IpAndPort
from towpath.spec.run import Protocol
from towpath.system.http import NOT_SENT
from towpath.wire.base import Wire
from towpath.wire.targets import GROUP_HEADER, PIN_HEADER, REFUSED_HEADER, group_key

CONNECT_TIMEOUT_S = 2.0
CATCH_UP_S = 1.0
"""How long a refused request without a reservation is retried. The client may have learned of a
new replica before the proxy has."""


class Ticket(Wire):
    """A ticket contains no token and no key, so it can be handed to a replica."""

    version: Literal[1]
    app: Name
    protocol: Protocol
    replica: Replica
    via: list[IpAndPort] = Field(min_length=1, max_length=8)
    """Peer ports to try in order; or, with no pin, the replica's own address."""
    pin: str | None = Field(None, pattern="^[0-9a-f]{32}$", repr=False)
    ca: str | None = Field(None, repr=False)
    """Set if the peer ports are to be called with TLS."""
    reserved: bool = False
    model_id: str | None = None
    trace: dict[str, str] = {}

    def pin_headers(self) -> dict[str, str]:
        if self.pin is None:
            return {}
        return {GROUP_HEADER: group_key(self.app, self.protocol), PIN_HEADER: self.pin}

    def model_headers(self) -> dict[str, str]:
        names = ("x-model-id", "serve_multiplexed_model_id")
        return dict.fromkeys(names, self.model_id) if self.model_id else {}

    def trace_headers(self) -> dict[str, str]:
        current = current_trace()
        return current if "traceparent" in current else self.trace


async def send(
    session: aiohttp.ClientSession,
    ticket: Ticket,
    method: str,
    path: str,
    headers: Mapping[str, str],
    timeout_s: float,
    **options: Any,
) -> aiohttp.ClientResponse:
    """Tries again only when it is certain that no replica got the request."""
    deadline, pause_s = time.monotonic() + CATCH_UP_S, 0.01
    repeatable = not ticket.reserved and not isinstance(options["data"], AsyncIterable)
    options["headers"] = _with_own_headers(ticket, CIMultiDict(headers))
    options["timeout"] = aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_S, sock_read=timeout_s)
    while True:
        unreached: dict[str, str] = {}
        for address in ticket.via:
            try:
                url, tls = node_url(address, path, ticket.ca)
                response = await session.request(
                    method, url, allow_redirects=False, **tls, **options
                )
            except NOT_SENT as error:
                unreached[address] = cause(error)
                continue
            except FAILED as error:
                raise ReplyLost(
                    f"No reply came from {ticket.replica.replica_id} ({cause(error)}), and the "
                    "request may have run; repeat it only if that is safe."
                ) from error
            if ticket.pin is None or REFUSED_HEADER not in response.headers:
                return response
            response.close()
            if not repeatable:
                raise _refused(ticket)
        if len(unreached) == len(set(ticket.via)):
            where = " or ".join(f"{address} ({why})" for address, why in unreached.items())
            raise Unreachable(f"Cannot reach {ticket.replica.replica_id} at {where}; choose again.")
        if time.monotonic() > deadline:
            raise _refused(ticket)
        await asyncio.sleep(pause_s)
        pause_s *= 2


def _with_own_headers(ticket: Ticket, given: CIMultiDict[str]) -> CIMultiDict[str]:
    headers = CIMultiDict(ticket.model_headers())
    if "traceparent" not in given:
        headers.update(ticket.trace_headers())
    headers.update(given)
    headers.update(ticket.pin_headers())
    return headers


def _refused(ticket: Ticket) -> SelectionError:
    why = "has expired, or was used or released" if ticket.reserved else "is no longer served"
    return SelectionError(f"The selection of {ticket.replica.replica_id} {why}; choose again.")

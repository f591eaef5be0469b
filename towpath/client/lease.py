"""Takes, renews and releases one reservation, at the agent of the app's home proxy."""

import asyncio
import secrets
from contextlib import suppress

import aiohttp

from towpath.client.http import FAILED, node_url
from towpath.config.units import join_address
from towpath.system.http import NOT_SENT
from towpath.wire.report import Reservation
from towpath.wire.targets import Peer

AGENT_TIMEOUT_S = 2.0


class Lease:
    """The client makes the reservation's id (its pin), so it can give the slot back even if the
    agent's answer is lost."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        releases: set[asyncio.Task[None]],
        client_key: str,
        home: Peer,
        ca: str | None,
        reservation: Reservation,
    ) -> None:
        self.pin = secrets.token_hex(16)
        self.home, self._ca = home, ca
        self._session = session
        self._releases = releases
        self._client_key = client_key
        self._reservation = reservation
        self._renewing: asyncio.Task[None] | None = None
        self._releasing: asyncio.Task[None] | None = None

    async def take(self) -> int:
        """Return the agent's HTTP status, 200 if the slot is ours. A failure releases it."""
        try:
            status = await self._ask("PUT")
        except NOT_SENT:
            raise
        except BaseException:
            self.release()
            raise
        if status == 200:
            self._renewing = asyncio.create_task(self._renew())
        elif status >= 500:
            self.release()
        return status

    def release(self) -> asyncio.Task[None]:
        """Start giving the slot back. This is synchronous, so cancellation cannot prevent it."""
        if self._renewing:
            self._renewing.cancel()
        if self._releasing is None:
            self._releasing = asyncio.create_task(self._give_back())
            self._releases.add(self._releasing)
            self._releasing.add_done_callback(self._releases.discard)
        return self._releasing

    async def _renew(self) -> None:
        ttl_s = self._reservation.ttl_s
        while True:
            await asyncio.sleep(ttl_s / 4)
            with suppress(*FAILED):
                await self._ask("PUT")

    async def _give_back(self) -> None:
        """If both tries fail, the reservation expires."""
        for _ in range(2):
            with suppress(*FAILED):
                if self._session.closed or await self._ask("DELETE") < 500:
                    return

    async def _ask(self, method: str) -> int:
        agent = join_address(self.home.ip, self.home.agent_port)
        url, tls = node_url(agent, f"/v1/reservations/{self.pin}", self._ca)
        async with self._session.request(
            method,
            url,
            **tls,
            json=self._reservation.document() if method == "PUT" else None,
            headers={"Authorization": f"Bearer {self._client_key}"},
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=AGENT_TIMEOUT_S),
        ) as response:
            await response.read()
            return response.status

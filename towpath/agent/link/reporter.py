"""Tells the controller what this node has: at once on a change, and otherwise as a heartbeat."""

import asyncio
import os
import random
import secrets
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

import aiohttp
from pydantic import ValidationError

from towpath.agent.link.connection import Connection
from towpath.agent.proxy.traffic import Traffic
from towpath.agent.wakeup import Trouble, Wakeup
from towpath.system.errors import DaemonError
from towpath.system.trust import Untrusted
from towpath.wire.base import Wire
from towpath.wire.report import Receipt, Report
from towpath.wire.security import Credentials, Join
from towpath.wire.status import Problem

FIRST_RETRY_S = 0.05
LONGEST_RETRY_S = 1.0
LEAST_RENEWAL_GAP_S = 3600
"""A clock that is far ahead must not renew the certificate at every report."""

W = TypeVar("W", bound=Wire)


class _Undelivered(Exception):
    def __init__(self, sentence: str, *, refused: bool = False) -> None:
        super().__init__(sentence)
        self.refused = refused
        """The controller answered and said no, which only an operator can change."""


class _WrongToken(_Undelivered):
    pass


class Reporter:
    def __init__(self, connection: Connection, traffic: Traffic, report_due: Wakeup) -> None:
        self.session_id = secrets.token_hex(8)
        self.sequence = 0
        """The number of the report that is being sent."""
        self.acknowledged = 0
        """The number of the last report whose receipt arrived."""
        self.tried = asyncio.Event()
        """Set once the first report has succeeded or failed."""
        self.inherited = False
        """The agent found a proxy or replicas running, so it must not exit when it is refused."""
        self.trouble = Trouble("no contact with the controller", "in contact with the controller")
        self._connection, self._view = connection, connection.view
        self._traffic, self._report_due = traffic, report_due
        self._term: int | None = None
        self._may_renew_at = 0.0

    @property
    def _newcomer(self) -> bool:
        """Whether the node has joined no cluster and has nothing to serve."""
        return self._view.membership.cluster is None and not self.inherited

    async def run(
        self, compose: Callable[[], Report], on_outcome: Callable[[Report, Receipt | None], None]
    ) -> None:
        """Raises `DaemonError` if the node is refused while it has nothing to serve.

        `on_outcome` gets each report with its receipt, or with None if it was not delivered.
        """
        retry_s = FIRST_RETRY_S
        while True:
            self._report_due.clear()
            self.sequence += 1
            report = compose()
            receipt = await self._deliver(report)
            on_outcome(report, receipt)
            self.tried.set()
            if receipt:
                retry_s = FIRST_RETRY_S
                await self._report_due.rest(self._view.settings.report_interval)
            else:
                await asyncio.sleep(retry_s * random.uniform(0.5, 1))
                retry_s = min(2 * retry_s, LONGEST_RETRY_S, self._view.settings.report_interval)

    async def _deliver(self, report: Report) -> Receipt | None:
        link, url = self._connection, self._connection.controllers.url
        try:
            receipt = await self._exchange(url, report)
            if reason := link.accept_controller(receipt.cluster, receipt.term):
                raise _Undelivered(reason, refused=True)
        except _Undelivered as error:
            if error.refused and self._newcomer:
                raise DaemonError(str(error)) from None
            if error.refused:
                link.admitted.clear()
            self._traffic.give_back(report.traffic)
            self.trouble.note(str(error))
            link.controllers.failed(url)
            return None
        if self.trouble.sentence or self._term not in (None, receipt.term):
            # Long polls may still be waiting on a dead connection or on the former leader.
            link.controllers.kick()
        self._term, self.acknowledged = receipt.term, report.sequence
        self.trouble.clear()
        link.admitted.set()
        return receipt

    async def _exchange(self, url: str, report: Report) -> Receipt:
        """Join first if the node has no token of its own, or the controller does not know it."""
        if own := self._view.credentials:
            try:
                if time.time() >= own.renew_at and time.monotonic() >= self._may_renew_at:
                    await self._join(url, report, own.token)
                    self._may_renew_at = time.monotonic() + LEAST_RENEWAL_GAP_S
                return await self._post(url, "report", report, Receipt)
            except _WrongToken:
                if not self._connection.join_token:
                    raise
        await self._join(url, report, self._connection.join_token)
        return await self._post(url, "report", report, Receipt)

    async def _join(self, url: str, report: Report, token: str) -> None:
        asked = Join(agent_id=report.facts.agent_id, cluster=report.cluster)
        given = await self._post(url, "join", asked, Credentials, Authorization=f"Bearer {token}")
        self._connection.take_credentials(given)

    async def _post(self, url: str, action: str, sent: Wire, reply: type[W], **headers: str) -> W:
        # The deadline leaves time to try another controller before this node counts as lost.
        deadline = aiohttp.ClientTimeout(total=max(1, self._view.settings.node_timeout / 4))
        try:
            async with self._connection.session.post(
                f"{url}/v1/nodes/{self._connection.node}/{action}",
                data=sent.model_dump_json().encode(),
                headers={"Content-Type": "application/json", **headers},
                timeout=deadline,
                allow_redirects=False,
            ) as response:
                body = await response.read()
        except Untrusted as error:
            raise _Undelivered(str(error), refused=error.status == 401) from error
        except (aiohttp.ClientError, OSError) as error:
            raise _Undelivered(
                f"Cannot reach the controller at {url} ({_cause(error)}), so the agent keeps "
                "trying; check that it runs, that --controller names it, and that its --listen "
                "lets other machines in."
            ) from error
        return _parsed(url, response.status, body, reply, newcomer=self._newcomer)


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
    return "the connection broke"


def _parsed(url: str, status: int, body: bytes, reply: type[W], *, newcomer: bool) -> W:
    # A controller with a new, empty store rejects the token before it can notice that the node
    # belongs to another cluster, so the message names both causes.
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.TOO_MANY_REQUESTS) and not newcomer:
        raise _WrongToken(
            f"The controller at {url} does not know this agent's token, so the node keeps serving "
            "as it was; if that controller has a new store, restore the cluster's backup there, "
            "and otherwise set TOWPATH_TOKEN to an agent or admin token.",
            refused=True,
        )
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.TOO_MANY_REQUESTS):
        raise _WrongToken(
            f"The controller at {url} refused this agent's token; "
            "set TOWPATH_TOKEN to an agent or admin token of that cluster.",
            refused=True,
        )
    try:
        if status == HTTPStatus.OK:
            return reply.model_validate_json(body)
        problem = Problem.model_validate_json(body)
    except ValidationError:
        raise _Undelivered(
            f"{url} answered with status {status}, and not as a Towpath controller does; "
            "check --controller."
        ) from None
    raise _Undelivered(problem.error, refused=status < HTTPStatus.INTERNAL_SERVER_ERROR)

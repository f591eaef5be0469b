"""Tells the controller what this node has: at once on a change, and otherwise as a heartbeat."""

import asyncio
import os
import random
import secrets
from collections.abc import Callable
from http import HTTPStatus

import aiohttp
from pydantic import ValidationError

from towpath.agent.link.connection import Connection
from towpath.agent.proxy.traffic import Traffic
from towpath.agent.wakeup import Trouble, Wakeup
from towpath.system.errors import DaemonError
from towpath.wire.report import Receipt, Report
from towpath.wire.status import Problem

FIRST_RETRY_S = 0.05
LONGEST_RETRY_S = 1.0


class _Undelivered(Exception):
    def __init__(self, sentence: str, *, refused: bool = False) -> None:
        super().__init__(sentence)
        self.refused = refused
        """The controller answered and said no, which only an operator can change."""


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
            receipt = await self._send(url, report)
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

    async def _send(self, url: str, report: Report) -> Receipt:
        # The deadline leaves time to try another controller before this node counts as lost.
        deadline = aiohttp.ClientTimeout(total=max(1, self._view.settings.node_timeout / 4))
        try:
            async with self._connection.session.post(
                f"{url}/v1/nodes/{self._connection.node}/report",
                data=report.model_dump_json().encode(),
                headers={"Content-Type": "application/json"},
                timeout=deadline,
                allow_redirects=False,
            ) as response:
                body = await response.read()
        except aiohttp.ClientSSLError as error:
            raise _Undelivered(
                f"Cannot set up TLS with the controller at {url} ({error.__cause__}); "
                "check the URL, and name its CA with --ca-file."
            ) from error
        except (aiohttp.ClientError, OSError) as error:
            raise _Undelivered(
                f"Cannot reach the controller at {url} ({_cause(error)}), so the agent keeps "
                "trying; check that it runs, and that --controller names it."
            ) from error
        return _receipt(url, response.status, body, newcomer=self._newcomer)


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
    return "the connection broke"


def _receipt(url: str, status: int, body: bytes, *, newcomer: bool) -> Receipt:
    # A controller with a new, empty store rejects the token before it can notice that the node
    # belongs to another cluster, so the message names both causes.
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.TOO_MANY_REQUESTS) and not newcomer:
        raise _Undelivered(
            f"The controller at {url} does not know this agent's token, so the node keeps serving "
            "as it was; if that controller has a new store, restore the cluster's backup there, "
            "and otherwise set TOWPATH_TOKEN to an agent or admin token.",
            refused=True,
        )
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.TOO_MANY_REQUESTS):
        raise _Undelivered(
            f"The controller at {url} refused this agent's token; "
            "set TOWPATH_TOKEN to an agent or admin token of that cluster.",
            refused=True,
        )
    try:
        if status == HTTPStatus.OK:
            return Receipt.model_validate_json(body)
        problem = Problem.model_validate_json(body)
    except ValidationError:
        raise _Undelivered(
            f"{url} answered with status {status}, and not as a Towpath controller does; "
            "check --controller."
        ) from None
    raise _Undelivered(problem.error, refused=status < HTTPStatus.INTERNAL_SERVER_ERROR)

"""What reports and feeds share: the controllers' URLs, and whether each side accepts the other."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import aiohttp
import structlog

from towpath.agent.link import credentials
from towpath.agent.link.state_file import StateFile
from towpath.agent.link.view import View
from towpath.longpoll.client import Controllers
from towpath.wire.base import Wire
from towpath.wire.security import Credentials

log = structlog.get_logger()

_ASK_TIMEOUT = aiohttp.ClientTimeout(sock_connect=3, sock_read=20)


@dataclass
class Connection:
    session: aiohttp.ClientSession
    controllers: Controllers
    node: str
    view: View
    state_file: StateFile
    join_token: str
    """The agent or admin token that the agent was given. It is empty if there is none."""
    credentials_path: Path
    on_credentials: Callable[[], None]
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    """Set while the controller accepts this agent as the node whose name it gives."""

    async def ask(self, thing: str, body: Wire | None) -> bytes | None:
        """Get one of this node's things from the controller. The caller tries again after None."""
        url = f"{self.controllers.url}/v1/nodes/{self.node}/{thing}"
        try:
            async with self.session.post(
                url, json=body and body.document(), timeout=_ASK_TIMEOUT, allow_redirects=False
            ) as response:
                reply = await response.read()
        except (aiohttp.ClientError, OSError):
            return None  # The reporter tells of that, and moves on to another controller.
        if response.status != 200:
            log.warning(f"{thing} refused", cause=reply[:300].decode(errors="replace"))
        return reply if response.status == 200 else None

    def take_credentials(self, given: Credentials) -> None:
        credentials.save(self.credentials_path, self.node, given)
        self.view.credentials = given
        self.session.headers["Authorization"] = f"Bearer {given.token}"
        self.on_credentials()

    def accept_controller(self, cluster: str, term: int) -> str | None:
        """Follow the controller that has answered, or return the reason not to."""
        membership = self.view.membership
        before = replace(membership)
        refusal = membership.admit(cluster, term)
        if membership != before:
            self.state_file.changed()
        if membership.cluster != before.cluster:
            self.view.routing.forget_homes()
            log.info("joined the cluster", cluster=cluster, node=self.node)
        return refusal

"""What reports and feeds share: the controllers' URLs, and whether each side accepts the other."""

import asyncio
from dataclasses import dataclass, field, replace

import aiohttp
import structlog

from towpath.agent.link.state_file import StateFile
from towpath.agent.link.view import View
from towpath.longpoll.client import Controllers

log = structlog.get_logger()


@dataclass
class Connection:
    session: aiohttp.ClientSession
    controllers: Controllers
    node: str
    view: View
    state_file: StateFile
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    """Set while the controller accepts this agent as the node whose name it gives."""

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

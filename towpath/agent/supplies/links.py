"""The ports on loopback at which this node's proxy leads to linked apps.

A process is told its links' URLs when it starts, so an app keeps its port while the agent runs,
and afterwards for as long as a process links to it.
"""

import random
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import structlog

from towpath.agent.listen_address import is_free
from towpath.config.units import join_address
from towpath.system.files import write_private
from towpath.system.network import accepts
from towpath.system.tls import is_loopback
from towpath.wire.base import Wire
from towpath.wire.proxy import GUARDED_HOST

log = structlog.get_logger(__name__)

PORTS = range(20_000, 30_000)
"""Replicas and outgoing connections use higher ones."""


class SavedLinks(Wire):
    format: Literal[1]
    ports: dict[str, int]


class Links:
    def __init__(self, path: Path, address: str) -> None:
        self._path, self._ip = path, address if is_loopback(address) else GUARDED_HOST
        self._ports: dict[str, int] = {}
        with suppress(OSError, ValueError):
            self._ports = SavedLinks.model_validate_json(path.read_bytes()).ports

    @property
    def addresses(self) -> dict[str, tuple[str, int]]:
        return {app: (self._ip, port) for app, port in self._ports.items()}

    def forget_all_but(self, apps: Collection[str]) -> None:
        """The proxy could not start if another program had taken one of the other ports."""
        self._ports = {app: port for app, port in self._ports.items() if app in apps}

    def add(self, apps: Iterable[str]) -> None:
        if not (new := sorted(set(apps) - self._ports.keys())):
            return
        unused = list(set(PORTS) - set(self._ports.values()))
        free = (port for port in random.sample(unused, len(unused)) if is_free(self._ip, port))
        self._ports |= dict(zip(new, free, strict=False))
        try:
            saved = SavedLinks(format=1, ports=self._ports)
            write_private(self._path, saved.model_dump_json().encode())
        except OSError as error:
            log.warning("ports of links not saved", reason=error.strerror)

    async def accepts(self, app: str) -> bool:
        return await accepts(self._ip, self._ports.get(app, 0), 1)

    def url(self, app: str) -> str:
        return f"http://{join_address(self._ip, self._ports.get(app, 0))}"

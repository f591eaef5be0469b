"""Holds the supervised commands of one kind, each with its record and its task."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

import structlog

from towpath.agent.processes.context import NodeContext
from towpath.agent.processes.supervised import Supervised
from towpath.wire.assignment import Order

S = TypeVar("S", bound=Supervised[Any])

log = structlog.get_logger(__name__)


class Supervisor(ABC, Generic[S]):
    def __init__(self, directory: Path, context: NodeContext) -> None:
        self._directory, self._context = directory, context
        self._members: dict[str, S] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._closing = False

    @abstractmethod
    async def _load(self, path: Path) -> S | None:
        """Return None for a damaged record that has no process left."""

    @abstractmethod
    def _stopped(self, key: str, member: S) -> None: ...

    async def adopt(self) -> None:
        """Take over what an earlier agent left. Raises `DaemonError` if that is not safe."""
        loaded = {path: await self._load(path) for path in sorted(self._directory.glob("*.json"))}
        await asyncio.gather(*(member.adopt() for member in loaded.values() if member))
        for path, member in loaded.items():
            if member:
                self._supervise(path.stem, member)
                continue
            log.warning("damaged record of an ended process removed", path=str(path))
            with suppress(OSError):
                path.unlink()

    @property
    def orders(self) -> list[Order]:
        return [member.order for member in self._members.values()]

    def keep_logging(self) -> None:
        for member in self._members.values():
            member.keep_logging()

    async def stop_all(self) -> None:
        """Stop every command now, and take no further assignment."""
        self._closing = True
        for member in self._members.values():
            member.want("stop")
        if self._tasks:
            await asyncio.wait(self._tasks.values())

    async def close(self) -> None:
        """Stop supervising. The processes go on, for the next agent to adopt."""
        self._closing = True
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _supervise(self, key: str, member: S) -> None:
        async def until_stopped() -> None:
            await member.supervise()
            del self._members[key], self._tasks[key]
            self._stopped(key, member)

        self._members[key] = member
        self._tasks[key] = asyncio.create_task(until_stopped())

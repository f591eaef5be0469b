"""Keeps this node's `prepare` commands in line with the controller's assignment."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import structlog
from pydantic import ValidationError

from towpath.agent.replicas.context import NodeContext
from towpath.agent.replicas.preparation import STOP_GRACE_S, VERSION, Preparation, SavedPreparation
from towpath.agent.replicas.process_tree import ProcessTree
from towpath.wire.assignment import PreparationOrder
from towpath.wire.report import PreparationReport

log = structlog.get_logger(__name__)


class Preparations:
    """A finished preparation leaves the assignment, because the controller records its success."""

    def __init__(self, directory: Path, context: NodeContext) -> None:
        self._directory, self._context = directory, context
        self._wanted: dict[str, tuple[Preparation, asyncio.Task[None]]] = {}
        self._discarding: dict[str, asyncio.Task[None]] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        """By app. Two revisions of one app often write to the same directory."""
        self._closed = False

    async def adopt(self) -> None:
        found = {}
        for path in sorted(self._directory.glob("*.json")):
            if saved := load(path):
                found[path.stem] = Preparation(path, saved, self._context)
                continue
            log.warning("unreadable preparation is stopped, and runs again if needed", path=path)
            await ProcessTree.named_after(path).end(self._context.lister, None, STOP_GRACE_S)
            with suppress(OSError):
                path.unlink()
        # Commands that are still running must get their app's lock before any that would start.
        for key in sorted(found, key=lambda key: not found[key].running):
            self._supervise(key, found[key])

    def assign(self, orders: Mapping[str, PreparationOrder]) -> None:
        if self._closed:
            return
        for key in self._wanted.keys() - orders.keys():
            self._discarding[key] = asyncio.create_task(self._discard(key, *self._wanted.pop(key)))
        for key, order in orders.items():
            if key not in self._wanted:
                saved = SavedPreparation(version=VERSION, order=order)
                path = self._directory / f"{key}.json"
                self._supervise(key, Preparation(path, saved, self._context))
            self._wanted[key][0].ordered.set()

    def reports(self) -> dict[str, PreparationReport]:
        return {key: preparation.report for key, (preparation, _) in self._wanted.items()}

    async def stop_all(self) -> None:
        self.assign({})
        self._closed = True
        await asyncio.gather(*self._discarding.values())

    async def close(self) -> None:
        """Stop supervising. The commands go on, for the next agent to adopt."""
        self._closed = True
        tasks = [*(task for _, task in self._wanted.values()), *self._discarding.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _supervise(self, key: str, preparation: Preparation) -> None:
        self._wanted[key] = preparation, asyncio.create_task(self._try_until_done(preparation))

    async def _try_until_done(self, preparation: Preparation) -> None:
        while not preparation.report.done:
            if not preparation.running:
                await preparation.ordered.wait()
            async with self._locks[preparation.app]:
                # An earlier revision's command, which is being stopped, may still write files.
                if self._discarding:
                    await asyncio.wait(self._discarding.values())
                try:
                    delay_s = await preparation.try_once()
                except Exception:
                    log.exception("preparation's supervision failed", app=preparation.app)
                    delay_s = 1
            await asyncio.sleep(delay_s)

    async def _discard(self, key: str, preparation: Preparation, task: asyncio.Task[None]) -> None:
        try:
            task.cancel()
            await asyncio.wait([task])
            await preparation.discard()
        finally:
            self._discarding.pop(key, None)


def load(path: Path) -> SavedPreparation | None:
    """Return None for a file that is damaged or from a later release."""
    try:
        saved = SavedPreparation.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None
    return saved if saved.version <= VERSION else None

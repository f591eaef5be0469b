"""What an agent keeps on disk, so that it serves after a reboot with no controller."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from towpath.agent.link.view import View
from towpath.agent.wakeup import Trouble, Wakeup
from towpath.config.units import IpAddress, Port
from towpath.system.errors import DaemonError
from towpath.system.files import write_private
from towpath.wire.assignment import Assignment
from towpath.wire.base import Wire
from towpath.wire.report import NodeFacts
from towpath.wire.targets import Peer

FORMAT = 2
"""The format that this release writes. It reads all earlier ones too."""
GATHER_S = 0.05
RETRY_S = 1.0


class _Versioned(Wire):
    format: int


class Identity(Wire):
    agent_id: str
    node: str
    address: IpAddress
    agent_port: Port
    peer_port: Port

    @classmethod
    def of(cls, node: str, facts: NodeFacts) -> Self:
        return cls(
            agent_id=facts.agent_id,
            node=node,
            address=facts.address,
            agent_port=facts.agent_port,
            peer_port=facts.peer_port,
        )


class SavedState(_Versioned):
    """No field has a default, so a file that lacks one fails to load as damaged."""

    identity: Identity
    cluster: str | None
    term: int
    cursor: str | None
    groups: dict[str, Any]
    nodes: dict[str, Peer]
    assignment: Assignment | None
    home_terms: dict[str, int]


def damaged(path: Path) -> DaemonError:
    return DaemonError(
        f"{path} is damaged, so the proxy and replicas were left as they are; move the file "
        "away and start the agent again, and it fetches its state from the controller."
    )


def behind_marker(path: Path) -> Path:
    """An empty file that exists while the proxy may have newer routes than the state file.

    An agent that finds it leaves the adopted proxy alone until the controller has answered.
    """
    return path.with_suffix(".behind")


def load(path: Path) -> SavedState | None:
    """Returns None if the file does not exist, and raises `DaemonError` if it is unusable."""
    try:
        data = path.read_bytes()
        if (found := _Versioned.model_validate_json(data).format) > FORMAT:
            raise DaemonError(
                f"{path} has format {found}, and this release reads up to {FORMAT}; "
                "run the newer Towpath that wrote it."
            )
        return SavedState.model_validate_json(data)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise DaemonError(
            f"Cannot read {path} ({error.strerror}); fix that and start the agent again."
        ) from error
    except ValidationError as error:
        raise damaged(path) from error


class StateFile:
    """Saves the view in the background, so that a slow or full disk never delays traffic."""

    def __init__(self, path: Path, identity: Identity, view: View) -> None:
        self.cursor = view.cursor
        """The cursor of the target groups that are on disk."""
        self.trouble = Trouble("state not saved", "state saved again")
        self._path, self._identity, self._view = path, identity, view
        self._wakeup = Wakeup()
        self._dirty = False
        self._marked = False
        self._writing: asyncio.Task[None] | None = None

    def changed(self) -> None:
        self._dirty = True
        self._wakeup.set()

    def routes_changed(self) -> None:
        """Call this before the proxy gets the new routes."""
        if not self._marked:
            self._marked = True
            with suppress(OSError):  # An empty file fits on most full disks.
                behind_marker(self._path).touch()
        self.changed()

    async def run(self) -> None:
        while True:
            await self._wakeup.rest(RETRY_S if self._dirty else None)
            await asyncio.sleep(GATHER_S)
            began = time.monotonic()
            await self.flush()
            # This pause keeps a large, changing state from being saved without a break.
            await asyncio.sleep(min(4 * (time.monotonic() - began), RETRY_S))

    async def flush(self) -> None:
        # A writing thread cannot be cancelled, and two would share one temporary file, so an
        # earlier write is awaited first.
        if self._writing:
            await asyncio.shield(self._writing)
        if self._dirty:
            self._writing = asyncio.create_task(self._write())
            await asyncio.shield(self._writing)

    def _snapshot(self) -> SavedState:
        view = self._view
        return SavedState(
            format=FORMAT,
            identity=self._identity,
            cluster=view.membership.cluster,
            term=view.membership.term,
            cursor=view.cursor,
            groups=view.groups_document,
            nodes=view.nodes,
            assignment=view.assignment,
            home_terms=view.routing.homes.terms,
        )

    async def _write(self) -> None:
        self._dirty = False
        state = self._snapshot()
        try:
            await asyncio.to_thread(write_private, self._path, state.model_dump_json().encode())
        except OSError as error:
            self._dirty = True
            self.trouble.note(
                f"Cannot write {self._path} ({error.strerror}), so a restart would begin from "
                "older state; free some space or repair the disk."
            )
        else:
            self.cursor = state.cursor
            self.trouble.clear()
            if self._marked and not self._dirty:
                self._marked = False
                with suppress(OSError):
                    behind_marker(self._path).unlink()

"""The files through which an agent and its gateway talk, all in the gateway's directory.

A *worker* is one gateway process. A *generation* is the workers that share one listening socket.
Workers of an older release may still be finishing streams, so formats only gain fields.
"""

import os
from pathlib import Path
from typing import Generic, TypeVar

from towpath.system.process import ProcessId
from towpath.wire.base import Wire
from towpath.wire.endpoint import API_PREFIX
from towpath.wire.gateway import KeyRing, LimitUse, UsageCounter

CONFIG = "config.json"
OTHER_NODES = "other-nodes.json"
WORKERS = "workers"
LIMITS = "limits"
LOG = "gateway.log"


def generation_of(worker_id: str) -> str:
    return worker_id.rpartition("-")[0]


def socket_name(generation: str) -> str:
    """The agent retires a generation by deleting this file."""
    return f"{generation}.sock"


def worker_path(directory: Path, worker_id: str) -> Path:
    return directory / WORKERS / f"{worker_id}.json"


class ServedName(Wire):
    name: str
    """The `served_model` of one revision of the app: the name to put into the request."""
    weight: float = 1
    headers: str
    """Header lines that make the proxy send a request to those replicas."""


class Model(Wire):
    served_as: list[ServedName]
    """Several only while revisions that differ in `served_model` run together."""
    by_prefix: bool = False
    """The app wants an affinity key."""
    loaded: bool = False


class Config(Wire):
    """Written by the agent."""

    format: int = 1
    return_socket: str
    """Relative to the gateway's directory, since a socket's path must be short."""
    models: dict[str, Model]
    keys: KeyRing
    relay_hash: str | None = None
    """The `key_hash` of `ClusterKeys.relay`."""
    route: str = API_PREFIX
    """What clients write in place of `API_PREFIX`."""
    origins: list[str] = []
    max_body_bytes: int


class OtherNodes(Wire):
    """Written by the agent: what the other nodes have used of each key's limits."""

    format: int = 1
    limit_use: dict[str, LimitUse] = {}


class SavedWorker(Wire):
    """Written by a worker once it serves, and when its totals change.

    The worker also touches the file twice a second, which tells the agent that it is not stuck.
    """

    format: int = 1
    process: ProcessId
    counter: UsageCounter


Document = TypeVar("Document", bound=Wire)


class WatchedFile(Generic[Document]):
    """A file that the agent replaces whole. Each use checks it, so a change applies at once."""

    def __init__(self, path: Path, kind: type[Document]) -> None:
        self._path, self._kind = path, kind
        self._file = path.open("rb")
        self._read()

    def current(self) -> Document:
        # If the file is missing or damaged, the last good version stays in force.
        try:
            if self._path.stat().st_ino != self._inode:
                previous, self._file = self._file, self._path.open("rb")
                previous.close()
                self._read()
        except (OSError, ValueError):
            pass
        return self._document

    def _read(self) -> None:
        # The file stays open, so that no later version of it can get the same inode.
        self._inode = os.fstat(self._file.fileno()).st_ino
        self._document = self._kind.model_validate_json(self._file.read())

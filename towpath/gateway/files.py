"""The files through which an agent and its gateway talk, all in the gateway's directory.

A *worker* is one gateway process. A *generation* is the workers that share one listening socket.
Workers of an older release may still be finishing streams, so formats only gain fields.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import Field, JsonValue

from towpath.spec.app import Price
from towpath.system.files import write_private
from towpath.system.process import ProcessId
from towpath.wire.base import Wire
from towpath.wire.endpoint import API_PREFIX
from towpath.wire.gateway import KeyRing, LimitUse, UsageCounter

CONFIG = "config.json"
OTHER_NODES = "other-nodes.json"
WORKERS = "workers"
LIMITS = "limits"
LOG = "gateway.log"
REQUEST_LOG = "requests/requests.log"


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
    group: str = ""
    """The key of its app's target group."""
    reply_header: str = ""
    """The header line that names it in a reply."""
    info: dict[str, JsonValue] = {}
    listed: bool = True


class Provider(Wire):
    url: str
    has_key: bool = False
    key: str | None = Field(None, repr=False)
    """None while the node lacks the secret, or its value cannot go into a header."""
    timeout_s: float


class App(Wire):
    """What the models of one app share."""

    name: str = ""
    replicas: dict[str, str | None] = {}
    """The `served_model` of each target."""
    limited: bool = False
    """Its requests may queue."""
    provider: Provider | None = None
    fallback: list[str] = []
    fallback_after_s: float | None = None
    price: Price | None = None


PLAIN_APP = App()


class Config(Wire):
    """Written by the agent. A worker also writes it, with keys that the controller has sent."""

    format: int = 1
    return_socket: str
    """Relative to the gateway's directory, since a socket's path must be short."""
    models: dict[str, Model]
    apps: dict[str, App] = {}
    """By group key."""
    own_routes: dict[str, list[str]] = {}
    """By group key, the models of each app whose own route passes the gateway."""
    keys: KeyRing
    relay_hash: str | None = None
    """The `key_hash` of `ClusterKeys.relay`."""
    route: str = API_PREFIX
    """What clients write in place of `API_PREFIX`."""
    origins: list[str] = []
    max_body_bytes: int
    queue_timeout_s: float = 60
    log_file_bytes: int = 2**20

    def app_of(self, model: str) -> App:
        return self.apps.get(self.models[model].group, PLAIN_APP)


def read_config(directory: Path) -> Config | None:
    try:
        return Config.model_validate_json((directory / CONFIG).read_bytes())
    except (OSError, ValueError):
        return None


def save_config(directory: Path, config: Config) -> KeyRing:
    """Replace the config. Returns its keys, merged with those that the file had of the cluster."""
    with _locked(directory):
        known = read_config(directory)
        if known and known.relay_hash == config.relay_hash:
            config = config.model_copy(update={"keys": config.keys.merged(known.keys)})
        _replace_config(directory, known, config)
    return config.keys


def save_keys(directory: Path, keys: KeyRing, fallback: Config) -> None:
    """Change only the keys. `fallback` stands in for a file that is missing or damaged."""
    with _locked(directory):
        known = read_config(directory)
        config = known or fallback
        _replace_config(
            directory, known, config.model_copy(update={"keys": keys.merged(config.keys)})
        )


def _replace_config(directory: Path, old: Config | None, new: Config) -> None:
    # A crash must not undo a change of keys. All else is written again at the next boot.
    durable = new.keys.required and (old is None or old.keys != new.keys)
    if new != old:
        write_private(directory / CONFIG, new.model_dump_json().encode(), durable=durable)


@contextmanager
def _locked(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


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

"""What each key has used on this node lies in one small file, which a worker locks while it counts.

So the count is shared by all workers, and outlasts each of them. A worker marks each file that it
changes, and the agent reads only those.
"""

import fcntl
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from towpath.gateway.counting.limits import KeyUse, forget_dead_workers, reportable
from towpath.wire.gateway import LimitUse, key_hash

FILE_BYTES = 4096
"""A file is padded to this size, so it is overwritten in place, also on a full disk."""
_MOST_BYTES = 2**16
"""It grows only if a dozen workers hold shares at once. This is enough for the most workers."""
CHANGED = "changed"
"""The folder of the marks. A mark is a second name of the file, and so takes no room."""

T = TypeVar("T")
_decoder = msgspec.json.Decoder(KeyUse)


def file_name(key: str) -> str:
    return key_hash(key.encode())[:32]


class LimitFiles:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._unsaved: dict[str, KeyUse] = {}
        """Keys whose file cannot be written. Each worker then counts them alone, in memory."""

    def update(self, key: str, change: Callable[[KeyUse], T]) -> T:
        """Load what the key has used, pass it to `change`, and save it unless that raises."""
        path = f"{self._directory}/{(name := file_name(key))}"
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError:
            return change(self._unsaved.setdefault(key, KeyUse()))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            saved = os.read(descriptor, _MOST_BYTES)
            use = self._unsaved.get(key) or _decode(saved)
            result = change(use)
            self._unsaved[key] = use
            with suppress(OSError):
                os.pwrite(descriptor, _encode(use, max(len(saved), FILE_BYTES)), 0)
                del self._unsaved[key]
                os.link(path, f"{self._directory}/{CHANGED}/{name}")
            return result
        finally:
            os.close(descriptor)

    def take_changed(self) -> list[str]:
        """The names of the files that have changed since the last call."""
        marks = list((self._directory / CHANGED).iterdir())
        for mark in marks:
            mark.unlink()
        return [mark.name for mark in marks]

    def names(self) -> list[str]:
        return [path.name for path in self._directory.iterdir() if path.name != CHANGED]

    def read(self, name: str, now: int) -> LimitUse | None:
        """For the agent's report. It takes no lock, so a stuck worker cannot stop the agent."""
        try:
            return reportable(_decode((self._directory / name).read_bytes()), now)
        except OSError:
            return None

    def keep_only(self, names: Iterable[str], now: int) -> None:
        """Another file stays while it still counts, as its key's name may be used again."""
        for name in set(self.names()).difference(names):
            if self.read(name, now) is None:
                (self._directory / name).unlink()


def _encode(use: KeyUse, size: int) -> bytes:
    if len(data := msgspec.json.encode(use)) > size:
        forget_dead_workers(use)
        data = msgspec.json.encode(use)
    return data.ljust(size)


def _decode(data: bytes) -> KeyUse:
    """A new file is empty, and one that a power cut has damaged counts as new."""
    try:
        return _decoder.decode(data)
    except ValueError:
        return KeyUse()

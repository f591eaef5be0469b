"""State files: private, written whole, and owned by one daemon at a time."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from towpath.system.errors import DaemonError


def state_home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "towpath"


def write_private(path: Path, data: bytes, *, durable: bool = True) -> None:
    with writing_private(path, durable=durable) as file:
        file.write(data)


@contextmanager
def writing_private(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Replace a file in one step. `durable` also makes it outlast a power cut."""
    draft = path.with_name(f"{path.name}.new")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    if durable:
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


@contextmanager
def own_directory(directory: Path, daemon: str) -> Iterator[None]:
    """Create a state directory, and keep a second `daemon` out of it."""
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not any(directory.iterdir()):  # It has secrets, and may lie inside an app's source.
            (directory / ".gitignore").write_text("*\n")
        lock = (directory / f"{daemon}.lock").open("a")
    except OSError as error:
        raise DaemonError(
            f"Cannot use {directory} as the state directory ({error.strerror}); "
            "fix that or choose another with --state-dir."
        ) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DaemonError(
                f"Another {daemon} is already using {directory}; "
                "stop it, or give this one its own --state-dir."
            ) from None
        yield


@contextmanager
def short_socket_path(directory: Path, name: str) -> Iterator[str]:
    """A short path to a socket, because a socket's path may have only 107 bytes."""
    descriptor = os.open(directory, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)

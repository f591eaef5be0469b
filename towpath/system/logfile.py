"""Bounded log files that another process appends to.

Those processes write to the file itself, not to a pipe, so they neither block nor die when the
agent does. They cannot be told to reopen the file, so it is rotated by copying and truncating.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from towpath.system.files import write_private


def open_log(path: Path) -> int:
    """A descriptor for a child's output. Appending keeps a truncated file from growing holes."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    os.lseek(descriptor, 0, os.SEEK_END)  # A child may turn appending off, as HAProxy does.
    return descriptor


@contextmanager
def without_input(output: int) -> Iterator[list[int]]:
    """A child's three standard streams, of which two are `output`. That is closed afterwards."""
    with os.fdopen(output, "wb"), Path(os.devnull).open("rb") as nothing:
        yield [nothing.fileno(), output, output]


def rotated(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")


def exceeds(path: Path, limit: int) -> bool:
    try:
        return path.stat().st_size > limit
    except FileNotFoundError:
        return False


def rotate(path: Path, limit: int) -> bool:
    """Move the last `limit` bytes of a file that has exceeded that size to its `.1` file.

    Returns whether it did. What is written between the read and the truncation is lost.
    """
    with suppress(FileNotFoundError):
        if not exceeds(path, limit):
            return False
        with path.open("r+b") as file:
            file.seek(-limit, os.SEEK_END)
            tail = file.read(limit) + file.read(limit)
            file.truncate(0)
        write_private(rotated(path), tail[-limit:], durable=False)
        return True
    return False

"""Whole bodies, in memory while they are small and in a nameless file after that."""

import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

Buffer = bytes | mmap.mmap

MAX_IN_MEMORY = 2**20
PIECE_BYTES = 2**18


class Edit(NamedTuple):
    """Put `text` in the place of the bytes from `start` to `end`."""

    start: int
    end: int
    text: bytes


@dataclass
class SpoolSpace:
    """The bytes that all the spools of one worker may still take."""

    directory: Path
    memory: int = 64 * 2**20
    disk: int = 16 * 2**30


class Spool:
    def __init__(self, space: SpoolSpace) -> None:
        self.size = 0
        self._space = space
        self._pieces: list[bytes] = []
        self._file: IO[bytes] | None = None

    def write(self, data: bytes) -> None:
        """Raises `OSError` if there is no room."""
        space, length = self._space, len(data)
        if self._file is None:
            if self.size + length <= MAX_IN_MEMORY and length <= space.memory:
                self._pieces.append(data)
                self.size += length
                space.memory -= length
                return
            self._file = tempfile.TemporaryFile(dir=space.directory)  # noqa: SIM115
            space.memory += self.size
            space.disk -= self.size
            self._file.writelines(self._pieces)
            self._pieces = []
        if length > space.disk:
            raise OSError(0, "too many large bodies are in flight")
        self._file.write(data)
        self.size += length
        space.disk -= length

    def contents(self) -> Buffer:
        """A large body is mapped, and so takes memory only while the result is referred to."""
        if self._file is None:
            self._pieces = [b"".join(self._pieces)]
            return self._pieces[0]
        self._file.flush()
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)

    def edited_size(self, edits: list[Edit]) -> int:
        return self.size + sum(len(text) - (end - start) for start, end, text in edits)

    def edited(self, edits: list[Edit]) -> Iterator[bytes]:
        """The body with edits that do not overlap, in pieces of bounded size."""
        position = 0
        for start, end, text in sorted(edits):
            yield from self._read(position, start)
            yield text
            position = end
        yield from self._read(position, self.size)

    def _read(self, start: int, end: int) -> Iterator[bytes]:
        if self._file is None:
            yield self.contents()[start:end]
            return
        self._file.flush()
        for offset in range(start, end, PIECE_BYTES):
            yield os.pread(self._file.fileno(), min(PIECE_BYTES, end - offset), offset)

    def close(self) -> None:
        if self._file is None:
            self._space.memory += self.size
        else:
            self._space.disk += self.size
            with suppress(OSError):  # Closing flushes, which fails again on a full disk.
                self._file.close()
        self.size, self._pieces, self._file = 0, [], None

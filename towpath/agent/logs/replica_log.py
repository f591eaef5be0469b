"""A replica's log file and the one rotated before it, read as a single stream.

Offsets count from the start of the current file, so those in the rotated file are negative.
A cursor is an offset together with the rotation that it belongs to.
"""

import os
import re
import threading
from contextlib import suppress
from pathlib import Path

from towpath.agent.logs.mask import Mask
from towpath.system.logfile import rotate, rotated

MAX_LINE_BYTES = 8192

_CURSOR = re.compile(r"([0-9]{1,20}):(-?[0-9]{1,20})")


class ReplicaLog:
    """Rotating, scrubbing and reading move megabytes, so callers do them in a thread."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.mask = Mask()
        self._rotating = threading.Lock()
        """Keeps readers out while the file has been emptied and its copy is not yet in place."""
        # The id of the previous rotation, and the size that the file reached during it.
        self._last_rotation: tuple[int, int] | None = None

    def _rotation(self) -> int:
        try:
            return rotated(self.path).stat().st_mtime_ns
        except OSError:
            return 0

    def end(self) -> str:
        return f"{self._rotation()}:{_size(self.path)}"

    def rotate_if_large(self, limit: int) -> None:
        # On a full disk the copy is lost, and the space is freed.
        with self._rotating, suppress(OSError):
            if (size := _size(self.path)) > limit:
                self._last_rotation = self._rotation(), size
                rotated(self.path).unlink(missing_ok=True)
                rotate(self.path, limit)
                self._hide_cut_line()

    def _hide_cut_line(self) -> None:
        """Blank the line that a rotation has cut: half a secret would not be recognised."""
        if self.mask.longest:
            with rotated(self.path).open("r+b") as file:
                os.pwrite(file.fileno(), b"*" * len(file.readline().rstrip()), 0)

    def note(self, text: str) -> None:
        """Add a line from the agent. Call this only while the replica is not writing."""
        size = _size(self.path)
        separator = "" if self._read(size - 1, size) in (b"", b"\n") else "\n"
        with suppress(OSError):
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.touch(0o600)
            with self.path.open("ab") as file:
                file.write(os.fsencode(f"{separator}[towpath] {text}\n"))

    def scrub(self) -> None:
        """Overwrite secrets in the files, because a later run or agent may not know them."""
        for path in (rotated(self.path), self.path) if self.mask.longest else ():
            with self._rotating, suppress(OSError), path.open("r+b") as file:
                before = path.stat()
                for offset, length in self.mask.spans(file.read()):
                    os.pwrite(file.fileno(), b"*" * length, offset)
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def tail(self, cursor: str, count: int, limit: int) -> str:
        """The end of what was written since `cursor`, an unfinished line included."""
        with self._rotating:
            end = _size(self.path)
            data = self._read(max(self._offset(cursor) or 0, end - limit), end)
        return "\n".join(_texts(data.strip().splitlines()[-count:]))

    def page(self, cursor: str | None, tail: int, limit: int) -> tuple[list[str], str]:
        """Whole lines since `cursor`, or else the last `tail`, from at most `limit` bytes."""
        with self._rotating:
            return self._page(cursor, tail, limit)

    def _page(self, cursor: str | None, tail: int, limit: int) -> tuple[list[str], str]:
        first, end = -_size(rotated(self.path)), _size(self.path)
        resume = self._offset(cursor or "")
        start = max(first, end - limit) if resume is None else resume
        data = self._read(start, min(end, start + limit))
        whole = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if len(data) - whole > MAX_LINE_BYTES:
            whole = len(data)  # An endless line must not block the reader.
        lines = data[:whole].splitlines()
        if start > first and data[:1] == b"\n" and self._read(start - 1, start) == b"\r":
            del lines[0]  # This is the second half of a Windows line end.
        elif len(lines) > 1 and (start == first < 0 or (resume is None and start > first)):
            del lines[0]  # The beginning of this line was cut off.
        if resume is None:
            lines = lines[-tail:] if tail else []
        return _texts(lines), f"{self._rotation()}:{start + whole}"

    def _offset(self, cursor: str) -> int | None:
        if not (found := _CURSOR.fullmatch(cursor)):
            return None
        rotation, offset, first = int(found[1]), int(found[2]), -_size(rotated(self.path))
        if rotation == self._rotation() and offset <= _size(self.path):
            return max(first, offset)
        if (
            self._last_rotation
            and rotation == self._last_rotation[0]
            and offset <= self._last_rotation[1]
        ):
            return max(first, offset - self._last_rotation[1])
        return first

    def _read(self, start: int, end: int) -> bytes:
        """Read with secrets masked, including a secret that lies partly outside the range."""
        older = rotated(self.path)
        first = -_size(older)
        start = max(first, start)
        low, high = max(first, start - self.mask.longest), end + self.mask.longest
        data = _slice(older, low - first, min(high, 0) - first) + _slice(
            self.path, max(low, 0), high
        )
        return self.mask.hide(data)[start - low : end - low]


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def _slice(path: Path, start: int, end: int) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return os.pread(file.fileno(), max(0, end - start), start)
    return b""


def _texts(lines: list[bytes]) -> list[str]:
    return [
        line[:MAX_LINE_BYTES].decode(errors="replace") + ("…" if line[MAX_LINE_BYTES:] else "")
        for line in lines
    ]

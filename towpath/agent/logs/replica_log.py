"""A replica's log file and the one rotated before it, read as a single stream.

The replica writes to a named pipe, from which `processes/keeper.py` fills and rotates the file.
A cursor is an offset in one of the two files, together with that file's inode.
"""

import fcntl
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from towpath.agent.logs.mask import Mask
from towpath.system.logfile import rotate, rotated

MAX_LINE_BYTES = 8192
MAX_STAMP_BYTES = 28
WRITTEN_WITHIN_S = 1.0
SECRETS_WRITTEN_WITHIN_S = 30.0
"""Output that a stalled disk delays past the scrubbing would keep its secrets."""

_CURSOR = re.compile(r"([0-9]{1,20}):([0-9]{1,20})")
_STAMP = re.compile(rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z ")


class Pumping(NamedTuple):
    pipe: str
    file: str
    limit: int


class Line(NamedTuple):
    time: float
    text: str


class ReplicaLog:
    """Scrubbing and reading move megabytes, so callers do them in a thread."""

    def __init__(self, path: Path) -> None:
        self.path, self.pipe = path, path.with_suffix(".pipe")
        self.mask = Mask()

    def open_pipe(self) -> int:
        """For a child's output. It is open for reading too, so that no write to it ever fails."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.touch(0o600)
        with suppress(FileExistsError):
            os.mkfifo(self.pipe, 0o600)
        return os.open(self.pipe, os.O_RDWR)

    def pumping(self, limit: int) -> Pumping:
        return Pumping(str(self.pipe), str(self.path), limit)

    @property
    def is_pumped(self) -> bool:
        with suppress(FileNotFoundError):
            pipe = os.open(self.pipe, os.O_RDONLY | os.O_NONBLOCK)
            try:
                fcntl.flock(pipe, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            finally:
                os.close(pipe)
        return False

    def end(self) -> str:
        with self._stream() as stream:
            return stream.cursor(stream.size)

    @property
    def is_direct(self) -> bool:
        """A replica that the last release started writes to the file itself."""
        return not self.pipe.exists()

    def rotate_if_direct(self, limit: int) -> None:
        if self.is_direct:
            with suppress(OSError):
                rotate(self.path, limit)

    def note(self, text: str) -> None:
        """Add a line from the agent. Call this only while the replica is not writing."""
        with self._stream() as stream:
            is_mid_line = stream.read(stream.size - 1, stream.size) not in (b"", b"\n")
        line = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%f}Z [towpath] {text}\n"
        with suppress(OSError):
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.touch(0o600)
            with self.path.open("ab") as file:
                file.write(b"\n" * is_mid_line + os.fsencode(line))

    def scrub(self) -> None:
        """Once all is written, overwrite secrets, which a later run or agent may not know."""
        patience_s = SECRETS_WRITTEN_WITHIN_S if self.mask.longest else WRITTEN_WITHIN_S
        deadline = time.monotonic() + patience_s
        while self.is_pumped and time.monotonic() < deadline:
            time.sleep(0.001)
        for path in (rotated(self.path), self.path) if self.mask.longest else ():
            with suppress(OSError), path.open("r+b") as file:
                before = path.stat()
                for offset, length in self.mask.spans(file.read()):
                    os.pwrite(file.fileno(), b"*" * length, offset)
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def tail(self, cursor: str, count: int, limit: int) -> str:
        """The end of what was written since `cursor`, an unfinished line included."""
        with self._stream() as stream:
            start = max(stream.offset(cursor) or 0, stream.size - limit - count * MAX_STAMP_BYTES)
            lines = stream.read(start, stream.size).splitlines()
            is_cut = start and len(lines) > 1 and stream.read(start - 1, start) != b"\n"
        texts = [line.text for line in _parsed(lines[1:] if is_cut else lines, 0)]
        return "\n".join("\n".join(texts).strip().split("\n")[-count:])[-limit:]

    def page(self, cursor: str | None, tail: int, limit: int) -> tuple[list[Line], str]:
        """Whole lines since `cursor`, or else the last `tail`, from at most `limit` bytes."""
        with self._stream() as stream:
            if cursor and not stream.is_whole:
                return [], cursor
            resume = stream.offset(cursor or "")
            start = max(0, stream.size - limit) if resume is None else resume
            data, before = stream.read(start, start + limit), stream.read(start - 1, start)
            whole = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            if len(data) - whole > MAX_LINE_BYTES:
                whole = len(data)  # An endless line must not block the reader.
            lines = data[:whole].splitlines()
            if before == b"\r" and data[:1] == b"\n":
                del lines[0]  # This is the second half of a Windows line end.
            elif resume is None and len(lines) > 1 and before not in (b"", b"\n"):
                del lines[0]  # The beginning of this line was cut off.
            parsed = _parsed(lines, stream.changed_at)
            if resume is None:
                parsed = parsed[-tail:] if tail else []
            return parsed, stream.cursor(start + whole)

    @contextmanager
    def _stream(self) -> Iterator["_Stream"]:
        files: dict[int, _File] = {}
        opened = set()
        with ExitStack() as stack:
            # In this order, a rotation between the two opens gives the same file twice.
            for path in (self.path, rotated(self.path)):
                with suppress(OSError):
                    descriptor = stack.enter_context(path.open("rb")).fileno()
                    facts = os.fstat(descriptor)
                    files[facts.st_ino] = _File(descriptor, facts)
                    opened.add(path)
            yield _Stream(list(files.values())[::-1], self.mask, is_whole=self.path in opened)


class _File(NamedTuple):
    descriptor: int
    facts: os.stat_result


class _Stream:
    """The files as they were at one moment. Offsets count from the start of the older one."""

    def __init__(self, files: list[_File], mask: Mask, *, is_whole: bool) -> None:
        self._mask, self.size = mask, 0
        self.is_whole = is_whole
        """False in the middle of a rotation, when a cursor's file may be missing."""
        self._files: list[tuple[int, _File]] = []
        for file in files:
            self._files.append((self.size, file))
            self.size += file.facts.st_size
        self.changed_at = max((file.facts.st_mtime for file in files), default=0)

    def cursor(self, offset: int) -> str:
        starts = (each for each in reversed(self._files) if each[0] <= offset)
        return next((f"{file.facts.st_ino}:{offset - start}" for start, file in starts), "0:0")

    def offset(self, cursor: str) -> int | None:
        """A reader that has fallen behind both files goes on from the start."""
        if not (found := _CURSOR.fullmatch(cursor)):
            return None
        for start, file in self._files:
            if file.facts.st_ino == int(found[1]) and int(found[2]) <= file.facts.st_size:
                return start + int(found[2])
        return 0

    def read(self, start: int, end: int) -> bytes:
        """Read with secrets masked, including a secret that lies partly outside the range."""
        start, data = max(start, 0), b""
        low, high = max(start - self._mask.longest, 0), end + self._mask.longest
        for first, file in self._files:
            begin, stop = max(low - first, 0), min(high - first, file.facts.st_size)
            data += os.pread(file.descriptor, max(stop - begin, 0), begin)
        return self._mask.hide(data)[start - low : max(end - low, 0)]


def _parsed(lines: list[bytes], time: float) -> list[Line]:
    """A line without a time, as after a carriage return, has that of the line before it."""
    parsed = []
    for line in lines:
        if stamp := _STAMP.match(line):
            with suppress(ValueError):
                time = datetime.fromisoformat(stamp[0][:-1].decode()).timestamp()
            line = line[stamp.end() :]
        text = line[:MAX_LINE_BYTES].decode(errors="replace")
        parsed.append(Line(time, text + ("…" if line[MAX_LINE_BYTES:] else "")))
    return parsed

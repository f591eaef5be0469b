"""Writes the files that HAProxy reads, also when the disk is full.

A file that does not fit on the disk is kept in the agent's memory, and a symbolic link takes its
place: a short link needs no disk block. HAProxy reads its files only at a start or a reload, and
the agent writes them before each, so it does not matter that such a file ends with the agent.
"""

import errno
import os
from contextlib import suppress
from io import BufferedWriter
from pathlib import Path

from towpath.system.files import write_private
from towpath.system.syscalls import memfd_create

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class Directory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._in_memory: dict[str, BufferedWriter] = {}
        # An earlier agent's links name its pid, which may belong to another process by now.
        # Other links stay: one leads to the socket of the gateway, which still serves.
        with suppress(OSError):
            for entry in path.iterdir():
                if entry.is_symlink() and entry.readlink().is_relative_to("/proc"):
                    entry.unlink()

    @property
    def overflowing(self) -> bool:
        """Whether some file is in memory only."""
        return bool(self._in_memory)

    def write(self, name: str, data: bytes) -> None:
        """Replace a file in one step. It need not outlast a power cut."""
        path = self.path / name
        unchanged = path.exists() and path.read_bytes() == data
        if unchanged and name not in self._in_memory:
            return
        try:
            write_private(path, data, durable=False)
        except OSError as error:
            if error.errno not in _DISK_FULL:
                raise
            if not unchanged:
                self._link_to_memory(name, data)
        else:
            self._forget(name)

    def rename(self, old: str, new: str) -> None:
        (self.path / old).replace(self.path / new)
        self._forget(new)
        if old in self._in_memory:
            self._in_memory[new] = self._in_memory.pop(old)

    def move_to_disk(self) -> None:
        """Try again to write the files that are in memory."""
        for name in list(self._in_memory):
            self.write(name, (self.path / name).read_bytes())

    def close(self) -> None:
        for name in list(self._in_memory):
            (self.path / name).unlink(missing_ok=True)
            self._forget(name)

    def _link_to_memory(self, name: str, data: bytes) -> None:
        file, draft = os.fdopen(memfd_create(name), "wb"), self.path / f"{name}.link"
        try:
            file.write(data)
            file.flush()
            draft.symlink_to(f"/proc/{os.getpid()}/fd/{file.fileno()}")
            draft.replace(self.path / name)
        except OSError:
            file.close()
            raise
        self._forget(name)
        self._in_memory[name] = file

    def _forget(self, name: str) -> None:
        if file := self._in_memory.pop(name, None):
            file.close()

"""The logs of all replicas of a node, those that have stopped included."""

import os
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from towpath.agent.logs.replica_log import MAX_LINE_BYTES, ReplicaLog
from towpath.system.logfile import rotated
from towpath.wire.report import LogLine, LogPage, LogQuery

MAX_PAGE_BYTES = 2**20
MAX_FOLLOW_BYTES = 2**18
KEPT_PER_APP = 5
KEPT_PER_NODE = 50
KEPT_FOR_S = 7 * 86400


class NodeLogs:
    def __init__(self, directory: Path, node: str) -> None:
        self._directory, self._node = directory, node
        self._open: dict[Path, ReplicaLog] = {}

    def open(self, app: str, replica_id: str) -> ReplicaLog:
        path = self._directory / app / f"{replica_id}.log"
        return self._open.setdefault(path, ReplicaLog(path))

    def close(self, output: ReplicaLog) -> None:
        """Mark the log as a stopped replica's. It is kept until newer logs displace it."""
        self._open.pop(output.path, None)
        with suppress(OSError):
            output.pipe.unlink(missing_ok=True)
            os.utime(output.path)
        self.prune()

    @property
    def has_direct(self) -> bool:
        return any(output.is_direct for output in self._open.values())

    def rotate_if_direct(self, limit: int) -> None:
        for output in list(self._open.values()):  # Replicas come and go while this thread runs.
            output.rotate_if_direct(limit)

    def prune(self) -> None:
        closed = (path for path in self._directory.glob("*/*.log") if path not in self._open)
        kept: Counter[Path] = Counter()
        for path in sorted(closed, key=_changed_s, reverse=True):
            recent = time.time() - _changed_s(path) < KEPT_FOR_S
            if recent and kept[path.parent] < KEPT_PER_APP and kept.total() < KEPT_PER_NODE:
                kept[path.parent] += 1
                continue
            with suppress(OSError):
                rotated(path).unlink(missing_ok=True)
                ReplicaLog(path).pipe.unlink(missing_ok=True)
                path.unlink()
                path.parent.rmdir()  # This fails unless that was the app's last log.

    def page(self, app: str, query: LogQuery) -> LogPage:
        # The name comes from a request, so it is compared and never joined to a path.
        folders = (folder for folder in self._directory.glob("*") if folder.name == app)
        listed: set[Path] = set()
        with suppress(FileNotFoundError):  # `prune` may remove the folder while this thread runs.
            listed = {path for folder in folders for path in folder.glob("*.log")}
        # In the middle of a rotation a log has no file, and its reader must keep its cursor.
        listed |= {path for path in list(self._open) if path.parent.name == app}
        paths = [path for path in listed if path.stem.startswith(query.replica or "")]
        share = max(2 * MAX_LINE_BYTES, MAX_PAGE_BYTES // max(1, len(paths)))
        lines, cursors = [], {}
        for path in sorted(paths, key=lambda path: (path in self._open, _changed_s(path))):
            output, cursor = self._open.get(path) or ReplicaLog(path), query.cursor.get(path.stem)
            limit = min(share, MAX_FOLLOW_BYTES) if cursor else share
            found, cursors[path.stem] = output.page(cursor, query.tail, limit)
            stopped = path not in self._open
            lines += [
                LogLine(node=self._node, replica=path.stem, text=text, time=at, stopped=stopped)
                for at, text in found
                if at >= (query.since or 0)
            ]
        return LogPage(lines=lines, cursor=cursors)


def _changed_s(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0

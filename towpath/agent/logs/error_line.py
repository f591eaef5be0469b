"""Picks the line that best says why a process failed, from the end of its output."""

import re
import signal

from towpath.agent.logs.replica_log import ReplicaLog
from towpath.wire.report import Failure

MAX_CHARACTERS = 300
SHOWN_LINES, SHOWN_BYTES = 20, 2000
SEARCHED_LINES, SEARCHED_BYTES = 100, 16_000
"""The error may stand well before the end, as above a long stack trace."""

_KILLED_FROM_OUTSIDE = (128 + signal.SIGKILL, 128 + signal.SIGTERM)
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_BEST_FIRST = [
    # An exception of Python, JavaScript or Java, or a panic of Go.
    re.compile(r"(?:Error|Exception)(?: \[\w+\])?: \S|^panic: "),
    # The operating system's own words.
    re.compile(
        r"(?i)no such file|permission denied|already in use|out of memory|not found|no space left"
    ),
    re.compile(r"(?i)\b(?:error|fatal|emerg|failed|cannot|invalid|unknown|unrecognized)\b"),
]
_NOT_THE_CAUSE = re.compile(r"(?i)\b(?:see .*above|exiting|warn(?:ing)?\b)|^\s+(?:raise|throw|at) ")
"""Lines that only point to an earlier error, warnings, and the frames of a stack trace."""


def with_output(failure: Failure, log: ReplicaLog, cursor: str, *, exited: bool) -> Failure:
    """Add the output since `cursor`, and its error line if the run exited by itself."""
    found = {"output": log.tail(cursor, SHOWN_LINES, SHOWN_BYTES)}
    if exited and failure.exit_code not in _KILLED_FROM_OUTSIDE:
        found["error_line"] = error_line(log.tail(cursor, SEARCHED_LINES, SEARCHED_BYTES))
    return failure.model_copy(update=found)


def error_line(output: str) -> str:
    """The last line of the most telling kind, or else the last line of all."""
    lines = [line for line in _TERMINAL_CODES.sub("", output).splitlines() if line.strip()][::-1]
    candidates = [line for line in lines if not _NOT_THE_CAUSE.search(line)]
    matches = (line for pattern in _BEST_FIRST for line in candidates if pattern.search(line))
    line = next(matches, lines[0] if lines else "").strip()
    return line if len(line) <= MAX_CHARACTERS else f"{line[:MAX_CHARACTERS]}…"

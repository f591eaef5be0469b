"""Decides from a status whether a change is done, under way or stuck. It does no I/O."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from towpath.wire.status import AppStatus, Change, Progress, Status

BLOCKED_FOR_S = 10.0
"""How long a change may be blocked before the wait fails. A joining node may unblock it."""
QUIET_FOR_S = 20.0
"""After this long without news, a verdict's hint is shown, once."""
_SLOW_START = (
    "still waiting, as a replica may take its start_timeout; Ctrl-C ends the wait and not the "
    "change, `towpath logs` shows the output, and `towpath undo` goes back"
)
_TIME = re.compile(r"\d+(?:[.:,]\d+){2,}")
"""Like `12:00:01,250`. A server's error line often has one, which differs at each restart."""


@dataclass(frozen=True)
class Verdict:
    kind: Literal["moving", "blocked", "done", "failed"]
    text: str
    warnings: Sequence[str] = ()
    hint: str = ""


@dataclass(frozen=True)
class Summary:
    new_lines: list[str]
    done: bool
    failure: str | None = None


class Tracker:
    def __init__(self) -> None:
        self._printed: dict[str, str] = {}
        self._blocked_since: dict[str, float] = {}
        self._hinted: set[str] = set()
        self._news_at = 0.0
        self.unfinished: list[str] = []
        """What was last said of each part of the change that is not done."""

    def see(self, verdicts: Mapping[str, Verdict], now: float) -> Summary:
        self._blocked_since = {
            name: self._blocked_since.get(name, now)
            for name, verdict in verdicts.items()
            if verdict.kind == "blocked"
        }
        new_lines, failure = [], None
        for name, verdict in verdicts.items():
            if verdict.kind == "failed":
                failure = failure or f"{name}: {verdict.text}"
            elif now - self._blocked_since.get(name, now) >= BLOCKED_FOR_S:
                failure = failure or f"{name} cannot go on: {verdict.text}"
            elif self._is_news(name, line := _one_line(verdict.text)):
                new_lines.append(f"{name}: {line}")
        if new_lines:
            self._news_at = now
        elif now - self._news_at >= QUIET_FOR_S:
            new_lines += self._new_hints(verdicts)
        self.unfinished = [
            f"{name}: {_one_line(verdict.text)}"
            for name, verdict in verdicts.items()
            if verdict.kind != "done"
        ]
        if done := not self.unfinished:
            for name, verdict in verdicts.items():
                new_lines += [f"Warning: {name}: {warning}" for warning in verdict.warnings]
        return Summary(new_lines, done, failure)

    def _new_hints(self, verdicts: Mapping[str, Verdict]) -> list[str]:
        new = {each.hint: name for name, each in verdicts.items() if each.hint not in self._hinted}
        self._hinted |= new.keys()
        return [f"{name}: {hint}" for hint, name in new.items() if hint]

    def _is_news(self, name: str, line: str) -> bool:
        before, self._printed[name] = self._printed.get(name), _TIME.sub("", line)
        return self._printed[name] != before


def _one_line(text: str) -> str:
    """Leave out a traceback, which differs at each restart. The final error shows it."""
    return text.partition("; last output: ")[0] if "\n" in text else text


def ready(app: AppStatus) -> str:
    return f"{sum(r.state == 'RUNNING' for r in app.replicas.values())}/{app.desired}"


def with_output(app: AppStatus) -> str:
    """The app's message, and below it the output of the failure that the message is about."""
    return f"{app.message}; last output: \n{app.output}" if app.output else app.message


def _verdict(progress: Progress, summary: str, *, arrived: bool = True) -> Verdict:
    text = f"{summary}; {progress.message}" if progress.message else summary
    if progress.settled and arrived:
        return Verdict("done", text)
    return Verdict("blocked" if progress.blocked else "moving", text)


def app_verdicts(status: Status, changes: Mapping[str, Change]) -> dict[str, Verdict]:
    stopped = Verdict("failed", "the cluster is shut down; `towpath resume` starts it again.")
    return {
        name: _app_verdict(status.apps.get(name), change)
        if status.state == "RUNNING" or change.action == "deleted"
        else stopped
        for name, change in changes.items()
    }


def _app_verdict(app: AppStatus | None, change: Change) -> Verdict:
    deleting = change.action == "deleted"
    if app is None:
        return (
            Verdict("done", "gone") if deleting else Verdict("failed", "it was deleted meanwhile.")
        )
    if deleting:
        if app.state != "DELETING":
            return Verdict("failed", "it was applied again meanwhile.")
        return _verdict(app, app.state, arrived=False)
    if app.failed_revision is not None:
        return Verdict("failed", with_output(app) or f"revision {app.failed_revision} failed.")
    if app.settled and change.revision is not None and app.revision not in (None, change.revision):
        return Verdict("failed", f"a later change replaced this one with revision {app.revision}.")
    counts = f", {ready(app)} ready" if app.desired else ""
    verdict = _verdict(app.model_copy(update={"message": with_output(app)}), f"{app.state}{counts}")
    is_starting = any(replica.state == "STARTING" for replica in app.replicas.values())
    return replace(verdict, warnings=app.warnings, hint=_SLOW_START if is_starting else "")


def node_verdict(status: Status, name: str, goal: str) -> Verdict:
    """`goal` is DRAINED or ALIVE."""
    if (node := status.nodes.get(name)) is None:
        return Verdict("failed", "the node was forgotten meanwhile.")
    if goal == "DRAINED" and node.state == "ALIVE":
        return Verdict("failed", "the node was undrained meanwhile.")
    if goal == "ALIVE" and node.state in ("DRAINING", "DRAINED"):
        return Verdict("failed", "the node was drained again meanwhile.")
    summary = f"{node.state}, proxy {node.proxy.state}"
    if goal == "DRAINED":
        return _verdict(node, summary, arrived=node.state == goal)
    if node.state == "LOST":
        return Verdict("blocked", f"{summary}; start its agent.")
    serving = node.state == goal and node.proxy.state in ("HEALTHY", "DISABLED")
    return Verdict("done" if serving else "moving", summary)


def shutdown_verdict(status: Status) -> Verdict:
    if status.state == "RUNNING":
        return Verdict("failed", "it was resumed meanwhile.")
    return _verdict(status, status.state)

"""What a status means to someone who waits for a change. No I/O and no clock."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from towpath.wire.status import AppStatus, Change, Progress, Status

BLOCKED_FOR_S = 10.0
"""A block may clear by itself, as when a node is just joining."""


@dataclass(frozen=True)
class Step:
    verdict: Literal["moving", "blocked", "done", "failed"]
    text: str


@dataclass(frozen=True)
class Outlook:
    news: list[str]
    done: bool
    failure: str | None = None


class Tracker:
    def __init__(self) -> None:
        self._said: dict[str, str] = {}
        self._blocked_since: dict[str, float] = {}

    def see(self, steps: Mapping[str, Step], now: float) -> Outlook:
        self._blocked_since = {
            name: self._blocked_since.get(name, now)
            for name, step in steps.items()
            if step.verdict == "blocked"
        }
        news, failure = [], None
        for name, step in steps.items():
            if step.verdict == "failed":
                failure = failure or f"{name}: {step.text}"
            elif now - self._blocked_since.get(name, now) >= BLOCKED_FOR_S:
                failure = failure or f"{name} cannot go on: {step.text}"
            elif self._said.get(name) != (line := _one_line(step.text)):
                self._said[name] = line
                news.append(f"{name}: {line}")
        return Outlook(news, all(step.verdict == "done" for step in steps.values()), failure)


def _one_line(text: str) -> str:
    """A traceback differs at each try, so it is left for the error that ends the wait."""
    return text.partition("; last output: ")[0] if "\n" in text else text


def ready(app: AppStatus) -> str:
    return f"{sum(r.state == 'RUNNING' for r in app.replicas.values())}/{app.desired}"


def _step(progress: Progress, summary: str, *, arrived: bool = True) -> Step:
    text = f"{summary}; {progress.message}" if progress.message else summary
    if progress.settled and arrived:
        return Step("done", text)
    return Step("blocked" if progress.blocked else "moving", text)


def app_steps(status: Status, changes: Mapping[str, Change]) -> dict[str, Step]:
    stopped = Step("failed", "the cluster is shut down; `towpath resume` starts it again.")
    return {
        name: _app_step(status.apps.get(name), change)
        if status.state == "RUNNING" or change.action == "deleted"
        else stopped
        for name, change in changes.items()
    }


def _app_step(app: AppStatus | None, change: Change) -> Step:
    deleting = change.action == "deleted"
    if app is None:
        return Step("done", "gone") if deleting else Step("failed", "it was deleted meanwhile.")
    if deleting:
        if app.state != "DELETING":
            return Step("failed", "it was applied again meanwhile.")
        return _step(app, app.state, arrived=False)
    if app.failed_revision is not None:
        return Step("failed", app.message or f"revision {app.failed_revision} failed.")
    if app.settled and change.revision is not None and app.revision not in (None, change.revision):
        return Step("failed", f"a later change replaced this one with revision {app.revision}.")
    counts = f", {ready(app)} ready" if app.desired else ""
    return _step(app, f"{app.state}{counts}")


def node_step(status: Status, name: str, goal: str) -> Step:
    """`goal` is DRAINED or ALIVE."""
    if (node := status.nodes.get(name)) is None:
        return Step("failed", "the node was forgotten meanwhile.")
    if goal == "DRAINED" and node.state == "ALIVE":
        return Step("failed", "the node was undrained meanwhile.")
    if goal == "ALIVE" and node.state in ("DRAINING", "DRAINED"):
        return Step("failed", "the node was drained again meanwhile.")
    summary = f"{node.state}, proxy {node.proxy.state}"
    if goal == "DRAINED":
        return _step(node, summary, arrived=node.state == goal)
    if node.state == "LOST":
        return Step("blocked", f"{summary}; start its agent.")
    serving = node.state == goal and node.proxy.state in ("HEALTHY", "DISABLED")
    return Step("done" if serving else "moving", summary)


def shutdown_step(status: Status) -> Step:
    if status.state == "RUNNING":
        return Step("failed", "it was resumed meanwhile.")
    return _step(status, status.state)

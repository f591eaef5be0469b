"""The one place that changes the state. It applies effects, and wakes whoever they concern."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from towpath.controller.loop.agenda import Agenda
from towpath.controller.loop.wakeups import Wakeups
from towpath.controller.nodes.liveness import excuse_silence
from towpath.controller.publish.feeds import Edit
from towpath.controller.state.cluster_state import ClusterState, Stamp
from towpath.controller.state.effects import (
    PUBLICATION,
    AddEvent,
    Await,
    AwaitTime,
    Drop,
    Effect,
    Outcome,
    Remember,
    collect,
)
from towpath.controller.state.records import AppRecord, EventRecord, Record

T = TypeVar("T")

MAX_EVENTS = 1000
MAX_STEP_GAP_S = 1.0
"""The longest that a running controller goes without telling the editor the time."""


class JournalEntry(NamedTuple):
    path: str
    old: Record | None
    new: Record | None
    old_stamp: Stamp | None


class Editor:
    def __init__(self, state: ClusterState) -> None:
        self.state, self.agenda = state, Agenda()
        self.wakeups = Wakeups(state, self.agenda)
        self.journal: list[JournalEntry] = []
        """The edits of records that are not yet durable."""
        self.visited_apps: set[str] = set()
        """Their groups may have changed, even if no record has."""
        self._news_events: list[AddEvent] = []
        self._news_events_in_step = 0

    def advance(self, now: float, wall: float) -> None:
        state = self.state
        was_paused = now - state.now > MAX_STEP_GAP_S + state.settings.report_interval
        state.now, state.wall = now, wall
        if was_paused:
            self.apply(excuse_silence(state))
        self.agenda.advance(now)

    def apply(self, decision: Iterable[Effect]) -> bool:
        """Returns whether a record has changed."""
        edits = len(self.journal)
        for effect in list(decision):
            self._apply(effect)
        return len(self.journal) > edits

    def result_of(self, decision: Outcome[T]) -> T:
        """Apply a decision that has a result."""
        effects, result = collect(decision)
        self.apply(effects)
        return result

    def put_off(self, apps: Iterable[AppRecord]) -> None:
        """Edit these apps, and put them in the backlog."""
        for app in apps:
            old = self.state.apps.get(app.name)
            self._edit_quietly(old, app)
            self.agenda.backlog.setdefault(app.name, old)
            self.visited_apps.discard(app.name)  # A step that was undone may have visited it.
        self.wakeups.after_put_off()

    def take_news(self, decision: Iterable[Effect]) -> None:
        """Between steps only memory can change. News comes once, so its events are kept until a
        step has stored them."""
        for effect in list(decision):
            if isinstance(effect, AddEvent):
                self._news_events.append(effect)
            else:
                assert isinstance(effect, Remember)
                self._remember(effect)

    def add_news_events(self) -> None:
        del self._news_events[:-MAX_EVENTS]
        self.apply(self._news_events)
        self._news_events_in_step = len(self._news_events)

    def trim_events(self) -> None:
        if len(events := self.state.events) > MAX_EVENTS:
            self.apply(Drop(events[key]) for key in sorted(events, key=int)[:-MAX_EVENTS])

    def net_edits(self) -> dict[str, Edit]:
        """The journal's edits by path, without those that cancel each other out."""
        edits: dict[str, Edit] = {}
        for path, old, new, _ in self.journal:
            edits[path] = (edits[path][0] if path in edits else old), new
        return {path: edit for path, edit in edits.items() if edit[0] != edit[1]}

    def writes(self) -> dict[str, str | None]:
        return {path: new.text() if new else None for path, (_, new) in self.net_edits().items()}

    def published(self, position: int) -> None:
        """The journal has been stored, and TARGET_GROUPS shows it at this position."""
        state = self.state
        if state.began.position is None:
            state.began = state.began._replace(position=position)
        for entry in self.journal:
            if (stamp := state.stamps.get(entry.path)) and stamp.position is None:
                state.stamps[entry.path] = Stamp(stamp.at, position)
        self.journal, self.visited_apps = [], set()
        del self._news_events[: self._news_events_in_step]
        self._news_events_in_step = 0
        self.agenda.announce(PUBLICATION)

    def undo(self) -> None:
        """Take back the journal. What was forgotten stays so, as for a new leader."""
        while self.journal:
            path, old, new, stamp = self.journal.pop()
            self._swap(new, old)
            self._restamp(path, stamp)
        self._news_events_in_step = 0
        self.agenda.running = None
        waiting = self.agenda.backlog.items()
        self.agenda.backlog = {name: old for name, old in waiting if name in self.state.apps}
        self.wakeups.everything()

    def _apply(self, effect: Effect) -> None:
        if isinstance(effect, Remember):
            self._remember(effect)
        elif isinstance(effect, AwaitTime | Await):
            self._wait(effect)
        elif isinstance(effect, AddEvent):
            self._edit(None, self._numbered(effect))
        elif isinstance(effect, Drop):
            self._edit(self.state.current(effect.record), None)
        elif (old := self.state.current(effect)) != effect:
            self._edit(old, effect)

    def _wait(self, effect: AwaitTime | Await) -> None:
        assert self.agenda.running, "Only a decision of the step can run again."
        if isinstance(effect, Await):
            self.agenda.add_after(effect.what, self.agenda.running)
        else:
            self.agenda.add_at(effect.time, *self.agenda.running)

    def _remember(self, effect: Remember) -> None:
        memory, key, new = effect
        entries = self.state.memory.setdefault(memory, {})
        old = entries.get(key, memory.default)
        if new is memory.default:
            entries.pop(key, None)
        else:
            entries[key] = new
        self.wakeups.after_memory(memory, key, old, new)

    def _edit(self, old: Record | None, new: Record | None) -> None:
        self._edit_quietly(old, new)
        self.wakeups.after_record(old, new)

    def _edit_quietly(self, old: Record | None, new: Record | None) -> None:
        record = new or old
        assert record is not None
        path = record.path
        self.journal.append(JournalEntry(path, old, new, self.state.stamps.get(path)))
        self._swap(old, new)
        if (phase := new and new.phase) != (old and old.phase):
            self._restamp(path, Stamp(self.state.now) if new and phase is not None else None)

    def _swap(self, old: Record | None, new: Record | None) -> None:
        self.state.swap(old, new)
        if old and not new:
            for memory, entries in self.state.memory.items():
                if memory.about is type(old) and old.key in entries:
                    self._remember(memory.forget(old.key))

    def _restamp(self, path: str, stamp: Stamp | None) -> None:
        if stamp:
            self.state.stamps[path] = stamp
        else:
            self.state.stamps.pop(path, None)

    def _numbered(self, event: AddEvent) -> EventRecord:
        state, replica = self.state, event.replica
        state.last_event += 1
        return EventRecord(
            sequence=state.last_event,
            time=round(state.wall, 3),
            action=event.action,
            reason=event.reason,
            app=replica.app if replica else event.app,
            node=replica.node if replica else event.node,
            replica=replica.id if replica else None,
        )

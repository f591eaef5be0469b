"""Keeps a command that changes thousands of apps from holding up all other work.

All of its records are stored in its own step. Its apps then wait in the agenda's backlog, and each
step reconciles and publishes a few. An app that anything else wakes, such as a request or another
command, does not wait for its turn.
"""

from itertools import islice
from typing import TypeVar

from towpath.controller.loop.editor import MAX_EVENTS, Editor
from towpath.controller.publish.feeds import Edit
from towpath.controller.scheduler.inventory import DEMANDS, OFFERS
from towpath.controller.state.cluster_state import ClusterState, Wait
from towpath.controller.state.effects import AddEvent, Effect, Outcome, collect
from towpath.controller.state.records import AppRecord
from towpath.controller.workloads.progress import PROGRESS, Progress

T = TypeVar("T")

APPS_PER_STEP = 100
_FIRST_EVENTS = 100
_WAITING = Progress(Wait("it waits its turn among the many apps that have just changed"))


def run_command(editor: Editor, decision: Outcome[T]) -> T:
    """Apply a command's effects, and return its result."""
    state, (effects, result) = editor.state, collect(decision)
    apps = {each.name: each for each in effects if type(each) is AppRecord}
    changed = [app for name, app in apps.items() if app != state.apps.get(name)]
    if len(changed) > APPS_PER_STEP:
        waiting = {app.name: app for app in changed if _can_wait(state, app)}
        # The scheduler sees only the demands of apps that have had their turn.
        editor.put_off(sorted(waiting.values(), key=lambda app: -app.spec.priority))
        effects = [e for e in effects if type(e) is not AppRecord or e.name not in waiting]
        effects += (PROGRESS.set(name, _WAITING) for name in waiting)
    editor.apply(_with_fewer_events(effects))
    return result


def _can_wait(state: ClusterState, app: AppRecord) -> bool:
    """Whether no other app depends on when this one is reconciled and published."""
    old = state.apps.get(app.name)
    if app.move or app.route_pending:
        return False
    # A route or model that passes between two apps must be published for both at once.
    if old is None:
        return not any(model in state.models for model in app.spec.models)
    if old.move or (old.claims, old.spec.models) != (app.claims, app.spec.models):
        return False
    # The scheduler must not act on what the app declared under its old spec.
    return not (DEMANDS.of(state, app.name) or OFFERS.of(state, app.name))


def _with_fewer_events(effects: list[Effect]) -> list[Effect]:
    """Making and logging more events than the cluster keeps would only hold up the step."""
    events: list[Effect] = [each for each in effects if type(each) is AddEvent]
    if len(events) <= MAX_EVENTS:
        return effects
    rest = AddEvent("omit events", f"the same change had {len(events) - _FIRST_EVENTS:,} more")
    return [*(e for e in effects if type(e) is not AddEvent), *events[:_FIRST_EVENTS], rest]


def take_up_next(editor: Editor) -> None:
    for name in islice(editor.agenda.backlog, APPS_PER_STEP):
        editor.agenda.add("app", name)


def edits_to_publish(editor: Editor) -> list[Edit]:
    """The step's edits without those of waiting apps, and the edits of apps that had their turn."""
    apps, backlog = editor.state.apps, editor.agenda.backlog
    had_turn = [name for name in sorted(editor.visited_apps) if name in backlog]
    earlier: list[Edit] = [(backlog.pop(name), apps.get(name)) for name in had_turn]
    return [edit for edit in earlier if any(edit)] + [
        (old, new)
        for old, new in editor.net_edits().values()
        if type(new) is not AppRecord or new.name not in backlog
    ]

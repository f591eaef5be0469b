"""One step of the controller, from top to bottom: decide, store, and only then publish.

A step works through the agenda, one kind of topic after another. `wakeups.py` puts topics back on
the agenda as the effects are applied, so the step ends when no decision has more to change.
Only the apps of a very large command are left for later steps; see `backlog.py`.
"""

from collections import Counter
from collections.abc import Callable, Mapping

from towpath.controller.deployments import history, secret_values
from towpath.controller.loop import backlog
from towpath.controller.loop.agenda import Kind, Topic
from towpath.controller.loop.editor import Editor
from towpath.controller.nodes import encryption, liveness, membership, ports, proxies, shutdown
from towpath.controller.publish.documents import UNSTORABLE_SINCE, cannot_store
from towpath.controller.publish.feeds import edited_apps, publish_groups, publish_the_rest
from towpath.controller.rollouts import (
    comparison,
    node_history,
    pace,
    preparations,
    probation,
    revisions,
)
from towpath.controller.runs import jobs, life, moving
from towpath.controller.scheduler.inventory import DEMANDS, OFFERS, UNMET
from towpath.controller.serving import homes, routes, tokens, usage
from towpath.controller.state.cluster_state import Wait
from towpath.controller.state.effects import PUBLICATION, Await
from towpath.controller.workloads import (
    demands,
    drains,
    evictions,
    health,
    offers,
    other_nodes,
    placement,
    progress,
    retirement,
    scaling,
    sleepers,
    spreading,
    stop_first,
)
from towpath.controller.workloads.progress import PROGRESS, Progress
from towpath.longpoll.publisher import Publisher
from towpath.wire.targets import TARGET_GROUPS

_FAULT_RETRY_S = 5.0
_MOST_FAULTS = 100
"""The most exceptions in one step. A topic that raises may have been put back on the agenda."""
_MOST_PASSES = 1000
"""The most runs of one topic in a step. Decisions that undo each other must not hang it."""

# An app's decisions, in order. When one changes a record, they all begin again, so each may assume
# that those before it have nothing left to do.
_BEFORE_THE_PLAN = (
    # Take in what nodes report.
    preparations.update_preparations,
    preparations.restore_copies,
    health.follow_reports,
    life.advance_runs,
    sleepers.update_sleepers,
    other_nodes.move_failed_replicas,
    node_history.remember_nodes,
    progress.refresh_stats,
    # Judge the revision, and decide the count.
    comparison.begin_comparison,
    probation.track_rollout,
    revisions.roll_back_if_failed,
    moving.advance_move,
    jobs.tick,
    scaling.rescale,
    sleepers.recall_dismissed,
    stop_first.prepare_old_nodes,
    # Serve.
    homes.choose_homes,
    routes.take_route,
)
_WITH_THE_PLAN = (
    # Let go of what the app has too much of.
    retirement.retire_surplus,
    stop_first.make_way_for_port,
    moving.note_done,
    revisions.finish_rollout,
    preparations.cancel_failing,
    # Ask for what it lacks.
    demands.declare_demands,
    retirement.leave_draining_nodes,
    placement.advance_queued,
    spreading.spread,
    spreading.guard,
    offers.declare_offer,
    progress.record_progress,
)


def _judge_liveness(editor: Editor, _: str) -> None:
    editor.apply(liveness.finish_restore(editor.state))
    editor.apply(liveness.suspect_own_network(editor.state))
    editor.apply(liveness.lose_silent_nodes(editor.state))
    editor.apply(encryption.advance_encryption(editor.state))


def _reconcile_node(editor: Editor, name: str) -> None:
    if name in editor.state.nodes:
        editor.apply(liveness.forget_lost_traffic(editor.state, name))
        editor.apply(membership.drain_for_agent(editor.state, name))
        editor.apply(health.drain_strays(editor.state, name))
        editor.apply(proxies.advance_proxy(editor.state, name))


def _reconcile_app(editor: Editor, name: str) -> None:
    editor.visited_apps.add(name)
    for _ in range(_MOST_PASSES):
        editor.agenda.discard("app", name)
        if not _change_app(editor, name):
            return
    raise RuntimeError("The decisions about this app do not come to rest.")


def _change_app(editor: Editor, name: str) -> bool:
    """Run the app's decisions until one changes a record. Returns whether one did."""
    state = editor.state
    if editor.apply(drains.advance_drains(state, name)):
        return True
    if (app := state.apps.get(name)) is None:
        return editor.apply(drains.forget_deleted_app(state, name))
    if any(editor.apply(decide(state, app)) for decide in _BEFORE_THE_PLAN):
        return True
    plan = editor.result_of(pace.make_plan(state, app))
    return any(editor.apply(decide(state, app, plan)) for decide in _WITH_THE_PLAN)


def _schedule(editor: Editor, _: str) -> None:
    state, agenda = editor.state, editor.agenda
    # After such an eviction the plan waits, until the app has corrected its offer.
    if not editor.apply(evictions.evict_a_load_in_the_way(state)):
        room_changed, agenda.room_changed = agenda.room_changed, False
        editor.apply(placement.schedule(state, room_changed=room_changed))


def _place(editor: Editor, name: str) -> None:
    state = editor.state
    places = placement.PLACEMENTS.of(state, name)
    editor.apply([placement.PLACEMENTS.forget(name)])
    for place in places:
        if placement.is_prepared(state, name, place):
            for eviction in place.evictions:
                editor.apply(evictions.evict(state, eviction, name))
            editor.apply(placement.reserve(state, state.apps[name], place))
        else:
            editor.apply(preparations.begin(state, state.apps[name], place.revision, place.node))


def _count_usage(editor: Editor, _: str) -> None:
    editor.apply(usage.store_reported(editor.state))
    editor.apply(usage.compact(editor.state))


def _judge_deployments(editor: Editor, _: str) -> None:
    editor.apply(history.judge_deployments(editor.state, editor.agenda.backlog.keys()))
    if editor.agenda.backlog:
        editor.apply([Await(PUBLICATION)])


_WORK: Mapping[Kind, Callable[[Editor, str], object]] = {
    "place": _place,
    "liveness": _judge_liveness,
    "node": _reconcile_node,
    "proxies": lambda editor, _: editor.wakeups.apps_that_depend_on_proxies(),
    "spread": lambda editor, _: editor.apply(spreading.reconsider_spreads(editor.state)),
    "ports": lambda editor, ip: editor.apply(ports.end_quarantines(editor.state, ip)),
    "app": _reconcile_app,
    "schedule": _schedule,
    "shutdown": lambda editor, _: editor.apply(shutdown.advance_shutdown(editor.state)),
    "usage": _count_usage,
    "deployments": _judge_deployments,
    "secrets": lambda editor, _: editor.apply(secret_values.erase_unused(editor.state)),
    "tokens": lambda editor, _: editor.apply(tokens.drop_expired(editor.state)),
}


def decide(editor: Editor) -> list[tuple[Topic, Exception]]:
    """Work through the agenda. The edits wait in the journal to be stored.

    A fault in deciding about one app or node is returned, and delays no other.
    """
    faults, passes = [], Counter[Topic]()
    editor.agenda.advance(editor.state.now)
    backlog.take_up_next(editor)
    editor.add_news_events()
    while topics := editor.agenda.take():
        for topic in topics:
            editor.agenda.running = kind, name = topic
            passes[topic] += 1
            try:
                if passes[topic] > _MOST_PASSES:
                    raise RuntimeError("The decisions about this topic do not come to rest.")
                _WORK[kind](editor, name)
            except Exception as error:
                _set_aside(editor, kind, name)
                faults.append((topic, error))
                if len(faults) >= _MOST_FAULTS:
                    raise
    editor.agenda.running = None
    editor.trim_events()
    return faults


def _set_aside(editor: Editor, kind: Kind, name: str) -> None:
    """Try a failed topic again later. Meanwhile a failed app is left out of scheduling."""
    if kind in ("app", "place"):
        kind = "app"
        editor.apply(memory.forget(name) for memory in (DEMANDS, OFFERS, UNMET))
        _block(editor, {name}, "the controller failed; see its log")
    editor.agenda.discard(kind, name)
    editor.agenda.add_at(editor.state.now + _FAULT_RETRY_S, kind, name)


def _block(editor: Editor, apps: set[str], reason: str) -> None:
    blocked = Progress(Wait(reason, blocked=True))
    editor.apply(PROGRESS.set(name, blocked) for name in apps & editor.state.apps.keys())


def publish(editor: Editor, feeds: Publisher, *, everything: bool = False) -> None:
    """Publish a journal that has been stored."""
    state = editor.state
    edits = backlog.edits_to_publish(editor)
    if everything:
        edits += [(None, record) for record in state.records()]
    editor.apply([UNSTORABLE_SINCE.forget("")])
    apps = edited_apps(state, edits)
    # Groups go first: an agent should hear that a target has left no later than anything else.
    publish_groups(state, feeds, apps | editor.visited_apps)
    publish_the_rest(state, feeds, edits)
    position = feeds.position(TARGET_GROUPS)
    editor.apply(drains.PUBLISHED_AT.set(name, position) for name in sorted(apps))
    editor.published(position)


def abandon(editor: Editor, feeds: Publisher) -> None:
    """Undo a step that could not be stored.

    If that has lasted, no replica will be published soon, so proxies are told to stop holding
    requests for one. That takes no record, so it is the one thing published without being stored.
    """
    state = editor.state
    apps = edited_apps(state, editor.net_edits().values())
    editor.undo()
    editor.apply(map(placement.PLACEMENTS.forget, placement.PLACEMENTS.all(state)))
    _block(editor, apps, "the controller cannot store its next step")
    editor.apply([UNSTORABLE_SINCE.set("", min(UNSTORABLE_SINCE.of(state), state.now))])
    if cannot_store(state):
        publish_groups(state, feeds, editor.visited_apps)

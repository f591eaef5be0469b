"""Takes in a node's report. This changes no stored record, only the views and the agenda."""

from towpath.controller.apps.comparison import count_for_comparison
from towpath.controller.apps.failures import incidents
from towpath.controller.refusals import Conflict
from towpath.controller.scheduler.inputs import IN_USE_S
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import ReplicaRecord
from towpath.controller.state.traffic_history import overlaps
from towpath.spec.app import Autoscaling
from towpath.wire.report import AppTraffic, Counts, ReplicaReport, Report

_SMOOTHING_S = 0.1
"""A running app is reconciled this long after a load report, so that one run covers many."""
_WAKE_LASTS_S = 3.0
"""A client that waits for a replica repeats its call of `wake` about once a second."""
_NO_TRAFFIC = AppTraffic()


def needs_admission(state: ClusterState, name: str, report: Report) -> bool:
    """Whether the node's record must change before its report can be taken in."""
    if report.cluster not in (None, state.cluster.id):
        raise Conflict(
            f"This controller leads cluster {state.cluster.id}, and node {name} belongs to "
            f"{report.cluster}; restore that cluster's backup here, or restart the agent with "
            f"--cluster {state.cluster.id} to move it and stop its replicas.",
        )
    node = state.nodes.get(name)
    if node is None or node.lost or node.facts != report.facts:
        return not _outdated(state, name, report)
    return False


def _outdated(state: ClusterState, name: str, report: Report) -> bool:
    last = state.node_views[name].report if name in state.nodes else None
    return last is not None and last.session == report.session and last.sequence >= report.sequence


def take_report(state: ClusterState, name: str, report: Report, applied: int, saved: int) -> None:
    if _outdated(state, name, report):
        return
    view = state.node_views[name]
    # `state.silent` will not do here. It also turns false, with no work scheduled, when the
    # controller restarts its timeouts after its own pause or network fault.
    last, was_silent = view.report, state.now - view.seen_at > state.silent_after_s
    news = last is None or was_silent or last.proxy != report.proxy
    news |= (applied, saved) != (view.applied, view.saved)
    if last and not _repeats_counts(report, last):
        view.counted_from = view.seen_at
    view.report, view.seen_at, view.applied, view.saved = report, state.now, applied, saved
    view.replicas_answer = True
    if news:
        view.busy, view.known = frozenset(report.proxy.busy), frozenset(report.proxy.known)
        state.agenda.news_of(name)
    if was_silent:
        state.agenda.add("liveness")
        state.capacity_changed()
        state.agenda.add_at(state.now + state.settings.report_interval, "spread")
    if _foreign_use(last) != _foreign_use(report):
        state.scheduling.rooms.pop(name, None)
        state.capacity_changed()
        state.review(each for each in state.replicas_on(name) if each.active and not each.ready)
    if last is None or last.replicas != report.replicas:
        _take_replicas(state, name, last.replicas if last else None, report.replicas)
    if last is None or last.preparations != report.preparations:
        for preparation in state.preparations_on(name):
            if not preparation.done:
                state.agenda.add("app", preparation.app)
    checked_before = last.static_targets if last else {}
    for app, _ in sorted(report.static_targets.items() ^ checked_before.items(), key=str):
        state.agenda.add("app", app)
    counted = last.traffic if last and _repeats_counts(report, last) else {}
    for app in sorted(report.traffic.keys() | (last.traffic.keys() if last else ())):
        _take_traffic(state, name, app, report.traffic.get(app), counted.get(app, _NO_TRAFFIC))
    _add_to_history(state, view.counted_from, report.traffic, counted)
    for app, term in report.home_terms.items():
        if app in state.apps and term > state.app_views[app].home_term:
            state.app_views[app].home_term = term
            state.agenda.add("app", app)


def _foreign_use(report: Report | None) -> dict[str, int]:
    """By device, the memory that other programs use."""
    uses = report.gpu_use if report else {}
    return {gpu: use.foreign for gpu, use in uses.items() if use.foreign}


def _take_replicas(
    state: ClusterState,
    node: str,
    old: dict[str, ReplicaReport] | None,
    new: dict[str, ReplicaReport],
) -> None:
    for replica in state.replicas_on(node):
        report = new.get(replica.id)
        if not (
            _as_stored(state, replica, report) if old is None else old.get(replica.id) == report
        ):
            state.review([replica])
            if report and old is not None:  # A new leader would repeat old events.
                found = incidents(old.get(replica.id), report)
                state.incidents.extend((replica, *each) for each in found)
    if not new.keys() <= state.replicas.keys():
        state.agenda.add("node", node)


def _as_stored(state: ClusterState, replica: ReplicaRecord, report: ReplicaReport | None) -> bool:
    """Whether a first report only confirms the stored record, so the replica needs no review."""
    serves = replica.ready and report is not None and report.phase == "healthy" and not report.info
    return serves and not state.apps[replica.app].rolling


def _repeats_counts(report: Report, last: Report) -> bool:
    """Whether the agent missed the receipt for `last`, and so sends those counts again."""
    return report.session == last.session and report.acknowledged < last.sequence


def _take_traffic(
    state: ClusterState, node: str, name: str, traffic: AppTraffic | None, counted: AppTraffic
) -> None:
    """`counted` is the part of `traffic` that an earlier report has already added."""
    if (app := state.apps.get(name)) is None:
        return
    view = state.app_views[name]
    if traffic is None:
        view.traffic.pop(node, None)
    else:
        view.traffic[node] = traffic
        view.total += traffic.total - counted.total
        view.revisions = {
            kept.number: view.revisions.get(kept.number, Counts())
            + traffic.revisions.get(kept.number, Counts())
            - counted.revisions.get(kept.number, Counts())
            for kept in app.revisions
        }
        new = {n: c - counted.revisions.get(n, Counts()) for n, c in traffic.revisions.items()}
        count_for_comparison(state, app, new)
        view.owed -= _dispatched(traffic) - _dispatched(counted)
        if traffic.running or traffic.waiting or traffic.total.requests > counted.total.requests:
            view.used_at = max(view.used_at, state.now)
        if traffic.total.requests > counted.total.requests:
            view.touch(state.now)  # They may have begun and ended between two samples.
    view.owed = max(min(view.owed, view.waiting), 0) if view.owed else 0
    if isinstance(app.spec.replicas, Autoscaling):
        state.agenda.add_at(state.now + (_SMOOTHING_S if app.count else 0), "app", name)
    elif app.rolling and app.spec.max_error_rate:
        state.agenda.add_at(state.now + _SMOOTHING_S, "app", name)


def _add_to_history(
    state: ClusterState, start: float, apps: dict[str, AppTraffic], counted: dict[str, AppTraffic]
) -> None:
    """Spread a report's new counts over the time since `start`, in which the node gathered them."""
    # The first reports to a new or resumed leader bring the requests of a time of unknown length.
    if start < state.listening_since + state.settings.report_interval / 2:
        return
    state.traffic.cover(start, state.now)
    shares = dict(overlaps(start, state.now))
    for name in apps.keys() & state.apps.keys():
        counts = apps[name].total - counted.get(name, _NO_TRAFFIC).total
        state.app_views[name].recent.add(counts, shares)
        state.traffic.total.add(counts, shares)


def _dispatched(traffic: AppTraffic) -> int:
    """The requests that have reached a replica."""
    return sum(counts.requests for counts in traffic.revisions.values())


def wake(state: ClusterState, name: str) -> None:
    """Count a Python client that waits for a replica as a request, so that the app scales up."""
    view = state.app_views[name]
    if view.autoscaler:
        view.woken = True
        if not any(replica.ready for replica in state.replicas_of(name)):
            view.woken_until = state.now + _WAKE_LASTS_S
        view.used_at = max(state.now, view.woken_until - IN_USE_S)
        state.agenda.add("app", name)

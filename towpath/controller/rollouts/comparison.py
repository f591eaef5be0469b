"""Counts the requests of an app's revisions over one period, so that status can compare them.

The period begins when the newest revision first has a ready replica. It begins again when the
canary's share changes, since counts from before would then show neither share.
"""

from typing import NamedTuple

from towpath.controller.nodes.load import TOTALS, Totals
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Effects, Memory
from towpath.controller.state.records import AppRecord


class Period(NamedTuple):
    split: tuple[int, float | None]
    """The newest revision, and its percentage if it is a canary."""
    since: float
    at_start: Totals


_PERIODS = Memory[Period | None](AppRecord, None)


def _split(app: AppRecord) -> tuple[int, float | None]:
    return app.current, app.spec.canary if app.in_canary else None


def compared_period(state: ClusterState, app: AppRecord) -> Period | None:
    period = _PERIODS.of(state, app.name)
    return period if period and period.split == _split(app) else None


def begin_comparison(state: ClusterState, app: AppRecord) -> Effects:
    if len(app.revisions) == 1 or compared_period(state, app):
        return
    if any(each.ready and each.revision == app.current for each in state.replicas_of(app.name)):
        period = Period(_split(app), round(state.wall, 3), TOTALS.of(state, app.name))
        yield _PERIODS.set(app.name, period)

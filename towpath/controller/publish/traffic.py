"""The recent traffic of apps, as series to plot."""

from collections.abc import Iterable

from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.traffic_history import STEP_S
from towpath.wire.history import Traffic


def recent_traffic(state: ClusterState, apps: Iterable[str]) -> Traffic:
    # The latest moments are left out, because some nodes have yet to report them.
    known = state.traffic.known_steps(state.now - 1.5 * state.settings.report_interval)
    return Traffic(
        step_s=STEP_S,
        total=state.traffic.total.series(known),
        apps={app: state.app_views[app].recent.series(known) for app in apps if app in state.apps},
    )

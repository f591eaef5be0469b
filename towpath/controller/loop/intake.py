"""Takes in agents' reports. One that changes no record needs no step."""

from towpath.controller.nodes import load, reports
from towpath.controller.nodes.traffic_history import TrafficHistory
from towpath.controller.serving import homes, usage
from towpath.controller.serving.gateway_reports import HistogramTotals, SharedLimits
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Effects
from towpath.wire.gateway import HISTOGRAMS
from towpath.wire.report import Report


class Intake:
    """It also keeps the statistics that no decision reads."""

    def __init__(self, state: ClusterState) -> None:
        self.traffic = TrafficHistory()
        self.limits = SharedLimits(state.spent.values())
        self.histograms = {name: HistogramTotals() for name in HISTOGRAMS}

    def forget_departed(self, state: ClusterState) -> Effects:
        """Free what is kept for models and nodes that have gone."""
        self.limits.keep_only({node.facts.agent_id for node in state.nodes.values()})
        for totals in self.histograms.values():
            totals.keep_only(state.models, state.nodes)
        yield from ()

    def take_usage(self, state: ClusterState, name: str, report: Report) -> Effects:
        """Totals may come in any order, so this takes a report that is out of date too."""
        if gateway := report.gateway:
            for member, totals in self.histograms.items():
                totals.take(name, {i: getattr(c, member) for i, c in gateway.counters.items()})
            spent = self.limits.take(report.facts.agent_id, gateway.limit_use)
            yield from usage.take_usage(state, name, gateway, spent)

    def take(
        self, state: ClusterState, name: str, report: Report, applied: int, saved: int
    ) -> Effects:
        # A step may have given the node up while this report was queued. The next readmits it.
        is_member = name in state.nodes and not state.nodes[name].lost
        if is_member and not reports.is_outdated(state, name, report):
            self.traffic.add(state, name, report)
            yield from load.take_traffic(state, name, report)
            yield from homes.take_home_terms(state, report.home_terms)
            yield from reports.take_report(state, name, report, applied, saved)

"""Routes around failed replicas, nodes and home proxies without waiting for the controller."""

from collections.abc import Mapping
from dataclasses import replace

import structlog

from towpath.agent.link.state_file import StateFile
from towpath.agent.link.view import View
from towpath.agent.peers.health import Outage
from towpath.agent.proxy.driver import Driver
from towpath.agent.wakeup import Wakeup
from towpath.wire.report import Gossip, ReplicaReport
from towpath.wire.targets import Peer

log = structlog.get_logger()


class Failover:
    def __init__(
        self, view: View, driver: Driver, state_file: StateFile, report_due: Wakeup
    ) -> None:
        self._view, self._routing = view, view.routing
        self._driver, self._state_file, self._report_due = driver, state_file, report_due
        self._peer_outage = Outage()
        self._failing: dict[str, str] = {}
        """The app of each replica on this node that is not healthy, by replica id."""

    def gossip(self) -> Gossip:
        # Only published replicas are listed. A peer that had heard of one while it was starting
        # would go on avoiding it for a moment after it is published.
        down = [
            replica
            for replica, app in sorted(self._failing.items())
            if any(replica in group.targets for group in self._routing.groups_of(app).values())
        ]
        return Gossip(down=down, home_terms=self._routing.homes.terms)

    def take_own_replicas(self, reports: Mapping[str, ReplicaReport]) -> None:
        failing = {key: report.app for key, report in reports.items() if report.phase != "healthy"}
        if failing != self._failing:
            self._failing = failing
            self._reroute()

    def take_peer_outage(self, outage: Outage) -> None:
        self._peer_outage = outage
        self._reroute()

    def homes_moved(self, apps: list[str]) -> None:
        for app in apps:
            log.warning("home proxy moved", app=app, term=self._routing.homes.terms[app])
        if apps:
            self._driver.wakeup.set()
            self._report_due.set()
            self._state_file.changed()

    def abandon(self, peer: Peer) -> None:
        """End the requests that wait for a node which has gone."""
        if self._view.is_down(peer.ip):
            log.warning("ending requests that wait for a gone node", peer=peer.node)
            self._driver.cut(peer.ip)

    def _reroute(self) -> None:
        outage = self._peer_outage
        self._routing.observe(replace(outage, replicas=outage.replicas.union(self._failing)))
        if self._routing.stale:
            self._driver.wakeup.set()

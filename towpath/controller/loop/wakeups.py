"""Who must look again after each edit. No other module puts a topic on the agenda for another.

The simulations check that reviewing everything finds nothing more to do.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from towpath.controller.loop.agenda import Agenda
from towpath.controller.nodes.checks import CHECKS, REPLICAS_ANSWER, UNREPORTED_USE
from towpath.controller.nodes.load import LOAD, Load
from towpath.controller.nodes.ports import HELD_BY
from towpath.controller.nodes.reports import FOREIGN_USE, REPORTS, LastReport, is_recent
from towpath.controller.rollouts.node_history import FAILED_NODES
from towpath.controller.scheduler.inputs import Offer
from towpath.controller.scheduler.inventory import DEMANDS, OFFERS, UNMET
from towpath.controller.serving.homes import REPORTED_TERM
from towpath.controller.serving.offers import secrets_of_providers
from towpath.controller.serving.usage import STORE_EVERY_S, UNSTORED
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import ROOM, Memory
from towpath.controller.state.records import (
    AppRecord,
    ClusterRecord,
    DeploymentRecord,
    NodeRecord,
    PreparationRecord,
    QuarantinedPort,
    Record,
    ReplicaRecord,
    RunRecord,
    SecretRecord,
    TokenRecord,
)
from towpath.controller.workloads.drains import PUBLISHED_AT
from towpath.controller.workloads.placement import PLACEMENTS
from towpath.controller.workloads.progress import PROGRESS, Progress
from towpath.controller.workloads.spreading import WELL_SPREAD
from towpath.spec.app import Autoscaling

_SMOOTHING_S = 0.1
"""A running app is reconciled this long after a report of load, so that one run covers many."""
_GATHER_S = 0.5
"""Nodes often join together, so spreading waits this long and then runs once for all."""


class Wakeups:
    def __init__(self, state: ClusterState, agenda: Agenda) -> None:
        self._state, self._agenda = state, agenda
        app, schedule = self._app, lambda _: agenda.add("schedule")
        self._by_key: Mapping[Memory[Any], list[Callable[[str], None]]] = {
            FOREIGN_USE: [self._room, self._apps_on],
            CHECKS: [self._check],
            REPLICAS_ANSWER: [self._check],
            UNREPORTED_USE: [self._room, agenda.announce],
            HELD_BY: [self._room],
            DEMANDS: [app, schedule],
            UNMET: [app],
            PLACEMENTS: [self._placements],
            FAILED_NODES: [app],
            REPORTED_TERM: [app],
            WELL_SPREAD: [app],
            PUBLISHED_AT: [self._deleted_app],
            UNSTORED: [lambda _: agenda.add_at(state.now + STORE_EVERY_S, "usage")],
        }
        """What follows any change of an entry."""
        self._by_value: Mapping[Memory[Any], Callable[[str, Any, Any], None]] = {
            REPORTS: self._report,
            LOAD: self._load,
            OFFERS: self._offer,
            PROGRESS: self._progress,
        }

    def everything(self) -> None:
        """For a new leader, and after a step that was not stored."""
        state, add = self._state, self._agenda.add
        for kind in ("liveness", "shutdown", "deployments", "secrets", "tokens"):
            add(kind)
        self._room()
        for name in state.nodes:
            add("node", name)
        apps = {*state.apps, *PUBLISHED_AT.all(state), *(r.app for r in state.replicas.values())}
        self._apps(sorted(apps))
        for ip in sorted({port.ip for port in state.quarantined_ports.values()}):
            add("ports", ip)

    def apps_that_depend_on_proxies(self) -> None:
        apps = self._state.apps.values()
        self._apps(app.name for app in apps if app.spec.max_ongoing_requests or app.spec.targets)

    def after_memory(self, memory: Memory[Any], key: str, old: object, new: object) -> None:
        if rule := self._by_value.get(memory):
            rule(key, old, new)
        elif memory in self._by_key and old != new:
            for wake in self._by_key[memory]:
                wake(key)

    def after_put_off(self) -> None:
        """Like `after_record` for an app, except that the app itself waits in the backlog."""
        self._agenda.add("deployments")
        self._agenda.add("secrets")

    def after_record(self, old: Any, new: Any) -> None:
        add = self._agenda.add
        record: Record = new or old
        match record:
            case ReplicaRecord():
                self._replica(record, old, new)
            case PreparationRecord():
                add("app", record.app)
            case RunRecord():
                add("app", record.app)
                add("secrets")
                self._peers(self._state.apps.get(record.app))
            case DeploymentRecord():
                add("deployments")
            case SecretRecord():
                add("secrets")
                apps = (self._state.apps[name] for name in sorted(self._state.apps_with_models()))
                self._apps(app.name for app in apps if record.name in secrets_of_providers(app))
            case TokenRecord():
                add("tokens")
            case AppRecord():
                add("app", record.name)
                add("deployments")
                add("secrets")
                self._peers(old, new)
                for node in old.homes if old and old.homes != (new and new.homes) else ():
                    add("node", node)
            case NodeRecord():
                self._node(record.name, old, new)
                self._usage()
            case QuarantinedPort():
                add("ports", record.ip) if new else self._room()
            case ClusterRecord() if old and (
                old.shutdown != record.shutdown or old.encryption != record.encryption
            ):
                self.everything()
                self._usage()
            case ClusterRecord() if old and old.keys_required != record.keys_required:
                self._apps(sorted(self._state.apps_with_models()))

    def _usage(self) -> None:
        """Once status shows a node drained or shut down, it may never report again."""
        if UNSTORED.all(self._state):
            self._agenda.add("usage")

    def _replica(
        self, replica: ReplicaRecord, old: ReplicaRecord | None, new: ReplicaRecord | None
    ) -> None:
        self._agenda.add("app", replica.app)
        if old and new and old.started and new.started:
            return
        if old and not (old.queued and new and new.started):
            self._room()
        if new is None:
            self._agenda.add("node", replica.node)
            self._agenda.add("shutdown")
            self._agenda.add("secrets")
            if replica.is_run:
                self._peers(self._state.apps.get(replica.app))
        if old or not replica.started:
            # A dismissed replica is recalled when nothing waits for its room any more.
            self._apps(each.app for each in self._state.replicas_on(replica.node) if each.dismissed)

    def _node(self, name: str, old: NodeRecord | None, new: NodeRecord | None) -> None:
        def placement(node: NodeRecord | None) -> object:
            return node and (node.facts, node.lost, node.draining, node.drain_forced)

        for kind in ("proxies", "shutdown"):
            self._agenda.add(kind)
        self._agenda.add("node", name)
        self._agenda.announce(name)
        if placement(old) != placement(new):
            self._agenda.add("liveness")
            self._agenda.add_at(self._state.now + _GATHER_S, "spread")
            self._apps_on(name)
            self._room()

    def _report(self, node: str, last: LastReport, latest: LastReport) -> None:
        state, agenda, old, new = self._state, self._agenda, last.report, latest.report
        if new is None:
            return
        # `silent` will not do here. It also turns false, with no work scheduled, when the
        # controller restarts its timeouts after its own pause or network fault.
        if was_silent := not is_recent(state, max(last.at, state.began.at)):
            agenda.add("liveness")
            agenda.add_at(state.now + state.settings.report_interval, "spread")
            self._room()
        progress = last.applied, last.saved, old and old.proxy
        if was_silent or progress != (latest.applied, latest.saved, new.proxy):
            agenda.announce(node)
        if (
            old is None
            or old.stopping != new.stopping
            or not new.replicas.keys() <= state.replicas.keys()
        ):
            agenda.add("node", node)
        prepared = new.preparations, new.copies, new.gpu_lost
        if old is None or (old.preparations, old.copies, old.gpu_lost) != prepared:
            self._apps_on(node)
        if old is None or old.replicas != new.replicas:
            for replica in state.replicas_on(node):
                if old is None or old.replicas.get(replica.id) != new.replicas.get(replica.id):
                    agenda.add("app", replica.app)
                    if replica.gpus:  # Its load may be in a neighbour's way, or the reverse.
                        agenda.add("schedule")
        checked = old.static_targets if old else {}
        if checked is not new.static_targets and checked != new.static_targets:
            self._apps(sorted({app for app, _ in checked.items() ^ new.static_targets.items()}))

    def _check(self, node: str) -> None:
        self._agenda.add("node", node)
        if node in self._state.nodes and self._state.nodes[node].lost:
            self._agenda.announce(node)
            self._apps_on(node)

    def _load(self, name: str, _: Load, load: Load) -> None:
        if (app := self._state.apps.get(name)) is None:
            return
        if isinstance(app.spec.replicas, Autoscaling):
            now, offer = self._state.now, OFFERS.of(self._state, name)
            # The scheduler goes by the offer, and would evict an app that looks idle there.
            looks_idle = offer and load.in_use(now) and not offer.in_use(now + _SMOOTHING_S)
            is_urgent = not app.count or load.woken or looks_idle
            self._agenda.add_at(now if is_urgent else now + _SMOOTHING_S, "app", name)
        elif app.rolling and app.spec.max_error_rate:
            self._agenda.add_at(self._state.now + _SMOOTHING_S, "app", name)

    def _offer(self, _: str, old: Offer | None, new: Offer | None) -> None:
        if old != new:
            self._room()
        elif old and new and (new.loads or old.busy != new.busy):
            self._agenda.add("schedule")

    def _room(self, _: str = "") -> None:
        self._agenda.room_changed = True
        self._agenda.add("schedule")
        self._agenda.announce(ROOM)

    def _app(self, name: str) -> None:
        """An app's decisions run in an order in which none needs what a later one remembers."""
        if self._agenda.running != ("app", name):
            self._agenda.add("app", name)

    def _placements(self, app: str) -> None:
        if PLACEMENTS.of(self._state, app):
            self._agenda.add("place", app)

    def _deleted_app(self, name: str) -> None:
        if name not in self._state.apps:
            self._agenda.add("app", name)

    def _peers(self, *apps: AppRecord | None) -> None:
        self._apps(peer.name for app in apps if app for peer in self._state.peers(app))

    def _progress(self, _: str, old: Progress, new: Progress) -> None:
        if old.cannot_start != new.cannot_start:
            self._agenda.add("deployments")

    def _apps_on(self, node: str) -> None:
        self._apps(each.app for each in self._state.replicas_on(node))
        self._apps(each.app for each in self._state.preparations_on(node))

    def _apps(self, names: Iterable[str]) -> None:
        for name in names:
            self._agenda.add("app", name)

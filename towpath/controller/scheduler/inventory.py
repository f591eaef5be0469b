"""The cluster's state, as the scheduler sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import cast

from towpath.controller.nodes import ports
from towpath.controller.nodes.confirm import unheard_proxies, unheard_user
from towpath.controller.nodes.reports import FOREIGN_USE, node_report, overdue, silent
from towpath.controller.scheduler import planner
from towpath.controller.scheduler.inputs import Demand, NodeChoice, NodeRoom, Occupant, Offer
from towpath.controller.scheduler.outputs import Outlook, Unmet
from towpath.controller.scheduler.room import Device, Footprint, Room
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Memory
from towpath.controller.state.records import AppRecord, NodeRecord, ReplicaRecord
from towpath.spec.run import Protocol, RunSpec
from towpath.wire.gpus import Gpu

DEMANDS = Memory[tuple[Demand, ...]](AppRecord, ())
"""The replicas that an app lacks."""
OFFERS = Memory[Offer | None](AppRecord, None)
"""The replicas of an app that may be evicted."""
UNMET = Memory[Unmet | None](AppRecord, None)
"""Why an app's present demands have not been met."""


def node_choice(app: AppRecord) -> NodeChoice:
    return NodeChoice(
        labels=frozenset(app.spec.node_labels.items()),
        only=frozenset(app.spec.nodes) or None,
        preferred=frozenset(app.ran_on),
    )


def needs_of(run: RunSpec) -> Footprint:
    return Footprint(
        run.gpu_count,
        run.gpu_share,
        run.gpu_memory,
        run.cpus,
        run.memory,
        bool(run.sleep),
        ports=(run.port,) if run.port else (),
    )


def awake_footprint(replica: ReplicaRecord) -> Footprint:
    can_sleep = replica.asleep_gpu_memory is not None
    return Footprint(
        len(replica.gpus),
        replica.gpu_share,
        replica.gpu_memory,
        replica.cpus,
        replica.memory,
        can_sleep,
        ports=tuple(replica.ports.values()),
    )


def asleep_footprint(replica: ReplicaRecord) -> Footprint:
    return awake_footprint(replica).sleeping(replica.asleep_gpu_memory or 0)


def sleeper(replica: ReplicaRecord) -> Occupant:
    return Occupant(replica.id, replica.node, replica.gpus, asleep_footprint(replica), "asleep")


def _present_footprint(replica: ReplicaRecord) -> Footprint | None:
    """What a replica's processes may be using. A replica keeps that until they have all exited."""
    if replica.asleep:
        return asleep_footprint(replica)
    return None if replica.queued else awake_footprint(replica)


def has_lost_its_gpu(state: ClusterState, replica: ReplicaRecord) -> bool:
    facts, report = state.nodes[replica.node].facts, node_report(state, replica.node)
    return bool(report and report.gpu_lost) and not set(replica.gpus) <= set(facts.gpus)


def _empty_room(state: ClusterState, node: str) -> Room:
    facts, used = state.nodes[node].facts, FOREIGN_USE.of(state, node)
    devices = {}
    for gpu in facts.gpus:
        device = facts.gpu_devices.get(gpu, Gpu())
        foreign = used.get(gpu, 0) / device.memory if device.memory else 0
        devices[gpu] = Device(device.memory, device.unified, foreign)
    return Room(facts.cpus, facts.memory, devices)


def _node_room(state: ClusterState, node: str) -> NodeRoom:
    now = _empty_room(state, node)
    soon = now.copy()
    for replica in state.replicas_on(node):
        if replica.active:
            now.take(footprint := awake_footprint(replica), replica.gpus)
            soon.take(footprint, replica.gpus)
            continue
        now.take(_present_footprint(replica) or Footprint(), replica.gpus)
        if replica.resting:
            soon.take(asleep_footprint(replica), replica.gpus)
    return NodeRoom(now, now if soon == now else soon)


def room_is_vacated(state: ClusterState, queued: ReplicaRecord) -> bool:
    """Whether a queued replica fits beside the processes that its node has at present."""
    if needs_of(state.apps[queued.app].run(queued.revision)).empty:
        return True
    if why_not_its_port(state, queued):
        return False
    room = _empty_room(state, queued.node)
    for other in state.replicas_on(queued.node):
        if other.id != queued.id and (present := _present_footprint(other)):
            room.take(present, other.gpus)
    return room.fit(awake_footprint(queued), queued.gpus) is not None


def why_not_its_port(state: ClusterState, queued: ReplicaRecord) -> str | None:
    """Why a queued replica must wait for its fixed port. One that sleeps has kept its port."""
    port, node = state.apps[queued.app].run(queued.revision).port, state.nodes[queued.node]
    if port is None or queued.asleep:
        return None
    return ports.why_not_port(state, node, queued.app, port, queued.id)


def room_is_awaited(state: ClusterState, leaving: ReplicaRecord) -> bool:
    """Whether a queued replica needs the room of one that is leaving.

    One of the same app and revision does not count, since the leaving one can do its work.
    """
    queued = [each for each in state.replicas_on(leaving.node) if each.queued]
    alike = [r for r in queued if (r.app, r.revision) == (leaving.app, leaving.revision)]
    if queued == alike:
        return False
    room = ClusterInventory(state).room(leaving.node).now.copy()
    for replica in [leaving, *alike]:
        room.give_back(awake_footprint(replica), replica.gpus)
    return room.fit(awake_footprint(leaving), leaving.gpus) is None


def room_will_be_vacated(state: ClusterState, queued: ReplicaRecord) -> bool:
    """Whether a queued replica will fit once the replicas that are leaving have gone.

    This turns false if, say, another program takes the memory that an evicted replica gave up.
    """
    room = ClusterInventory(state).room(queued.node).soon.copy()
    room.give_back(footprint := awake_footprint(queued), queued.gpus)
    return room.fit(footprint, queued.gpus) is not None


def can_be_met(state: ClusterState, demand: Demand) -> bool:
    """Whether one replica of this demand would get room, at once or within a bounded time."""
    unmet = planner.plan(ClusterInventory(state), [replace(demand, count=1)])[demand.app].unmet
    return unmet is None or unmet.outlook <= Outlook.SOON


def find_open_nodes(state: ClusterState, choice: NodeChoice) -> dict[str, list[str]]:
    zones: dict[str, list[str]] = {}
    for name, node in state.nodes.items():
        if choice.allows(name, node.facts.labels) and not node.draining and not silent(state, name):
            zones.setdefault(node.facts.zone or "", []).append(name)
    return zones


class ClusterInventory:
    """Implements the scheduler's `Inventory`, for as long as the state does not change."""

    def __init__(self, state: ClusterState) -> None:
        self._state, self.now = state, state.now
        self._open_nodes: dict[NodeChoice, dict[str, list[str]]] = {}
        self._rooms: dict[str, NodeRoom] = {}

    def open_nodes(self, choice: NodeChoice) -> Mapping[str, Sequence[str]]:
        if choice not in self._open_nodes:
            self._open_nodes[choice] = find_open_nodes(self._state, choice)
        return self._open_nodes[choice]

    def late_nodes(self, choice: NodeChoice) -> Sequence[str]:
        return [node.name for node in self._late if choice.allows(node.name, node.facts.labels)]

    @cached_property
    def _late(self) -> list[NodeRecord]:
        state = self._state
        return [
            node
            for name, node in state.nodes.items()
            if silent(state, name) and not node.draining and not overdue(state, name)
        ]

    def why_no_node(self, choice: NodeChoice) -> str:
        nodes = self._state.nodes.values()
        if not nodes:
            return "no node has joined; start one with `towpath agent`"
        if choice.only is not None:
            if not (named := [node for node in nodes if node.name in choice.only]):
                return f"no node is named {' or '.join(sorted(choice.only)[:3])}; check nodes"
            if not any(choice.labels <= node.facts.labels.items() for node in named):
                return "none of its nodes has its node_labels"
        if not any(choice.labels <= node.facts.labels.items() for node in nodes):
            labels = ", ".join(f"{key}={value}" for key, value in sorted(choice.labels))
            return f"no node has the labels {labels}"
        return "every node that it may run on is draining or silent"

    def zone(self, node: str) -> str:
        return self._state.nodes[node].facts.zone or ""

    def replica_count(self, node: str) -> int:
        return len(self._state.replicas_on(node))

    def apps_on(self, node: str) -> set[str]:
        return {replica.app for replica in self._state.replicas_on(node)}

    def room(self, node: str) -> NodeRoom:
        if node not in self._rooms:
            state = self._state
            sources = state.replicas_by_node.get(node), FOREIGN_USE.of(state, node)
            make = partial(_node_room, state, node)
            self._rooms[node] = state.cached(state.nodes[node], "room", sources, make)
        return self._rooms[node]

    def empty_room(self, node: str) -> Room:
        return _empty_room(self._state, node)

    def free_port(self, node: str, app: str, protocol: Protocol, taken: set[int]) -> int | None:
        return ports.free_port(self._state, self._state.nodes[node], protocol, app, taken)

    def why_no_port(self, node: str, protocol: Protocol) -> tuple[str, bool]:
        return ports.why_no_port(self._state, self._state.nodes[node], protocol)

    def why_never_port(self, node: str, app: str, port: int) -> str | None:
        return ports.why_never_port(self._state, self._state.nodes[node], app, port)

    def why_not_port(self, node: str, app: str, port: int) -> str | None:
        return ports.why_not_port(self._state, self._state.nodes[node], app, port)

    def offers(self) -> Mapping[str, Offer]:
        return cast(Mapping[str, Offer], OFFERS.all(self._state))

    def unheard_user(self, replica: str) -> str | None:
        return unheard_user(self._state, self._unheard_proxies, replica)

    @cached_property
    def _unheard_proxies(self) -> list[str]:
        return unheard_proxies(self._state)

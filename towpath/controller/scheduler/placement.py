"""Where a replica goes: over zones, then nodes, wherever it fits."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from towpath.config.app import Protocol, RunSpec
from towpath.controller.apps.rollout import Member
from towpath.controller.nodes.ports import free_port, why_no_port
from towpath.controller.state.cluster_state import ClusterState, Wait
from towpath.controller.state.records import NodeRecord, ReplicaRecord

_SLACK = 1e-6
_NAMED_NODES = 3


@dataclass(frozen=True)
class Placement:
    node: NodeRecord
    ports: dict[Protocol, int]
    gpus: list[str]


def has_labels(node: NodeRecord, labels: Mapping[str, str]) -> bool:
    return not labels or labels.items() <= node.facts.labels.items()


def _free_gpus(node: NodeRecord, there: Iterable[ReplicaRecord], want: float) -> list[str]:
    """Devices with room, the fullest first, so that fractions leave whole devices free."""
    used = dict.fromkeys(node.facts.gpus, 0.0)
    for replica in there:
        for gpu in used.keys() & replica.gpus:
            used[gpu] += replica.gpu_share
    fitting = [gpu for gpu in used if used[gpu] + min(want, 1) <= 1 + _SLACK]
    return sorted(fitting, key=lambda gpu: -used[gpu])


def _fit(state: ClusterState, node: NodeRecord, run: RunSpec) -> Placement | Wait:
    """A replica keeps what it has until its last process has exited."""
    there = state.replicas_on(node.name)

    def unfit(reason: str, *, passing: bool = False) -> Wait:
        return Wait(reason, not passing and all(replica.stage == "wanted" for replica in there))

    gpus: list[str] = []
    if run.gpus:
        devices = max(int(run.gpus), 1)
        if len(gpus := _free_gpus(node, there, run.gpus)[:devices]) < devices:
            free = f"{len(gpus)} of {len(node.facts.gpus)} free"
            return unfit(f"is short of GPUs (needs {run.gpus:g}, {free})")
    if run.cpus and run.cpus > (cpus := node.facts.cpus - sum(r.cpus for r in there)) + _SLACK:
        return unfit(f"is short of CPUs (needs {run.cpus:g}, {max(cpus, 0):g} free)")
    if run.memory and run.memory > (memory := node.facts.memory - sum(r.memory for r in there)):
        sizes = f"needs {run.memory / 2**20:.0f}MiB, {max(memory, 0) / 2**20:.0f}MiB free"
        return unfit(f"is short of memory ({sizes})")
    ports: dict[Protocol, int] = {}
    for protocol in run.protocols:
        if (port := free_port(state, node, protocol)) is None:
            reason, passing = why_no_port(state, node, protocol)
            return unfit(reason, passing=passing)
        ports[protocol] = port
    return Placement(node, ports, gpus)


def _open_nodes(state: ClusterState, labels: Mapping[str, str]) -> dict[str, list[str]]:
    """By zone, the nodes that may get a new replica."""
    zones: dict[str, list[str]] = {}
    for name, node in state.nodes.items():
        if has_labels(node, labels) and not node.draining and not state.silent(name):
            zones.setdefault(node.facts.zone or "", []).append(name)
    return zones


def open_nodes(state: ClusterState, labels: Mapping[str, str]) -> dict[str, list[str]]:
    """Found once for all the apps that are due together."""
    if (key := frozenset(labels.items())) not in state.open_nodes:
        state.open_nodes[key] = _open_nodes(state, labels)
    return state.open_nodes[key]


class Placer:
    """Finds slots for one revision of one app, given the replicas that stay."""

    def __init__(
        self,
        state: ClusterState,
        run: RunSpec,
        labels: Mapping[str, str],
        staying: Sequence[Member],
    ) -> None:
        self._state, self._run, self._labels = state, run, labels
        self._in_zone = Counter(member.zone for member in staying)
        self._on_node = Counter(member.node for member in staying)
        self._unfit: dict[str, Wait] = {}
        self._zones = {
            zone: [(self._on_node.get(name, 0), state.count_on(name), name) for name in names]
            for zone, names in open_nodes(state, labels).items()
        }
        for heap in self._zones.values():
            heapq.heapify(heap)

    def take(self) -> Placement | None:
        """The caller records the replica before it asks again."""
        if (placement := self._best()) is not None:
            zone, name = placement.node.facts.zone or "", placement.node.name
            self._in_zone[zone] += 1
            self._on_node[name] += 1
            entry = (self._on_node[name], self._state.count_on(name) + 1, name)
            heapq.heapreplace(self._zones[zone], entry)
        return placement

    def better_than(self, member: Member) -> Placement | None:
        """A slot that would spread the app strictly better than this replica's own."""
        self._in_zone[member.zone] -= 1
        placement = self._best()
        here = (self._in_zone[member.zone], self._on_node[member.node] - 1)
        there = placement and (
            self._in_zone[placement.node.facts.zone or ""],
            self._on_node[placement.node.name],
        )
        self._in_zone[member.zone] += 1
        return placement if there and there < here else None

    def why_not(self) -> Wait:
        """After `take` found nothing."""
        if self._unfit:
            named = [f"{node} {wait.reason}" for node, wait in sorted(self._unfit.items())]
            more = len(named) - _NAMED_NODES
            reason = "; ".join(named[:_NAMED_NODES]) + (f"; and {more} more" if more > 0 else "")
            return Wait(reason, all(wait.blocked for wait in self._unfit.values()))
        nodes = self._state.nodes.values()
        if not nodes:
            return Wait("no node has joined; start one with `towpath agent`", True)
        if not any(has_labels(node, self._labels) for node in nodes):
            labels = ", ".join(f"{key}={value}" for key, value in sorted(self._labels.items()))
            return Wait(f"no node has the labels {labels}", True)
        return Wait("every node that it may run on is draining or silent", True)

    def _best(self) -> Placement | None:
        while open_zones := [zone for zone, heap in self._zones.items() if heap]:
            zone = min(open_zones, key=lambda zone: (self._in_zone[zone], self._zones[zone][0]))
            name = self._zones[zone][0][2]
            found = _fit(self._state, self._state.nodes[name], self._run)
            if isinstance(found, Placement):
                return found
            self._unfit[name] = found
            heapq.heappop(self._zones[zone])
        return None


def crowded(members: Sequence[Member]) -> list[Member]:
    """In each zone the least busy replica of the fullest node; the fullest zone first."""
    in_zone = Counter(member.zone for member in members)
    on_node = Counter(member.node for member in members)
    ordered = sorted(members, key=lambda m: (-in_zone[m.zone], -on_node[m.node], m.running, m.id))
    firsts: dict[str, Member] = {}
    for member in ordered:
        firsts.setdefault(member.zone, member)
    return list(firsts.values())

"""The status of nodes and of the whole cluster."""

from collections import Counter
from collections.abc import Collection
from typing import Literal

from towpath.config.units import join_address
from towpath.controller.nodes.checks import serves_clients
from towpath.controller.nodes.confirm import slowest
from towpath.controller.nodes.encryption import delaying_nodes
from towpath.controller.nodes.liveness import SUSPICIOUS_SINCE
from towpath.controller.nodes.ports import HELD_BY
from towpath.controller.nodes.proxies import PROXY_WAIT, why_unwanted
from towpath.controller.nodes.reports import (
    REPORTS,
    overdue,
    silent,
)
from towpath.controller.nodes.shutdown import proxies_left
from towpath.controller.publish.app_status import app_wait, stranded
from towpath.controller.publish.gpus import devices
from towpath.controller.publish.status_cache import cached_app_status
from towpath.controller.serving import certificates
from towpath.controller.state.cluster_state import ClusterState, Wait
from towpath.controller.state.records import NodeRecord
from towpath.controller.workloads.drains import PUBLISHED_AT
from towpath.wire.status import NodeState, NodeStatus, ProxyState, ProxyStatus, Status

_CLUSTER_STATES: dict[str, Literal["RUNNING", "SHUT_DOWN"]] = {"no": "RUNNING", "done": "SHUT_DOWN"}


def _replicas_wait(state: ClusterState, node: NodeRecord) -> Wait | None:
    there = state.replicas_on(node.name)
    if not there:
        return None
    for app in sorted({replica.app for replica in there if replica.started}):
        if (wait := app_wait(state, app)) and wait.blocked:
            return Wait(f"app {app}: {wait.reason}", True)
    return stranded(state, there) or Wait(f"replicas that have yet to leave it: {len(there)}")


def _proxy_wait(state: ClusterState, node: NodeRecord) -> Wait | None:
    last, unwanted = REPORTS.of(state, node.name), why_unwanted(state, node)
    if unwanted and not serves_clients(state, node):
        if last.report or node.lost:
            return None
        return Wait("it has yet to report", overdue(state, node.name))
    if unwanted and silent(state, node.name):
        return Wait("its agent does not report, and its proxy may run", overdue(state, node.name))
    if not unwanted and node.proxy is ProxyState.HEALTHY:
        return Wait("its proxy has yet to stop draining") if last.proxy.draining else None
    if last.proxy.error:
        return Wait(last.proxy.error, True)
    return PROXY_WAIT.of(state, node.name) or Wait(
        f"its proxy has yet to {'stop' if unwanted else 'become healthy'}"
    )


def drain_is_over(state: ClusterState, name: str) -> bool:
    """Whether a node is drained, or has only replicas that have nowhere to go."""
    node = state.nodes.get(name)
    if node is None or not node.draining:
        return False
    if not (there := state.replicas_on(name)):
        return _proxy_wait(state, node) is None
    if any(not replica.started for replica in there):
        return False
    waits = (app_wait(state, app) for app in {replica.app for replica in there})
    return all(wait and wait.blocked for wait in waits)


def _node(state: ClusterState, node: NodeRecord, ports_blocked: int) -> NodeStatus:
    last, facts = REPORTS.of(state, node.name), node.facts
    wait = (_replicas_wait(state, node) if node.draining else None) or _proxy_wait(state, node)
    shown: NodeState = "ALIVE"
    if node.draining:
        shown = "DRAINING" if wait else "DRAINED"
    elif silent(state, node.name):
        shown = "LOST" if node.lost else "SILENT"
        wait = Wait("its agent does not report", overdue(state, node.name))
    parts = [wait and wait.reason, last.report and last.report.error, last.proxy.error]
    gateway = last.report.gateway if last.report else None
    parts.append(gateway.error if gateway else None)
    parts.append(last.report and last.report.gpu_error)
    for path, file in sorted(last.report.changed_copies.items())[:3] if last.report else ():
        parts.append(
            f"it keeps the old copy {path}, in which {file} changed after prepare; "
            "move what you need to TOWPATH_DATA_DIR, and delete that folder"
        )
    if ports_blocked and node.lost:
        parts.append(f"it holds back {ports_blocked} ports until it returns or is forgotten")
    return NodeStatus(
        state=shown,
        message="; ".join(dict.fromkeys(part for part in parts if isinstance(part, str))),
        settled=wait is None,
        blocked=bool(wait and wait.blocked),
        address=facts.address,
        zone=facts.zone,
        labels=facts.labels,
        gpus=facts.gpus,
        devices=devices(state, node),
        memory=facts.memory,
        replicas=len(state.replicas_on(node.name)),
        gateway_pids=gateway.pids if gateway else [],
        proxy=ProxyStatus(
            state=node.proxy or "DISABLED",
            pid=last.proxy.pid,
            reloads=last.proxy.reloads,
            restarts=node.proxy_restarts,
            kind=facts.proxy,
            listeners={
                name: join_address(facts.public_ip, port)
                for name, port in facts.public_ports.items()
            },
        ),
    )


def _shutdown_wait(state: ClusterState) -> Wait | None:
    if state.cluster.shutdown == "proxies" and (left := proxies_left(state)):
        wait = _proxy_wait(state, state.nodes[left[0]]) or Wait("its proxy has yet to stop")
        return Wait(f"node {left[0]}: {wait.reason}", wait.blocked)
    if state.cluster.shutdown in ("proxies", "replicas"):
        stopping = Wait(f"replicas that have yet to stop: {len(state.replicas)}")
        return stranded(state, state.replicas.values()) or stopping
    return None


def _none_serves(state: ClusterState) -> tuple[int, str] | None:
    """A node that lacks every change, if proxies are wanted and not one of them runs."""
    first = None
    for name, node in state.nodes.items():
        if node.runs_proxy and not node.lost:
            if REPORTS.of(state, name).proxy.pid:
                return None
            first = first or (-1, name)
    return first


def status(
    state: ClusterState,
    apps: Collection[str] = (),
    nodes: Collection[str] = (),
    *,
    with_output: bool,
) -> Status:
    """The status of everything, or of only the named apps and nodes."""
    published = PUBLISHED_AT.all(state)
    if everything := not apps and not nodes:
        apps, nodes = state.apps.keys() | published, state.nodes
    behind, held = _none_serves(state) or slowest(state), Counter(HELD_BY.all(state).values())
    wait = _shutdown_wait(state)
    draw, notes = cached_app_status(state, behind, with_output=with_output), []
    if SUSPICIOUS_SINCE.of(state) is not None:
        notes.append("most nodes fell silent at once, so nothing is moved; check this controller")
    if delaying := delaying_nodes(state):
        notes.append(
            f"traffic between nodes may be unencrypted until {', '.join(delaying[:10])} "
            "run this release and report, or are forgotten"
        )
    if everything:
        notes += [f"{each.detail} {each.remedy}" for each in certificates.findings(state)[:10]]
    if state.cluster.shutdown == "done":
        notes.append("the cluster is shut down; `towpath resume` or an apply starts it again")
        if lost := sorted(name for name, node in state.nodes.items() if node.lost):
            notes.append(f"lost nodes could not be told: {', '.join(lost[:10])}")
    return Status(
        cluster=state.cluster.id,
        state=_CLUSTER_STATES.get(state.cluster.shutdown) or "SHUTTING_DOWN",
        time=round(state.wall, 3),
        message=wait.reason if wait else "",
        settled=wait is None,
        blocked=bool(wait and wait.blocked),
        apps={
            name: draw(name)
            for name in sorted(set(apps))
            if name in state.apps or name in published
        },
        nodes={
            name: _node(state, state.nodes[name], held.get(name, 0))
            for name in sorted(state.nodes.keys() & set(nodes))
        },
        notes=notes,
    )

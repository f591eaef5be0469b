"""Renders the long-poll documents from the stored records."""

import math
from functools import partial
from typing import Any

from pydantic import JsonValue

from towpath.config.units import MAX_DURATION_S
from towpath.controller.nodes.encryption import uses_tls
from towpath.controller.nodes.protocol import token_hashes
from towpath.controller.rollouts import preparations
from towpath.controller.serving.certificates import https
from towpath.controller.serving.endpoint import hidden_paths
from towpath.controller.serving.keys import key_ring, needs_key
from towpath.controller.serving.offers import offer
from towpath.controller.serving.routes import serving_meanwhile
from towpath.controller.serving.static_targets import static_addresses
from towpath.controller.state import lifecycle
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Memory
from towpath.controller.state.lifecycle import Life
from towpath.controller.state.records import AppRecord, NodeRecord, ReplicaRecord, RunRecord
from towpath.controller.workloads.progress import PROGRESS, STATS
from towpath.spec.app import AppSpec, Autoscaling
from towpath.spec.run import Protocol
from towpath.wire.assignment import Assignment, Once, Order, ProxyMode, ReplicaOrder
from towpath.wire.endpoint import MODEL_HOST
from towpath.wire.security import Https
from towpath.wire.status import ProxyState
from towpath.wire.targets import Address, Canary, Peer, Target, TargetGroup, group_key

Document = dict[str, Any]

PROTOCOLS: tuple[Protocol, ...] = ("http", "grpc")
LISTENERS = ("http", "grpc", "https", "grpcs")
DEFAULT_BUSY_AT = 4
RESTART_HOLD_S = 5.0
"""How long a request waits when the only replicas have crashed once and are starting again."""
WAKE_S = 5.0
"""A request waits this much beyond `start_timeout`. The start that it causes begins after it, and
the outcome, a target or the cause of a failure, has yet to reach its proxy."""
STORE_GRACE_S = 2.0
"""A fault of the store that passes within this time makes no held request fail."""

UNSTORABLE_SINCE = Memory(None, math.inf)
"""Since when the store has refused every step."""

_TO_SLEEP = (Life.FALLING_ASLEEP, Life.ASLEEP, Life.QUEUED_TO_WAKE)


def peer(state: ClusterState, node: NodeRecord) -> Peer:
    facts = node.facts
    return Peer(
        node=node.name,
        ip=facts.address,
        zone=facts.zone,
        agent_port=facts.agent_port,
        peer_port=facts.peer_port if node.runs_proxy else None,
        can_pin=node.proxy is ProxyState.HEALTHY and facts.proxy == "haproxy" and not node.lost,
        tls=uses_tls(state, node) or None,
    )


def public_address(node: NodeRecord, listener: str) -> Document | None:
    facts = node.facts
    if node.proxy is not ProxyState.HEALTHY or listener not in facts.public_ports:
        return None
    port = facts.public_ports[listener]
    return Address(ip=facts.reachable_ip, port=port, node=node.name, zone=facts.zone).document()


def assignment(state: ClusterState, node: NodeRecord) -> Document:
    mode: ProxyMode = "drain" if node.proxy is ProxyState.DRAINING else "serve"
    there, prepared = state.replicas_on(node.name), state.preparations_on(node.name)
    copies = {preparations.copy_id(state.apps[each.app], each.revision) for each in prepared}
    run = {each.id: _order_document(state, each) for each in there if each.started}
    return Assignment(
        settings=state.settings,
        keys=state.cluster.keys,
        token_hashes=token_hashes(state, node.facts),
        encryption=state.cluster.encryption,
        revoked_nodes=sorted(state.cluster.revoked_nodes),
        https=https(state) if node.runs_proxy else Https(),
        logging=state.cluster.logging,
        proxy=mode if node.runs_proxy else "off",
        proxy_restarts=node.proxy_restarts + node.proxy_reloads,
        run={},
        prepare={
            each.id: _revision(state.apps[each.app], each.revision)
            for each in prepared
            if not each.done
        },
        copies=sorted(filter(None, copies)),
        stop=sorted(each.id for each in there if each.state in lifecycle.STOPPING),
        sleep=sorted(each.id for each in there if each.state in _TO_SLEEP),
    ).document() | {"run": run, "key_ring": key_ring(state)}


def cannot_store(state: ClusterState) -> bool:
    return state.now >= UNSTORABLE_SINCE.of(state) + STORE_GRACE_S


def _revision(app: AppRecord, number: int) -> Order:
    kept, copy = app.revision(number), preparations.copy_id(app, number)
    return Order(app=app.name, revision=number, run=kept.run, copy_id=copy, secrets=kept.secrets)


def _run_order(app: AppRecord, replica: ReplicaRecord, run: RunRecord) -> ReplicaOrder:
    order, once = _revision(app, run.revision), Once(may_start=run.may_start)
    changes: dict[str, object] = {"timeout_s": app.spec.job_timeout}
    if not run.is_job:
        streams = "log" if not run.command else "terminal" if run.terminal else "pipes"
        changes = {"command": run.command or order.run.pre_deploy, "streams": streams}
        own = order.run.model_copy(update={"stop_command": None, "sleep": None})
        order = order.model_copy(update={"run": own})
    return ReplicaOrder(
        **dict(order),
        ports={},
        gpus=replica.gpus,
        once=once.model_copy(update=changes),
        stop_timeout_s=app.spec.stop_timeout,
    )


def _order_document(state: ClusterState, replica: ReplicaRecord) -> Document:
    """An unchanged order keeps the same object, so a diff passes over it at once."""
    app = state.apps[replica.app]
    if replica.is_run:
        return _run_order(app, replica, state.runs[replica.id]).document()
    return state.cached_across_edits(
        replica, "order", app.spec, lambda: _order(app, replica).document()
    )


def _order(app: AppRecord, replica: ReplicaRecord) -> ReplicaOrder:
    prefix = app.spec.route_prefix(app.name).rstrip("/")
    up_after_s = 0 if replica.ports else app.spec.min_healthy
    return ReplicaOrder(
        **dict(_revision(app, replica.revision)),
        ports=replica.ports,
        gpus=replica.gpus,
        guarded=replica.guarded,
        info=app.spec.info if "http" in replica.ports else None,
        metrics=app.spec.metrics if "http" in replica.ports else None,
        hosts=[MODEL_HOST] if app.spec.models else [h.replace("*", "www") for h in app.spec.hosts],
        stripped_prefix=prefix if app.spec.strip_prefix and not app.spec.endpoint_only else "",
        up_after_s=up_after_s,
        start_timeout_s=app.spec.start_timeout + up_after_s,
        unhealthy_after_s=app.spec.unhealthy_after,
        stop_timeout_s=app.spec.stop_timeout,
    )


def groups(state: ClusterState, name: str) -> dict[str, Document | None]:
    """Both of an app's possible groups, with None for one that it does not have."""
    app = state.apps.get(name)
    return {
        group_key(name, protocol): _group(state, app, protocol)
        if app and protocol in app.protocols
        else None
        for protocol in PROTOCOLS
    }


def route_prefix(state: ClusterState, app: AppRecord) -> str:
    """Where clients find the app: at its own route, or else at the one endpoint."""
    spec = app.spec
    return state.settings.gateway_route if spec.endpoint_only else spec.route_prefix(app.name)


def _group(state: ClusterState, app: AppRecord, protocol: Protocol) -> Document:
    spec, limit = app.spec, app.spec.max_ongoing_requests
    targets = _static_targets(app, protocol) | _replica_targets(state, app, protocol)
    hold_s, unavailable = _without_target(state, app, bool(targets))
    homes = [peer(state, state.nodes[node]) for node in app.homes if node in state.nodes]
    group = TargetGroup(
        app_name=app.name,
        protocol=protocol,
        route_prefix=_published_route(state, app),
        targets={},
        hosts=spec.hosts or None,
        https=spec.https or None,
        internal=spec.internal or None,
        strip_prefix=spec.strip_prefix and not spec.endpoint_only,
        models=(spec.models or None) if protocol == "http" else None,
        served_model=spec.served_model,
        offer=offer(state, app, has_targets=bool(targets)) if spec.models else None,
        needs_key=needs_key(state, app) or None,
        route_needs_key=bool(spec.models and spec.needs_key) or None,
        hidden_paths=(hidden_paths(state, app) or None) if protocol == "http" else None,
        endpoint_only=spec.endpoint_only or None,
        balance="least_requests" if spec.balance == "prefix" else spec.balance,
        by_prefix=spec.balance == "prefix" or None,
        busy_at=_busy_at(spec),
        max_ongoing_requests=limit,
        max_queued_requests=spec.max_queued_requests,
        request_timeout_s=spec.request_timeout,
        reuse_connections=spec.reuse_connections or None,
        canary=_canary(app, targets),
        homes=homes or None,
        home_term=app.home_term if homes else None,
        hold_s=hold_s,
        unavailable=unavailable,
    )
    return group.document() | {"targets": targets}


def _canary(app: AppRecord, targets: dict[str, Document]) -> Canary | None:
    """The revision whose targets proxies keep apart from the others, with a queue of their own.

    Beside a canary that was asked for, that is a revision that changes `served_model`. The gateway
    has written one name into a request before the proxy chooses a replica for it.
    """
    if app.in_canary and app.spec.canary:
        return Canary(revision=app.current, percent=app.spec.canary)
    if not app.spec.models:
        return None
    stable_name = app.run(app.stable or app.current).served_model
    renamed = [
        target["revision"]
        for target in targets.values()
        if "revision" in target and target.get("served_model") != stable_name
    ]
    if not renamed:
        return None
    share = renamed.count(max(renamed)) / len(targets)
    return Canary(revision=max(renamed), percent=round(100 * share, 2))


def _busy_at(spec: AppSpec) -> int | None:
    if spec.balance in ("least_requests", "prefix"):
        return None
    limit = spec.max_ongoing_requests
    return min(spec.busy_at or limit or DEFAULT_BUSY_AT, limit or 2**31)


def _published_route(state: ClusterState, app: AppRecord) -> str:
    """A route that must wait is published under `/-/`, where no app's paths can be."""
    if app.spec.internal:
        return f"/-/internal/{app.name}"
    if serving_meanwhile(state, app):
        return f"/-/pending/{app.name}"
    return route_prefix(state, app)


def _static_targets(app: AppRecord, protocol: Protocol) -> dict[str, Document]:
    """The stable revision's static targets serve until replicas have replaced them."""
    revision = app.current if app.spec.targets is not None else app.stable
    if revision is None or (revision != app.current and app.count == 0):
        return {}
    run = app.run(revision)
    addresses = static_addresses(app, run) if protocol in run.protocols else ()
    limit = app.spec.max_ongoing_requests
    return {
        f"{ip}:{port}": Target(
            ip=ip, port=port, max_ongoing_requests=limit, served_model=run.served_model
        ).document()
        for ip, port in addresses
    }


def _replica_targets(
    state: ClusterState, app: AppRecord, protocol: Protocol
) -> dict[str, Document]:
    """A target is rendered again only when its inputs change, so one change is cheap."""
    limit, stats = app.spec.max_ongoing_requests, STATS.of(state, app.name).by_replica
    targets = {}
    for replica in state.replicas_of(app.name):
        if replica.ready and protocol in replica.ports:
            facts = state.nodes[replica.node].facts
            sources = facts.zone, facts.peer_port, limit, stats.get(replica.id)
            render = partial(_target, app, replica, protocol, *sources)
            targets[replica.id] = state.cached(replica, protocol, sources, render)
    return targets


def _target(
    app: AppRecord,
    replica: ReplicaRecord,
    protocol: Protocol,
    zone: str | None,
    peer_port: int,
    limit: int | None,
    stats: dict[str, JsonValue] | None,
) -> Document:
    return Target(
        ip=replica.ip,
        port=replica.ports[protocol],
        node=replica.node,
        zone=zone,
        peer_port=peer_port if replica.guarded else None,
        revision=replica.revision,
        max_ongoing_requests=limit,
        served_model=app.run(replica.revision).served_model,
        model_ids=replica.info.model_ids if replica.info else None,
        metadata=replica.info.metadata if replica.info else None,
        stats=stats,
    ).document()


def _without_target(
    state: ClusterState, app: AppRecord, served: bool
) -> tuple[float | None, str | None]:
    """How long a request waits for a target, and what its 503 says if none comes."""
    spec, (wait, lacks_room, failure) = app.spec, PROGRESS.of(state, app.name)
    wakes = isinstance(spec.replicas, Autoscaling) and spec.replicas.min == 0
    runs_models = bool(spec.models) and spec.targets is None
    hold_s = spec.start_timeout + WAKE_S if wakes or runs_models or app.route_pending else None
    if spec.port:  # A rollout may have to stop the only replica before it starts the next.
        stop_s = spec.drain_timeout + spec.stop_timeout
        hold_s = min(stop_s + spec.start_timeout + WAKE_S, MAX_DURATION_S)
    if served:
        return hold_s or (state.settings.queue_timeout if spec.max_ongoing_requests else None), None
    if cannot_store(state):
        return None, "the controller cannot store changes, so no replica can start; see its status"
    wanted = [replica for replica in state.replicas_of(app.name) if replica.started]
    if not wanted and wait and wait.blocked and app.failed and app.failed_to_start:
        failure = app.failed.failure  # It gets no room because of that failure.
    if failure:
        cause = " ".join(failure.cause.encode("ascii", "replace").decode().split())
        return None, f"the app cannot start: it {cause[:200]}"
    if not wanted and app.count and preparations.under_way(state, app.name):
        return hold_s, "the app is being prepared"
    if not wanted and wait and wait.blocked:
        return None, "no node has room for the app"
    if not wanted and not wakes and app.count == 0:
        return None, "the app has no replicas"
    if not wanted and lacks_room:
        return hold_s, f"the app is {wait.reason if wait else 'waiting for room'}"
    if any(replica.state is Life.UNREADY or replica.ready for replica in wanted):
        return hold_s or RESTART_HOLD_S, "no replica of the app is healthy"
    return hold_s, "the app is starting"

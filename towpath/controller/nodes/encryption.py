"""Which replicas are guarded, and how an upgraded cluster comes to require TLS."""

from functools import lru_cache
from ipaddress import ip_address

from towpath.controller.nodes.reports import REPORTS
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AddEvent, Await, Effects
from towpath.controller.state.records import AppRecord, NodeRecord
from towpath.system.tls import is_loopback

_READY = {"off": ("takes", "sends"), "sent": ("sends",)}


def uses_tls(state: ClusterState, node: NodeRecord) -> bool:
    cluster = state.cluster
    encrypts = cluster.authority is not None and cluster.encryption != "off"
    return encrypts and not is_loopback(node.facts.address)


def needs_guard(state: ClusterState, app: AppRecord, node: NodeRecord) -> bool:
    """Whether other machines should be kept from this app's ports on this node."""
    # Without Towpath's proxies, the user's own must reach replicas directly.
    if not uses_tls(state, node) or state.settings.proxy_location == "disabled":
        return False
    if app.spec.kind != "server":
        return False
    everything = state.settings.encrypt == "all"
    return (
        bool(app.spec.models or app.spec.internal) or everything or _is_public(node.facts.address)
    )


@lru_cache(maxsize=2**13)
def _is_public(address: str) -> bool:
    return ip_address(address).is_global


def can_guard(state: ClusterState, app: AppRecord, node: NodeRecord) -> bool:
    carries_it = node.facts.proxy == "haproxy" or "grpc" not in app.protocols
    return carries_it and state.cluster.encryption == "required" and needs_guard(state, app, node)


def delaying_nodes(state: ClusterState) -> list[str]:
    """The nodes that keep the cluster from its next stage of `Encryption`."""
    ready = _READY.get(state.cluster.encryption)
    nodes = state.nodes if ready else ()
    return sorted(n for n in nodes if REPORTS.of(state, n).proxy.tls.peers not in (ready or ()))


def advance_encryption(state: ClusterState) -> Effects:
    cluster = state.cluster
    if cluster.encryption == "required":
        return
    if delaying := delaying_nodes(state):
        yield Await(delaying[0])
    elif cluster.encryption == "off":
        yield from (cluster.but(encryption="sent"), AddEvent("send TLS", "every node takes it"))
    else:
        yield cluster.but(encryption="required")
        yield AddEvent("require TLS", "every node sends it")


def revoke_credentials(state: ClusterState, node: str) -> Effects:
    """The caller drops or replaces the node's `CredentialRecord`, which ends its token."""
    if old := state.credentials.get(node):
        revoked = state.cluster.revoked_nodes.items()
        lasting = {id_: ends_at for id_, ends_at in revoked if ends_at > state.wall}
        yield state.cluster.but(revoked_nodes=lasting | {old.id: old.ends_at})

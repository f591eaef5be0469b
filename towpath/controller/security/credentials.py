"""Gives each node its own token and certificate."""

import secrets

from towpath.controller.nodes.encryption import revoke_credentials
from towpath.controller.nodes.membership import MAX_NODES, check_name_is_free
from towpath.controller.nodes.reports import check_cluster
from towpath.controller.security.authority import LIFETIME_S, RENEW_AFTER_S, issue
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Drop, Outcome
from towpath.controller.state.records import CredentialRecord
from towpath.controller.state.refusals import Conflict
from towpath.system.tls import NODE_NAME, replica_name
from towpath.system.trust import token_digest
from towpath.wire.security import Credentials, Join

_PREFIX = "node:"
_UNUSED_FOR_S = 3600
"""How long credentials are kept for an agent that has never managed to report."""


def node_of(state: ClusterState, token: str) -> str | None:
    """The node whose own token this is."""
    record = state.credentials.get(token.removeprefix(_PREFIX).partition(":")[0])
    is_right = record and secrets.compare_digest(record.digest, token_digest(token))
    return record.node if record and is_right else None


def join(state: ClusterState, name: str, asked: Join, *, by_admin: bool) -> Outcome[Credentials]:
    """For a new node, for one that has lost its credentials, or for a machine that replaces one."""
    check_cluster(state, name, asked.cluster)
    check_name_is_free(state, name, asked.agent_id)
    node, old = state.nodes.get(name), state.credentials.get(name)
    is_same_machine = node is not None and node.facts.agent_id == asked.agent_id
    if node and not is_same_machine and not by_admin:
        raise Conflict(
            f"The node name {name} belongs to another machine; run `towpath forget {name}` first, "
            "join with an admin token, or give this one another name with --node."
        )
    unused = [state.credentials[each] for each in sorted(state.credentials.keys() - state.nodes)]
    yield from (Drop(each) for each in unused if each.issued_at < state.wall - _UNUSED_FOR_S)
    if old is None and len(state.credentials) >= 2 * MAX_NODES:
        raise Conflict("Too many agents have joined without reporting; try again in an hour.")
    if node and not is_same_machine:
        yield from revoke_credentials(state, name)
    id_ = old.id if old and (is_same_machine or not node) else secrets.token_hex(8)
    return (yield from _issue(state, name, id_, f"{_PREFIX}{name}:{secrets.token_hex(24)}"))


def renew(state: ClusterState, name: str, token: str) -> Outcome[Credentials]:
    if node_of(state, token) != name:
        raise Conflict(f"The credentials of {name} have just been revoked; join again.")
    return _issue(state, name, state.credentials[name].id, token)


def _issue(state: ClusterState, name: str, id_: str, token: str) -> Outcome[Credentials]:
    authority, now = state.cluster.authority, state.wall
    assert authority is not None
    yield CredentialRecord(
        node=name, id=id_, digest=token_digest(token), issued_at=now, ends_at=now + LIFETIME_S
    )
    return Credentials(
        token=token,
        ca=authority.certificate,
        certificate=issue(authority, name, id_, [NODE_NAME, replica_name(name, "*")], now),
        renew_at=now + RENEW_AFTER_S,
    )

"""What a policy sees of a replica, and the policy that is used when none is given."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from towpath.wire.affinity import score
from towpath.wire.endpoint import model_digest
from towpath.wire.targets import Target

DEFAULT_BUSY_AT = 4


@dataclass(frozen=True)
class Replica:
    """A running replica, as it was when a choice was made."""

    replica_id: str
    address: str
    """Its own IP:PORT. A request sent straight there is not counted, limited or drained."""
    node: str | None = None
    zone: str | None = None
    revision: int | None = None
    model_ids: Sequence[str] = ()
    stats: Mapping[str, Any] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)
    max_ongoing_requests: int | None = None
    queue_length: int = 0
    """Requests and reservations on it: this client's as of now, others' as last reported."""


Policy: TypeAlias = Callable[[Sequence[Replica]], Replica | None]
"""Returns one of the replicas, of which there is at least one; or None, to be asked again."""


def describe(target_id: str, target: Target, queue_length: int) -> Replica:
    return Replica(
        replica_id=target_id,
        address=target.address,
        node=target.node,
        zone=target.zone,
        revision=target.revision,
        model_ids=target.model_ids or (),
        stats=target.stats or {},
        metadata=target.metadata or {},
        max_ongoing_requests=target.max_ongoing_requests,
        queue_length=queue_length,
    )


def less_loaded_of_two(replicas: Sequence[Replica]) -> Replica:
    """Compare two at random, so that clients with the same stale load figures still spread out."""
    drawn = random.sample(replicas, min(2, len(replicas)))
    return min(drawn, key=lambda replica: replica.queue_length)


def prefer_model(replicas: Sequence[Replica], model_id: str, busy_at: int | None) -> Replica:
    """Prefer a replica with the model. Otherwise all clients pick the same, so it loads once."""
    not_busy = [
        replica
        for replica in replicas
        if replica.queue_length < (busy_at or replica.max_ongoing_requests or DEFAULT_BUSY_AT)
    ]
    if loaded := [replica for replica in not_busy if model_id in replica.model_ids]:
        return less_loaded_of_two(loaded)
    if not_busy:
        return max(not_busy, key=lambda replica: score(model_digest(model_id), replica.replica_id))
    return less_loaded_of_two(replicas)

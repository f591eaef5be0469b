"""What a policy sees of a replica, and the policy that is used when none is given."""

import hashlib
import random
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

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
        return max(not_busy, key=lambda replica: _affinity(model_id, replica.replica_id))
    return less_loaded_of_two(replicas)


def _affinity(model_id: str, replica_id: str) -> int:
    """The score that a proxy's choosing.lua gives: SplitMix64's finalizer, as a signed number."""
    model = hashlib.sha1(model_id.encode(), usedforsecurity=False).digest()[:4]
    score = int.from_bytes(model) << 32 | zlib.crc32(replica_id.encode())
    score = (score ^ score >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    score = (score ^ score >> 27) * 0x94D049BB133111EB % 2**64
    return int.from_bytes((score ^ score >> 31).to_bytes(8), signed=True)

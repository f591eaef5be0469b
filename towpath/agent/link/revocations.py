"""A node's memory of revoked keys.

A backup that is restored into an empty store may be older than the first key, or than a
revocation. Only the nodes still know of it, so they keep refusing, and tell the controller.
"""

from towpath.wire.gateway import KeyRing, key_id


def with_memory(published: KeyRing, earlier: KeyRing) -> tuple[KeyRing, list[str] | None]:
    """Return the keys to enforce, and the revocations that the controller has forgotten."""
    ring = published.merged(earlier)
    revived = sorted(set(map(key_id, published.grants)).intersection(ring.revoked))
    return ring, revived if revived or ring.required != published.required else None

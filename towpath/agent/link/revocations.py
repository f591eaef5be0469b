"""A node's memory of revoked keys.

A backup that is restored into an empty store may be older than the first key, or than a
revocation. Only the nodes still know of it, so they keep refusing, and tell the controller.
"""

from towpath.wire.gateway import MAX_REVOKED, KeyRing, key_id


def with_memory(published: KeyRing, earlier: KeyRing) -> tuple[KeyRing, list[str] | None]:
    """Return the keys to enforce, and the revocations that the controller has forgotten."""
    revoked = dict.fromkeys([*earlier.revoked, *published.revoked])
    revived = sorted(key_id(digest) for digest in published.grants if key_id(digest) in revoked)
    ring = KeyRing(
        required=published.required or earlier.required,
        grants={d: grant for d, grant in published.grants.items() if key_id(d) not in revoked},
        revoked=list(revoked)[-MAX_REVOKED:],
    )
    return ring, revived if revived or ring.required != published.required else None

"""Rendezvous hashing, by which every proxy and client puts an app's targets in the same order.

haproxy/lua/choosing.lua computes the same scores.
"""

import math
import zlib
from collections.abc import Mapping

LOAD_BOUND = 1.25
"""Under `balance: prefix`, a target may have this multiple of the mean load, rounded up."""


def target_hash(target_id: str) -> int:
    return zlib.crc32(target_id.encode())


def score(key: str, target_id: str) -> int:
    """The target with the highest score comes first. Of `key`, the first 8 hex digits count."""
    # This is SplitMix64's finalizer. The result is signed, as Lua's integers are.
    x = int(key[:8], 16) << 32 | target_hash(target_id)
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return int.from_bytes((x ^ x >> 31).to_bytes(8), signed=True)


def first_within_bound(key: str, running: Mapping[str, int]) -> str:
    """The first target in the key's order that one more request would not put over the bound."""
    bound = math.ceil(LOAD_BOUND * (sum(running.values()) + 1) / len(running))
    within = (target for target, count in running.items() if count < bound)
    return max(within, key=lambda target: score(key, target))

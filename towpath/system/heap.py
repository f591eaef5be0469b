"""Keeps the C heap of a daemon close to the size of what is in it."""

import ctypes

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
_LARGE_BYTES = 128 * 1024


def limit_fragmentation() -> None:
    """By default glibc gives each thread a heap of its own, and moves ever larger blocks into those
    heaps. The gaps that they leave made a busy agent grow by 400 KiB a minute."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # musl has none, and needs none.
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)

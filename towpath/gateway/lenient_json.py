"""Decodes the JSON that servers and clients really send, without holding it in memory.

msgspec refuses half a surrogate pair, as in a text that JavaScript has cut short, and the `NaN` and
`Infinity` that Python writes. The libraries that accept these decode the whole document into
memory. So such a document is decoded from a copy in which they are replaced.
"""

import mmap
import tempfile
from collections.abc import Callable
from typing import TypeVar

import msgspec

from towpath.gateway.spool import PIECE_BYTES, Buffer

T = TypeVar("T")

_REPLACEMENTS = {rb"\ud": rb"\u0", rb"\uD": rb"\u0", b"NaN": b"0  ", b"Infinity": b"0       "}
_OVERLAP = max(map(len, _REPLACEMENTS))


def decode_leniently(decode: Callable[[memoryview], T], data: Buffer | memoryview) -> T:
    """Every value keeps its place and its length, but a string may come out with other letters."""
    try:
        return decode(memoryview(data))
    except msgspec.DecodeError:
        return decode(_repaired(data))


def _repaired(data: Buffer | memoryview) -> memoryview:
    copy = bytearray(data) if len(data) <= PIECE_BYTES else _mapped_copy(data)
    for start in range(0, len(copy), PIECE_BYTES):
        piece = slice(start, start + PIECE_BYTES + _OVERLAP)
        for refused, harmless in _REPLACEMENTS.items():
            copy[piece] = copy[piece].replace(refused, harmless)
    return memoryview(copy)


def _mapped_copy(data: Buffer | memoryview) -> mmap.mmap:
    with tempfile.TemporaryFile(dir=".") as file:
        file.write(data)
        file.flush()
        return mmap.mmap(file.fileno(), 0)

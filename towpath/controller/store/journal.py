"""Commits of any size, laid out for a store whose transactions are small.

The journal is a stream of JSON lines cut into numbered chunks: first every record, then the
writes of each commit. The head is one value that names the valid chunks, so a commit takes effect
when the head is changed to include its chunks. Once the commits are larger than the first part, the
journal is compacted: a new stream replaces the old one.
"""

import itertools
import json
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from towpath.controller.store.base import StoredTexts, StoreError, Writes

FORMAT = 1
CHUNK_BYTES = 256 * 1024
RECORDS_PER_LINE = 500
"""Python runs no other thread while it encodes or parses one line, so lines are kept short."""
KEY_COST_BYTES = 4096
"""Each commit counts as this much more than its size, so that small commits are compacted too."""


class Damaged(Exception):
    """The journal cannot be read. The message says what is wrong with it."""


@dataclass(frozen=True)
class Head:
    format: int = FORMAT
    step: int = 0
    """Rises with every transaction, so that a delayed duplicate fails its check of the head."""
    first: int = 0
    end: int = 0
    checksum: int = 0
    snapshot_cost: int = 0
    commits_cost: int = 0

    def text(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def parse(cls, text: bytes) -> "Head":
        try:
            fields = json.loads(text)
            if fields["format"] != FORMAT:
                raise StoreError(
                    f"The state in etcd has format {fields['format']!r}, and this release reads "
                    f"format {FORMAT}; run the release that wrote it, or a newer one."
                )
            head = cls(**{name: int(value) for name, value in fields.items()})
        except (ValueError, TypeError, KeyError) as error:
            raise Damaged("its head is unreadable") from error
        if head.text() != text:
            raise Damaged("its head is unreadable")
        return head


@dataclass(frozen=True)
class Step:
    """One transaction: if the head is still the one before, store a chunk and a new head."""

    index: int
    chunk: bytes
    head: Head


def apply(records: StoredTexts, writes: Writes) -> None:
    for key, value in writes.items():
        if value is None:
            records.pop(key, None)
        else:
            records[key] = value


def plan(
    head: Head, records: StoredTexts, writes: Writes, chunk_bytes: int = CHUNK_BYTES
) -> Iterator[Step]:
    """The steps of a commit. Only the last one changes what a reader sees."""
    text = _lines(writes)
    cost = head.commits_cost + len(text) + KEY_COST_BYTES
    if cost <= max(head.snapshot_cost, chunk_bytes):
        final = replace(head, checksum=zlib.crc32(text, head.checksum), commits_cost=cost)
    else:
        merged = dict(records)
        apply(merged, writes)
        text = _lines(merged)
        final = Head(first=head.end, checksum=zlib.crc32(text), snapshot_cost=len(text))
    for count, start in enumerate(range(0, len(text), chunk_bytes), 1):
        stop = start + chunk_bytes
        after = head if stop < len(text) else replace(final, end=head.end + count)
        yield Step(head.end + count - 1, text[start:stop], replace(after, step=head.step + count))


def replay(head: Head, chunks: list[bytes]) -> StoredTexts:
    stream = b"".join(chunks)
    if len(chunks) != head.end - head.first:
        raise Damaged("a part of it is missing")
    if zlib.crc32(stream) != head.checksum:
        raise Damaged("it does not match its checksum")
    records: StoredTexts = {}
    for line in stream.splitlines():
        apply(records, json.loads(line))
    return records


def _lines(writes: Writes) -> bytes:
    items, lines = iter(writes.items()), []
    for _ in range(0, len(writes) or 1, RECORDS_PER_LINE):
        part = dict(itertools.islice(items, RECORDS_PER_LINE))
        lines.append(json.dumps(part, separators=(",", ":")).encode() + b"\n")
    return b"".join(lines)

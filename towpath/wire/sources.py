"""How a directory travels and is stored: as *blobs*, each named by its hash.

Files are cut into blobs. *Pages* are blobs that list the files, and the *root* is the blob that
lists the pages. A source is named by its root, so one changed line makes three new blobs.
"""

import hashlib
import json
import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec
from pydantic import Field

from towpath.config.units import format_size
from towpath.wire.base import Wire

BLOB_BYTES = 256 * 1024
"""etcd takes this much in one request."""
BATCH_BYTES = 4 * 2**20
MAX_FILES = 50_000
PREFIX = "sha256:"

_FILES_PER_PAGE, _PAGE_BYTES = 64, 64 * 1024
_MAX_LINK_STEPS = 40
_LENGTH = struct.Struct("!I")


class BadSource(ValueError):
    """The message names the cause and the remedy."""


class Entry(NamedTuple):
    path: str
    """Bytes that are not UTF-8 appear as surrogates, as they do in `os.listdir`."""
    kind: Literal["file", "program", "link"]
    size: int
    content: list[str]
    """The digests of a file's blobs, or a link's one target."""

    @property
    def blobs(self) -> list[str]:
        return [] if self.kind == "link" else self.content


class Digests(Wire):
    digests: list[str] = Field(max_length=2 * MAX_FILES)


class SourceLimits(Wire):
    max_size: int


def digest(blob: bytes) -> str:
    return hashlib.sha256(blob).hexdigest()


def is_source(text: str) -> bool:
    return re.fullmatch(f"{PREFIX}[0-9a-f]{{64}}", text) is not None


def root_of(source: str) -> str:
    return source.removeprefix(PREFIX)


def listing(entries: Iterable[Entry]) -> tuple[str, dict[str, bytes]]:
    """The source's name, and its root and pages by digest."""
    pages: list[list[str]] = [[]]
    size = 0
    for entry in sorted(entries):
        # A page begins at certain paths, so that a new file changes only its own page.
        path = entry.path.encode(errors="surrogateescape")
        if size > _PAGE_BYTES or zlib.crc32(path) % _FILES_PER_PAGE == 0:
            pages.append([])
            size = 0
        pages[-1].append(json.dumps(entry, separators=(",", ":")))
        size += len(pages[-1][-1])
    blobs = {digest(blob): blob for blob in (f"[{','.join(page)}]".encode() for page in pages)}
    root = json.dumps(list(blobs)).encode()
    return PREFIX + digest(root), blobs | {digest(root): root}


def pages_in(root: bytes) -> list[str]:
    try:
        return msgspec.json.decode(root, type=list[str])
    except msgspec.MsgspecError:
        raise BadSource("is not a list of files; send it with `towpath apply`") from None


def entries_in(page: bytes) -> list[Entry]:
    try:
        return msgspec.convert(json.loads(page), list[Entry])  # Only `json` reads surrogates.
    except (ValueError, RecursionError, msgspec.MsgspecError):
        raise BadSource("is not a list of files; send it with `towpath apply`") from None


def check_limits(sizes: Mapping[str, int], max_size: int) -> None:
    """`sizes` are by path."""
    if len(sizes) > MAX_FILES:
        problem = f"has over {MAX_FILES:,} files"
    elif sum(sizes.values()) > max_size:
        problem = f"has over {format_size(max_size)}, the cluster's --max-source-size"
    else:
        return
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
    listed = ", ".join(f"{path} ({format_size(sizes[path])})" for path in largest)
    raise BadSource(f"{problem}; list what no node needs in .towpathignore. The largest: {listed}")


def check_entries(entries: Sequence[Entry]) -> None:
    """Refuse whatever would make a node write or point outside its copy."""
    paths = {entry.path for entry in entries}
    links = {entry.path: "".join(entry.content) for entry in entries if entry.kind == "link"}
    folders = {path.rpartition("/")[0] for path in paths}
    for folder in list(folders):
        folders.update(folder[: slash.start()] for slash in re.finditer("/", folder))
    for path in paths:
        if {"", ".", ".."} & {*path.split("/")} or "\0" in path or path in folders:
            raise BadSource(f"has the path {path!r}, which no directory can have; remove it")
    if len(paths) < len(entries):
        raise BadSource("has one path twice; send it with `towpath apply`")
    for path, target in links.items():
        if not target or "\0" in target or not _stays_inside(path, links):
            raise BadSource(
                f"has the link {path}, which leads outside it, to {target}; "
                "replace it with a copy, or list it in .towpathignore"
            )


def _stays_inside(link: str, links: Mapping[str, str]) -> bool:
    reached: list[str] = []
    ahead, steps = link.split("/"), 0
    while ahead:
        name = ahead.pop(0)
        if name == "..":
            if not reached:
                return False
            reached.pop()
        elif (target := links.get("/".join([*reached, name]))) is not None:
            if target.startswith("/") or (steps := steps + 1) > _MAX_LINK_STEPS:
                return not target.startswith("/")  # A loop leads nowhere.
            ahead[:0] = target.split("/")
        elif name not in ("", "."):
            reached.append(name)
    return True


def pack(blobs: Iterable[bytes]) -> bytes:
    return b"".join(_LENGTH.pack(len(blob)) + blob for blob in blobs)


def unpack(data: bytes) -> dict[str, bytes]:
    """The blobs by digest. Those of a pack that was cut or garbled are ones that nobody wants."""
    blobs, at = {}, 0
    while at + _LENGTH.size <= len(data):
        (size,), at = _LENGTH.unpack_from(data, at), at + _LENGTH.size
        if size > BLOB_BYTES:
            raise BadSource(f"has a blob of over {format_size(BLOB_BYTES)}; use `towpath apply`")
        blob, at = data[at : at + size], at + size
        blobs[digest(blob)] = blob
    return blobs


def batches(sizes: Mapping[str, int], most_bytes: int, most_keys: int) -> Iterator[list[str]]:
    batch: list[str] = []
    total = 0
    for key, size in sizes.items():
        if batch and (total + size > most_bytes or len(batch) >= most_keys):
            yield batch
            batch, total = [], 0
        batch.append(key)
        total += size
    if batch:
        yield batch
